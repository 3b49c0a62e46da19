"""The fault run: `python -m tests.faults --help`. `docs/guarantees.md` describes it."""
