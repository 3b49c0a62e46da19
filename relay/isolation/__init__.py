"""`isolate`: a process for each attempt. `docs/isolation.md` describes it."""
