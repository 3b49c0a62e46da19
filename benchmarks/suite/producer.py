"""The relay's driver for loading and producing. Its workers are those of `relay run`."""

import orjson
import psycopg

import relay
from benchmarks.peers import harness


def key(run, body):
    return f"k{body['n'] % run.keys}" if run.keys else None


def topic(run, body):
    return "order.created"


class Driver:
    async def load(self, run, batches):
        with psycopg.connect(run.dsn, autocommit=True) as connection:
            for batch in batches:
                with connection.cursor().copy("COPY relay.outbox (topic, key, payload) FROM STDIN") as copy:
                    for body in batch:
                        copy.write_row((topic(run, body), key(run, body), orjson.dumps(body).decode()))

    async def producer(self, run):
        connection = await psycopg.AsyncConnection.connect(run.dsn, autocommit=True)
        return connection, lambda body: relay.aenqueue(connection, topic(run, body), body, key=key(run, body))


if __name__ == "__main__":
    harness.main(Driver())
