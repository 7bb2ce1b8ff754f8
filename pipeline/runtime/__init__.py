"""Infrastructure that all packages share: devices, progress, digests, memory and atomic writes."""
