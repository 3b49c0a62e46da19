import json
import os
import subprocess
import sys
from uuid import uuid4

import pytest

from relay.admin import Which, dead

REJECTS_UNTIL_MENDED = """
@app.handler("*", name="work")
async def work(message: relay.Message):
    if message.payload == "bad" and not (HERE / "mended").exists():
        raise relay.Reject("no such customer")
    note(message)
"""


def test_a_script_sees_a_dead_letter_and_retries_it_without_a_terminal(project, cli):
    project.app(REJECTS_UNTIL_MENDED)
    bad, _ = project.send("bad", "later", key="k")
    project.drain()

    work = cli("status").json()["routes"]["work"]
    assert (work["pending"], work["in_flight"], work["dead"], work["paused"]) == (1, 0, 1, False)
    [letter] = cli("dead", "show", bad).json()
    assert (letter["payload"], letter["error"], letter["holds_key"]) == ("bad", "no such customer", True)

    project.write("mended")
    assert project.json("dead", "retry", "--route", "work")["retried"] == 1
    cli("routes", "pause", "work")
    assert cli("routes", "list").json()[0]["paused"]
    cli("routes", "resume", "work")
    project.drain()
    assert project.payloads() == ["bad", "later"]
    assert cli("dead", "list").json() == []


@pytest.fixture
def letters(stage):
    stage.route("mail", topics=["user.*"])
    stage.route("billing", topics=["order.*"])
    ids = {}
    for name, topic, key, route, error in [
        ("old", "user.made", "ann", "mail", "Timeout after 30 s"),
        ("gone", "order.placed", None, "billing", "no order 100234"),
        ("gone too", "order.paid", None, "billing", "no order 100777"),
        ("refused", "order.paid", "bob", "billing", "HTTP 500"),
    ]:
        [ids[name]] = stage.send(name, topic=topic, key=key)
        stage.bury(route, error)
    stage.db.execute("UPDATE relay.dead_letter SET died_at = now() - interval '3h' WHERE key = 'ann'")
    return ids


def test_filters_choose_dead_letters_and_groups_count_them_by_error(letters, cli):
    def listed(*options):
        names = {id: name for name, id in letters.items()}
        return [names[letter["id"]] for letter in cli("dead", "list", *options).json()]

    assert listed() == ["old", "gone", "gone too", "refused"]
    assert listed("--route", "mail") == listed("--until", "1h") == listed("--error", "TIMEOUT") == ["old"]
    assert listed("--topic", "*.paid", "--since", "1h") == ["gone too", "refused"]
    assert listed("--key", "bob") == listed(letters["refused"]) == ["refused"]
    assert listed("--error", "%") == []
    groups = [(group["count"], group["error"]) for group in cli("dead", "list", "--group").json()]
    assert groups == [(2, "no order 100234"), (1, "HTTP 500"), (1, "Timeout after 30 s")]
    assert "1 of 4" in cli("dead", "list", "--limit", "1", "--text").stdout


def test_nothing_is_resolved_without_a_choice_on_a_dry_run_or_with_one_wrong_id(letters, cli, admin):
    assert "--all" in cli("dead", "discard", exit_code=2).stderr
    assert cli("dead", "discard", "--all", "--dry-run", "--text").stdout == "Would discard 4 dead letters.\n"
    assert "No dead letter" in cli("dead", "discard", letters["old"], str(uuid4()), exit_code=1).stderr
    assert "Did you mean billing?" in cli("dead", "retry", "--route", "biling", exit_code=1).stderr
    assert "neither a time" in cli("dead", "retry", "--since", "lately", exit_code=1).stderr
    assert "is empty" in cli("dead", "discard", "--error", "", exit_code=1).stderr
    assert admin.dead.discard(Which(ids=[])) == 0
    assert admin.dead.count() == 4


def test_discarding_frees_the_key_and_retrying_keeps_the_order(stage, admin, monkeypatch):
    monkeypatch.setattr(dead, "PAGE", 2)
    stage.route("mail")
    held, _ = stage.send("held", "next", key="k")
    stage.send(1, 2, 3, 4, 5)
    stage.bury("mail")

    assert admin.dead.discard(Which(ids=[held])) == 1
    assert stage.deliver("mail") == ["next"]
    assert admin.dead.retry(Which(), lambda _: (stage.intake(), stage.bury("mail"))) == 5
    assert admin.dead.retry(Which()) == 5
    assert stage.deliver("mail") == [1, 2, 3, 4, 5]


def test_export_writes_a_line_for_each_with_the_payload_digit_for_digit(stage, cli, tmp_path):
    stage.route("mail")
    stage.db.execute(
        "INSERT INTO relay.outbox (topic, payload, payload_bytes) VALUES ('t', %s, NULL), ('t', NULL, %s)",
        ['{"price":\r\n 1.10000000000000000001, "text": "a\\nb\u2028"}', b"\x00\xff"],
    )
    stage.intake()
    stage.bury("mail")

    cli("dead", "export", "-o", "letters.jsonl")
    lines = (tmp_path / "letters.jsonl").read_text().splitlines()
    first, second = (json.loads(line, parse_float=str) for line in lines)
    assert first["payload"] == {"price": "1.10000000000000000001", "text": "a\nb\u2028"}
    assert second["payload_base64"] == "AP8="
    assert "Cannot write" in cli("dead", "export", "-o", "no/folder", exit_code=1).stderr


def test_on_a_terminal_it_asks_first_and_draws_a_table(project, letters):
    def on_terminal(*arguments, typed=b""):
        ours, theirs = os.openpty()
        os.write(ours, typed)
        command = [sys.executable, "-m", "relay", "dead", *arguments]
        subprocess.run(
            command,
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env=project.environment,
            cwd=project.folder,
            timeout=60,
        )
        os.close(theirs)
        with os.fdopen(ours, "rb", buffering=0) as screen:
            return screen.read(65536).decode()

    assert "Discard 4 dead letters?" in on_terminal("discard", "--all", typed=b"n\n")
    assert project.count("dead_letter") == 4
    assert "Discarded 3 dead letters." in on_terminal("discard", "--route", "billing", typed=b"y\n")
    assert "TOPIC" in on_terminal("list")
