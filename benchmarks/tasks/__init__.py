"""Background tasks, beside Celery and Dramatiq on Redis. `python -m benchmarks.tasks --help` says how."""
