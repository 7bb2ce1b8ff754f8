"""Shot boundary detection from pixel statistics. `detection.detect_shots` is the entry point."""
