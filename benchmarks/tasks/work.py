"""What every contender's tasks do, and the Django settings that they all have: the defaults."""

import os
import time
from itertools import count

from psycopg.conninfo import conninfo_to_dict

MARK_EVERY = 50

_address = conninfo_to_dict(os.environ["DATABASE_URL"])
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": _address.pop("dbname"),
        "OPTIONS": _address,
    }
}
TASKS = {"default": {"BACKEND": "relay.django.tasks.RelayBackend"}}

_done = count(1)
_marks = os.open(os.environ["MARKS"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def nothing() -> None:
    if next(_done) % MARK_EVERY == 0:
        os.write(_marks, b"%f\n" % time.monotonic())


def query() -> None:
    from django.db import connection

    with connection.cursor() as cursor:
        cursor.execute("SELECT 1")
        cursor.fetchone()
    nothing()
