"""Benchmarks against upstream transformers. See docs/benchmarks.md."""
