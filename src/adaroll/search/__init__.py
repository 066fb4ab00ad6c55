"""Decoding methods that look ahead, on one token tree. docs/internals.md is the map."""
