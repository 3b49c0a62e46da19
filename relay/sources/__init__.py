"""Sources put outside messages into the outbox. `docs/sources.md` describes them.

A broker's kind implements `source.py`, and `reader.py` drives it. Tables are in `capture/`.
"""
