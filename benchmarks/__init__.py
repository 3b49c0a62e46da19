"""Measurements. `python -m benchmarks` runs the relay beside its peers."""
