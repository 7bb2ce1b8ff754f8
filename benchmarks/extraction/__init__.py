"""Benchmarks of `features`: frames, int8, text, and everything on a GPU."""
