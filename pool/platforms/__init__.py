"""One small file for each place that a host can run. Each is harmless elsewhere."""
