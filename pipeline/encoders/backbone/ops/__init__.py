"""Fast convolutions for inference: fused, Winograd and int8."""
