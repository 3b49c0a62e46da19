"""The relay's driver for loading and producing. Its workers are those of `relay run`."""

import orjson
import psycopg

import relay
from benchmarks.peers import harness


def address(run, body):
    """A message's topic and key."""
    topic = f"order.{body['n'] % run.routes}" if run.routes > 1 else "order.created"
    return topic, body["key"] if run.keys else None


class Driver:
    async def load(self, run, batches):
        with psycopg.connect(run.dsn, autocommit=True) as connection:
            table = "loaded" if run.column else "relay.outbox"
            connection.execute("CREATE TEMP TABLE loaded (n serial, topic text, key text, payload json)")
            for batch in batches:
                with connection.cursor().copy(f"COPY {table} (topic, key, payload) FROM STDIN") as copy:
                    for body in batch:
                        copy.write_row((*address(run, body), orjson.dumps(body).decode()))
            if run.column:
                name, value = run.column.split(" = ")
                connection.execute(
                    f"INSERT INTO relay.outbox (topic, key, payload, {name})"
                    f" SELECT topic, key, payload, {value} FROM loaded ORDER BY n"
                )

    async def producer(self, run):
        if run.driver == "asyncpg":
            import asyncpg

            connection = await asyncpg.connect(run.dsn)
        else:
            connection = await psycopg.AsyncConnection.connect(run.dsn, autocommit=True)
        statement = f"INSERT INTO {run.insert_into} (topic, key, payload) VALUES (%s, %s, %s)"

        def insert(body):
            return connection.execute(statement, (*address(run, body), orjson.dumps(body).decode()))

        def enqueue(body):
            topic, key = address(run, body)
            return relay.aenqueue(connection, topic, body, key=key)

        def enqueue_many(bodies):
            addressed = ((address(run, body), body) for body in bodies)
            messages = [relay.Outgoing(topic, body, key=key) for (topic, key), body in addressed]
            return relay.aenqueue_many(connection, messages)

        return connection, insert if run.insert_into else enqueue_many if run.burst > 1 else enqueue


if __name__ == "__main__":
    harness.main(Driver())
