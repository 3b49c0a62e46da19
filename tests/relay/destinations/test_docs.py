import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import relay
from tests.support.brokers import need_module
from tests.support.receiver import Receiver

DOCS = Path(__file__).parents[3] / "docs"


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["webhooks.md", "brokers.md"])
def test_every_route_passes_the_checks_at_start(page, tmp_path):
    if page == "brokers.md":
        for client in "pika", "confluent_kafka", "boto3", "redis", "nats", "paho.mqtt":
            need_module(client)
    settings = "\n".join(examples(page, "toml"))
    (tmp_path / "relay.toml").write_text(settings)
    app = relay.App(root=tmp_path)
    app.check()  # connects to nothing
    assert [route.name for route in app.routes] == list(tomllib.loads(settings)["routes"])


def test_the_receiver_verifies_what_the_first_route_sends(project):
    route, names = examples("webhooks.md", "toml")[0], {}
    exec(examples("webhooks.md", "python")[0], names)
    project.settings(route)
    project.send({"total": 12}, topic="order.placed")
    with Receiver() as receiver:
        project.drain(routes__billing__to=receiver.url)
    [request] = receiver.requests
    secret = tomllib.loads(route)["routes"]["billing"]["secret"]
    assert names["receive"](secret, request.body, dict(request.headers)) == {"total": 12}


@pytest.fixture
def plug_in(project):
    """The page's files, installed as pip would leave them."""
    for code in examples("custom-destinations.md", "python"):
        project.write(code.split()[1], code)
    groups = tomllib.loads(examples("custom-destinations.md", "toml")[0])["project"]["entry-points"]
    [(group, entries)] = groups.items()
    (project.folder / "relay_folder-1.dist-info").mkdir()
    project.write("relay_folder-1.dist-info/METADATA", "Name: relay-folder\nVersion: 1\n")
    project.write("relay_folder-1.dist-info/entry_points.txt", f"[{group}]\nfolder = {entries['folder']}\n")
    return project


def run_conformance(folder):
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "--basetemp", folder / "scratch", "test_folder.py"]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True).stdout


def test_the_plug_in_delivers_through_a_host(plug_in):
    plug_in.settings(examples("custom-destinations.md", "toml")[1])
    plug_in.send("hello")
    plug_in.drain(routes__archive__to=f"folder://{plug_in.folder}")
    assert [path.read_text().splitlines()[1] for path in plug_in.folder.glob("*.message")] == ['"hello"']


def test_the_plug_in_passes_the_conformance_suite_and_a_faulty_one_does_not(plug_in):
    assert re.search(r"^\d+ passed in", run_conformance(plug_in.folder), re.MULTILINE)
    code = (plug_in.folder / "relay_folder.py").read_text()
    faulty = code.replace("+ message.body", "+ message.body.strip()").replace("relay.Reject", "OSError")
    plug_in.write("relay_folder.py", faulty)
    assert re.findall(r"^FAILED \S+::(\w+)", run_conformance(plug_in.folder), re.MULTILINE) == [
        "test_binary_arrives_byte_for_byte",
        "test_an_oversized_message_is_rejected_alone_and_not_overtaken",
    ]
