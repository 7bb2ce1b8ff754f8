"""The pretrained language model that reads passages of a story, for `ask` and `--model reader`."""
