"""The contract between the search and a scorer, and the built-in scorers."""
