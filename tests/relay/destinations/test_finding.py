import subprocess
import sys

import pytest

from relay.destinations import BUILT_IN, find
from relay.destinations.template import template
from relay.errors import Reject
from relay.options import RouteOptions
from relay.testing.conformance import message
from tests.support.brokers import need_module

CLIENTS = {
    "rabbitmq": "pika",
    "kafka": "confluent_kafka",
    "aws": "boto3",
    "redis": "redis",
    "nats": "nats",
    "mqtt": "paho",
}


@pytest.fixture
def plug_ins(tmp_path, monkeypatch):
    (tmp_path / "pigeons-1.dist-info").mkdir()
    (tmp_path / "pigeons-1.dist-info/METADATA").write_text("Name: pigeons\nVersion: 1\n")
    (tmp_path / "pigeons-1.dist-info/entry_points.txt").write_text(
        "[relay.destinations]\npigeon = pigeons:Pigeon\nbroken = no_such_module:X\nplain = pigeons:relay\n"
    )
    (tmp_path / "pigeons.py").write_text("import relay\nclass Pigeon(relay.Destination): pass\n")
    monkeypatch.syspath_prepend(tmp_path)


def test_a_plug_in_is_found_by_its_scheme(plug_ins):
    assert find("Pigeon://loft").__name__ == "Pigeon"


@pytest.mark.parametrize(
    ("to", "complaint"),
    [("broken:", "no_such_module"), ("plain:", "must be a subclass"), ("hush", "one of: amqp:.* pigeon:")],
)
def test_a_bad_plug_in_or_an_unknown_scheme_is_explained(plug_ins, to, complaint):
    with pytest.raises(ValueError, match=complaint):
        find(to)


def test_without_the_extras_webhooks_work_and_each_broker_names_its_install_command():
    code = f"""
import sys
sys.modules.update(dict.fromkeys({[*CLIENTS.values(), "botocore", "hiredis", "nkeys"]}))
from relay.destinations import BUILT_IN, find
for scheme in BUILT_IN:
    try:
        print(find(scheme + "://").__name__)
    except ValueError as error:
        print(error)
"""
    lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    for line, (path, extra) in zip(lines, BUILT_IN.values(), strict=True):
        assert line.endswith(f"pip install '.[{extra}]'" if extra else path.partition(":")[2])


@pytest.mark.parametrize(
    ("to", "options", "complaint"),
    [
        ("amqp://user:hush@localhost:port", {}, "must look like amqp://"),
        ("amqp://user:hush@localhost/?colour=hush", {}, "the parameter 'colour'"),
        ("amqp://localhost", {"routing_key": "{payload}"}, "may use only"),
        ("redis://:hush@localhost/orders", {}, "database's number"),
        ("redis://:hush@localhost?colour=hush", {}, "the parameter 'colour'"),
        ("redis://localhost", {"max_length": 0}, "at least 1"),
        ("nats://hush@localhost/orders", {}, "no path"),
        ("nats://hush@localhost,", {}, "must look like nats://"),
        ("kafka://user:hush@localhost/orders", {}, "no path"),
        ("kafka://localhost", {"client": {"ACKS": "1"}}, "cannot set acks"),
        ("kafka://localhost", {"client": {"topic.acks": "0"}}, "cannot set topic.acks"),
        ("kafka://localhost", {"client": {"lingr.ms": "1"}}, "lingr.ms"),
        ("sqs://key:hush@orders", {}, "must look like sqs://"),
        ("sqs://orders", {"endpoint_url": "localhost:1"}, "must start with http"),
        ("sqs://orders", {"secret_access_key": "hush"}, "go together"),
        ("sns://orders", {}, "must look like sns://arn"),
    ],
)
def test_a_bad_broker_setting_is_refused_without_quoting_a_secret(to, options, complaint):
    need_module(CLIENTS[BUILT_IN[to.partition(":")[0]][1]])
    kind = find(to)
    with pytest.raises(ValueError, match=complaint) as refusal:
        kind("route", RouteOptions(to=to), kind.Options(**options))
    assert "hush" not in str(refusal.value)


def test_a_template_fills_in_fields_and_leaves_their_text_alone():
    fill = template("stream", "{{{headers.x.y}}}:{topic}:{key}:{id}")
    assert fill(message(key="{id}", topic="t", id_text="1", headers={"x.y": "acme"})) == "{acme}:t:{id}:1"
    with pytest.raises(Reject, match=r"stream needs \{key\}"):
        fill(message(headers={"x.y": "acme"}))


@pytest.mark.parametrize("text", ["{", "{}", "{topic.__class__}", "{topic!r}", "{key:>9}", "{headers.}"])
def test_a_template_takes_only_the_documented_fields(text):
    with pytest.raises(ValueError, match="may use only"):
        template("stream", text)
