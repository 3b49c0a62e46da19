"""Dramatiq, which always acknowledges late, with no results. Run as a script, it enqueues: KIND COUNT."""

import os
import sys

import django
import dramatiq
import work
from django.db import close_old_connections
from dramatiq.brokers.redis import RedisBroker


class LikeARequest(dramatiq.Middleware):
    """Any Django project needs this, or a broken connection is kept for good."""

    def after_process_message(self, *_, **__):
        close_old_connections()


django.setup()
dramatiq.set_broker(broker := RedisBroker(url=f"unix://{os.environ['REDIS_SOCKET']}"))
broker.add_middleware(LikeARequest())


@dramatiq.actor
def run(kind, number):
    getattr(work, kind)()


if __name__ == "__main__":
    for number in range(int(sys.argv[2])):
        run.send(sys.argv[1], number)
