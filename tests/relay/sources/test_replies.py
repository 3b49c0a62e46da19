import json
from types import SimpleNamespace

import pytest

import relay
from relay.routing.handlers import Layer
from relay.sources.rabbitmq import REPLY_VIA
from tests.support.brokers import free_port, need_module
from tests.support.consumers import RabbitMQHarness


def test_only_a_handler_that_may_reply_is_wrapped(sources):
    def answers(message): ...
    def returns_nothing(message) -> None: ...

    app = relay.App()
    app.handler("ask*")(answers)
    app.handler("other", name="elsewhere")(answers)
    app.handler("asked")(returns_nothing)
    sources.checked('[sources.asked]\nfrom = "amqp://127.0.0.1:1/"', app)
    wrapped = {route.name: Layer.REPLY in dict(route.target.wrappers) for route in app.routes}
    assert wrapped == {"answers": True, "elsewhere": False, "returns_nothing": False}


async def test_a_reply_that_waits_for_its_broker_uses_no_attempt_and_no_second_call(sources):
    calls = []
    app = relay.App()
    app.handler("asked", name="answer")(lambda message: calls.append(message) or 42)
    [route] = sources.checked(f'[sources.asked]\nfrom = "amqp://127.0.0.1:{free_port()}/"', app).routes
    call = route.target.bind(SimpleNamespace(bind=lambda function, _: function))
    request = relay.Message("asked", b"1", headers={REPLY_VIA: "asked", "reply-to": "client"})
    for _ in range(3):
        with pytest.raises(relay.Unreachable):
            await call(request)
    assert calls == [request]
    await dict(route.target.wrappers)[Layer.REPLY].close()


def test_a_plain_handlers_reply_arrives_after_a_crash_and_with_its_correlation_id(project, rabbitmq):
    queue, properties = RabbitMQHarness(rabbitmq), need_module("pika").BasicProperties
    project.settings(f'[sources.asked]\nfrom = "{rabbitmq.url}"\nqueue = "{queue.name}"')
    project.app("""
        @app.handler("asked")
        def answer(message):
            if message.payload == "crash" and not (HERE / "crashed").exists():
                (HERE / "crashed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            note(message)
            return {"crash": [1], "bytes": b"\\xff", "none": None, "bad": object()}.get(message.payload, 0)
    """)
    with queue.channel() as channel:
        mine, replies = channel.queue_declare("", exclusive=True).method.queue, {}
        direct = "amq.rabbitmq.reply-to"
        for name in (mine, direct):
            channel.basic_consume(name, lambda _, __, p, body: replies.update({p.correlation_id: body}), True)
        asked = dict.fromkeys(["crash", "bytes", "none", "bad"], mine)
        for payload, reply_to in (asked | {"direct": direct, "left": "gone", "one way": None}).items():
            request = properties(reply_to=reply_to, correlation_id=f"for {payload}")
            channel.basic_publish("", queue.name, json.dumps(payload), request)
        host = project.start()
        project.wait_until(lambda: len(set(project.payloads())) == 7)
        project.wait_until_settled()
        project.wait_until(lambda: channel.connection.process_data_events(0) or len(replies) >= 3)
    assert replies == {"for crash": b"[1]", "for bytes": b"\xff", "for direct": b"0"}
    [(payload, error)] = project.db.execute("SELECT payload, error FROM relay.dead_letter")
    assert payload == "bad" and "reply cannot be sent" in error
    assert host.stop() == 0
