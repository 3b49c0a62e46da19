"""The parent process. Start with `supervisor.py`."""
