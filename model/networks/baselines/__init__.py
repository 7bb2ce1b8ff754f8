"""Baselines from the MovieQA paper, and rules that do not read the story."""
