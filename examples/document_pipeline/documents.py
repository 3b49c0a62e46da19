"""What a web application would do: upload a document, show how it stands, and cancel it."""

import os
import sys
from pathlib import Path

import psycopg

import relay

TABLES = """
CREATE TABLE document (
    id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    text text NOT NULL,
    cancelled boolean NOT NULL DEFAULT false,
    split_job uuid NOT NULL DEFAULT gen_random_uuid(),
    index_job uuid NOT NULL DEFAULT gen_random_uuid()
);
CREATE TABLE page (
    document integer REFERENCES document,
    number integer,
    job uuid NOT NULL,
    words integer,
    PRIMARY KEY (document, number)
);
"""


def upload(conn: psycopg.Connection, text: str, customer: str | None = None) -> int:
    with conn.transaction():
        query = "INSERT INTO document (text) VALUES (%s) RETURNING id, split_job"
        document, split_job = conn.execute(query, [text]).fetchone()
        relay.enqueue(conn, "document.uploaded", document, id=split_job, tenant=customer)
    return document


def status(conn: psycopg.Connection, document: int, wait: float = 0) -> relay.Outcome:
    """That of the last step, which exists once the document has been split."""
    query = "SELECT split_job, index_job FROM document WHERE id = %s"
    split_job, index_job = conn.execute(query, [document]).fetchone()
    split = relay.result(conn, split_job, wait=wait)
    try:
        return relay.result(conn, index_job, wait=wait) if split.state == "succeeded" else split
    except relay.UnknownMessage:  # the split found it cancelled
        return relay.Outcome("cancelled")


def cancel(conn: psycopg.Connection, document: int) -> None:
    with conn.transaction():
        # The row's lock waits for a split that is under way, so its pages are seen below.
        query = "UPDATE document SET cancelled = true WHERE id = %s RETURNING index_job, split_job"
        jobs = conn.execute(query, [document]).fetchone()
        unread = conn.execute("SELECT job FROM page WHERE document = %s AND words IS NULL", [document])
        for job in [*jobs, *(job for (job,) in unread.fetchall())]:
            relay.cancel(conn, id=job)


def main(conn: psycopg.Connection, command: str, argument: str = "") -> None:
    if command == "setup":
        conn.execute(TABLES)
    elif command == "upload":
        print(upload(conn, Path(argument).read_text(encoding="utf-8-sig")))
    elif command == "cancel":
        cancel(conn, int(argument))
    else:
        while not (outcome := status(conn, int(argument), wait=1)).ended:
            print(f"{outcome.state} {outcome.progress or 0:.0%}")
        print(outcome.state, outcome.value or outcome.error or "")


if __name__ == "__main__":
    with psycopg.connect(os.environ["DATABASE_URL"], autocommit=True) as connection:
        main(connection, *sys.argv[1:])
