"""Beam search steered by scored rollouts. Start at `search.py`."""
