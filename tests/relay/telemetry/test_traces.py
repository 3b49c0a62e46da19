import json
import subprocess
import sys

import pytest
from opentelemetry import baggage, context
from opentelemetry.sdk.trace import TracerProvider

import relay
from tests.support.pages import code_blocks
from tests.support.receiver import Receiver

tracer = TracerProvider().get_tracer("producer")

TRACED_APP = """
from opentelemetry import trace
import psycopg

def note_span(message):
    note(message, span=f"0x{trace.get_current_span().get_span_context().span_id:016x}")

@app.handler("async")
async def on_the_loop(message):
    note_span(message)
    with psycopg.connect(os.environ["DATABASE_URL"]) as conn:
        relay.enqueue(conn, "plain", 2)

@app.handler("plain")
def on_a_thread(message):
    note_span(message)

@app.handler("hidden")
def behind_a_decorator(message):
    async def later():
        await asyncio.sleep(0)
        note_span(message)
        raise relay.Reject("cannot reach amqp://shop:hunter2hunter2@broker/")
    return later()

@app.handler("many", batch=10)
async def batches(messages): ...
"""


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


def traceparents(receiver):
    return [request.headers["traceparent"] for request in receiver.requests]


def parent_of(span):
    its = span.get_span_context()
    return f"00-{its.trace_id:032x}-{its.span_id:016x}-{its.trace_flags:02x}"


def headers(db):
    return [found for (found,) in db.execute("SELECT headers FROM relay.outbox ORDER BY position")]


def json_documents(text):
    decoder, text = json.JSONDecoder(), text.strip()
    while text:
        document, end = decoder.raw_decode(text)
        yield document
        text = text[end:].lstrip()


def test_enqueue_adds_the_open_span_and_no_baggage(db):
    relay.enqueue(db, "t", 1)
    token = context.attach(baggage.set_baggage("user", "7"))
    with tracer.start_as_current_span("request") as span:
        relay.enqueue(db, "t", 1)
        relay.enqueue_many(db, [("t", 1), relay.Outgoing("t", 1, headers={"tenant": "a"})])
    context.detach(token)
    own = {"traceparent": parent_of(span)}
    assert headers(db) == [None, own, own, own | {"tenant": "a"}]


@pytest.mark.parametrize("given", [{"Traceparent": "mine"}, {"full": "x" * 16_370}])
def test_a_trace_neither_replaces_the_callers_own_nor_gets_a_message_refused(db, given):
    with tracer.start_as_current_span("request"):
        relay.enqueue(db, "t", 1, headers=given)
    assert headers(db) == [given]


def test_a_trace_runs_from_enqueue_through_handlers_and_outgoing_headers(project, receiver):
    project.app(code_blocks("telemetry.md", "python")[0] + TRACED_APP)
    project.settings(f"""
        routes.hook = {{ topics = ["out"], to = "{receiver.url}" }}
        routes.lines = {{ topics = ["out"], to = "stdout:" }}
    """)
    with tracer.start_as_current_span("request") as request:
        ids = {topic: relay.enqueue(project.db, topic, 1) for topic in ("async", "hidden", "many", "out")}
    documents = list(json_documents(project.drain().stdout))

    spans = {found["name"]: found for found in documents if "name" in found}
    span_ids = {name: span["context"]["span_id"] for name, span in spans.items()}
    _, trace_id, request_id, flags = parent_of(request).split("-")
    batch = spans.pop("process batches")
    assert [link["context"]["span_id"] for link in batch["links"]] == [f"0x{request_id}"]
    assert {span["context"]["trace_id"] for span in spans.values()} == {f"0x{trace_id}"}
    assert {name: span["parent_id"] for name, span in spans.items()} == {
        "process on_the_loop": f"0x{request_id}",
        "process on_a_thread": span_ids["process on_the_loop"],
        "process behind_a_decorator": f"0x{request_id}",
        "send hook": f"0x{request_id}",
        "send lines": f"0x{request_id}",
    }
    assert {note["topic"]: note["span"] for note in project.notes()} == {
        "async": span_ids["process on_the_loop"],
        "plain": span_ids["process on_a_thread"],
        "hidden": span_ids["process behind_a_decorator"],
    }
    assert spans["send hook"]["attributes"]["messaging.message.id"] == str(ids["out"])
    assert spans["process behind_a_decorator"]["status"] == {
        "status_code": "ERROR",
        "description": "cannot reach amqp://shop:***@broker/",
    }
    [line] = [found for found in documents if "topic" in found]
    assert line["headers"]["traceparent"] == f"00-{trace_id}-{span_ids['send lines'][2:]}-{flags}"
    assert traceparents(receiver) == [f"00-{trace_id}-{span_ids['send hook'][2:]}-{flags}"]


def test_an_app_that_does_not_use_opentelemetry_never_loads_it_and_passes_a_trace_on(project, receiver):
    producer = (
        "import os, sys, psycopg, relay\n"
        "with psycopg.connect(os.environ['DATABASE_URL']) as conn:\n"
        "    relay.enqueue(conn, 't', 1, headers={'traceparent': 'as-given'})\n"
        "sys.exit('opentelemetry' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", producer], env=project.environment, check=True)
    project.settings(f'routes.hook.to = "{receiver.url}"')
    project.app('@app.handler()\ndef look(message):\n    note(loaded="opentelemetry" in sys.modules)')
    project.drain()
    assert [note["loaded"] for note in project.notes()] == [False]
    assert traceparents(receiver) == ["as-given"]


SENTRY_APP = """
@app.handler(name="billing", max_attempts=2, backoff=0.01)
def charge(message):
    card = message.payload["card"]
    if message.topic == "crash" and message.attempt == 1:
        os._exit(3)
    if message.topic == "fail":
        raise ValueError("it was refused")
    if message.topic == "blab":
        raise ValueError("the key " + app.relay_options.database_url + " was refused")
"""
LOCAL_TRANSPORT = """
import functools, sentry_sdk

class Notes(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            note(event=event)

sentry_sdk.init = functools.partial(
    sentry_sdk.init, dsn="http://key@127.0.0.1/1", transport=Notes, auto_enabling_integrations=False
)
"""


def test_sentry_hears_of_dead_letters_and_crashes_without_secrets_or_payloads(project):
    project.app(LOCAL_TRANSPORT + code_blocks("telemetry.md", "python")[1] + SENTRY_APP)
    card = "-".join(["4242"] * 4)
    [id] = project.send({"card": card}, topic="fail", key="k")
    project.drain()
    project.send({"card": card}, topic="crash")
    project.drain()
    project.send({"card": card}, topic="blab")
    project.drain()

    dead, crashed, blabbed = (note["event"] for note in project.notes())
    assert dead["extra"].items() >= {"event": "message.dead", "route": "billing", "message_id": id}.items()
    [exception] = dead["exception"]["values"]
    assert (exception["type"], exception["stacktrace"]["frames"][-1]["function"]) == ("ValueError", "charge")
    assert "was refused" in exception["value"]
    assert crashed["extra"]["event"] == "worker.crashed"
    everything = json.dumps([dead, crashed, blabbed])
    assert "the key " in everything
    assert project.environment["DATABASE_URL"] not in everything
    assert card not in everything
