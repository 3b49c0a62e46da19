"""`table:` and `changes:`. A deferred trigger writes each row to the outbox as its transaction commits.

`mapping.py` makes SQL of the settings, `triggers.py` installs it, and `backfill.py` runs it on old rows.
"""
