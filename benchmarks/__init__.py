"""Every feature timed beside its baseline. Run `python -m benchmarks --help`."""
