"""Builds the upstream patch series and the Hub folder from src/. See docs/upstream.md."""
