"""Celery with late acknowledgement and no results. Run as a script, it enqueues: KIND COUNT."""

import os
import sys

import work
from celery import Celery

app = Celery(broker=f"redis+socket://{os.environ['REDIS_SOCKET']}")
app.conf.update(task_acks_late=True, task_ignore_result=True, worker_prefetch_multiplier=64)


@app.task(name="run")
def run(kind, number):
    getattr(work, kind)()


if __name__ == "__main__":
    with app.producer_or_acquire() as producer:
        for number in range(int(sys.argv[2])):
            run.apply_async((sys.argv[1], number), producer=producer)
