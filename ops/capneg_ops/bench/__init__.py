"""Benchmarks, each on a stack of its own. Run one with `python -m`."""
