"""Results, progress, checkpoints and groups. `docs/jobs.md` describes them."""
