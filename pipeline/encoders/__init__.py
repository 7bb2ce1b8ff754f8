"""The pretrained networks and CBP: their weights, precision and batching."""
