"""Answering with a pretrained language model, which reads a few lines of the story."""
