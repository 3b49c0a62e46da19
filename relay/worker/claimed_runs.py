"""The former home of `relay.store.claimed_runs`."""

from relay.store.claimed_runs import ClaimedRun, ClaimedRuns, Settlement

__all__ = ["ClaimedRun", "ClaimedRuns", "Settlement"]
