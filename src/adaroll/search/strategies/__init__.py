"""The decoding methods, one in each file."""
