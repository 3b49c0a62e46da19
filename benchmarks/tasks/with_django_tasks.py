"""The relay as Django's backend, as it comes: it also keeps each result."""

import work
from django.tasks import task


@task
def run(kind, number):
    getattr(work, kind)()
