"""What a worker does. `verdict`, `ledger` and `pace` decide; the other modules act."""
