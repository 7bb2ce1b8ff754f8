"""Data splits, the training loop that all models share, and saved runs."""
