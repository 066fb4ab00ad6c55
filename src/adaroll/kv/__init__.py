"""Runs a model over texts that share prefixes. It knows no score, beam or scorer."""
