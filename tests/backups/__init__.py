"""Dumps, restored. `python -m tests.backups` writes the kept dump of the present schema version."""
