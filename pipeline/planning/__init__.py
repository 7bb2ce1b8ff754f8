"""Builds a plan in three steps: resolve the inputs, scan the files and weights, and decide each job. Nothing writes."""
