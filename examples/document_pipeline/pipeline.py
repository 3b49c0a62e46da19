"""Splits a document, reads its pages in parallel, and then indexes it. A paragraph stands for a page."""

import os
import time
from collections.abc import Iterator

import psycopg

import relay

app = relay.App()


def connect() -> Iterator[psycopg.Connection]:
    with psycopg.connect(os.environ["DATABASE_URL"], autocommit=True) as conn:
        yield conn


class Engine:
    """Stands for the slow parts: recognising a page's text, and adding it to a search index."""

    def read(self, text: str) -> int:
        if "\N{REPLACEMENT CHARACTER}" in text:
            raise relay.Reject("The page is unreadable.")
        time.sleep(0.1)
        return len(text.split())

    def index(self, document: int, number: int) -> None:
        time.sleep(0.3)


app.scoped(psycopg.Connection, connect)
app.singleton(Engine)


@app.handler("document.uploaded")
def split(message: relay.Message, transaction: relay.Transaction) -> None:
    """In the relay's transaction, so that a repeat cannot make a second group."""
    document, tenant = message.payload, message.tenant
    query = "SELECT text, index_job, cancelled FROM document WHERE id = %s FOR UPDATE"
    text, index_job, cancelled = transaction.execute(query, [document]).fetchone()
    if cancelled:
        return
    pages = [
        relay.Outgoing("page.due", {"document": document, "number": number, "text": page}, tenant=tenant)
        for number, page in enumerate(text.split("\n\n"))
    ]
    last_step = relay.Outgoing("document.read", document, id=index_job, tenant=tenant)
    for number, job in enumerate(relay.enqueue_many(transaction, pages, then=last_step)):
        transaction.execute("INSERT INTO page VALUES (%s, %s, %s)", [document, number, job])


@app.handler("page.due", timeout="5m", max_attempts=3)
def read_page(message: relay.Message, engine: Engine, conn: psycopg.Connection) -> None:
    page = message.payload
    query = "UPDATE page SET words = %s WHERE document = %s AND number = %s"
    conn.execute(query, [engine.read(page["text"]), page["document"], page["number"]])


@app.handler("document.read", timeout="3h")
def index(message: relay.Message, job: relay.Job, engine: Engine, conn: psycopg.Connection) -> dict:
    query = "SELECT number, words FROM page WHERE document = %s AND words IS NOT NULL ORDER BY number"
    pages = conn.execute(query, [message.payload]).fetchall()
    for nth in range(job.checkpoint or 0, len(pages)):
        engine.index(message.payload, pages[nth][0])
        job.save(nth + 1, progress=(nth + 1) / len(pages))
    return {"words": sum(words for _, words in pages), "unreadable": int(message.headers["group-failed"])}
