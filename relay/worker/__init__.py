"""What a worker does. `planning`, `verdict`, `breaker` and `pace` decide; the other modules act."""
