"""A child process. Start with `main.py`."""
