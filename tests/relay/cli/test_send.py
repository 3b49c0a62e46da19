import json
import uuid

import pytest
from click.testing import CliRunner

from relay.cli import main, send
from relay.payloads import MAX_BYTES


@pytest.fixture
def relay_send(database_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments, input=None, url=database_url):
        return CliRunner().invoke(
            main, ["send", *arguments], input=input, env={"RELAY_DATABASE_URL": url}, catch_exceptions=False
        )

    return invoke


def stored(db, columns="payload::text"):
    return db.execute(f"SELECT {columns} FROM relay.outbox ORDER BY position").fetchall()


def test_one_message_is_stored_as_typed_and_its_id_is_printed(relay_send, db):
    options = ["--key", "k", "--header", "a=b=c", "--header", "d=", "--delay", "90", "--dedupe-key", "once"]
    id = uuid.UUID(relay_send("t", '{"n":  1.50}', *options).stdout.strip())
    report = json.loads(relay_send("bare", "--json").stdout)
    assert stored(db, "id, payload::text, key, headers, dedupe_key, deliver_at > now() + '1 minute'") == [
        (id, '{"n":  1.50}', "k", {"a": "b=c", "d": ""}, "once", True),
        (uuid.UUID(report["id"]), "{}", None, None, None, None),
    ]


@pytest.mark.parametrize("source", ["orders.jsonl", "-"])
def test_a_file_as_windows_saves_it_is_read_in_order(relay_send, db, tmp_path, monkeypatch, source):
    monkeypatch.setattr(send, "BATCH_MESSAGES", 2)
    content = '\ufeff{"a": "é\u2028"}\r\n\r\n  \r\n1e400\r\nnull'.encode()
    (tmp_path / "orders.jsonl").write_bytes(content)
    assert relay_send("t", "--file", source, input=content).stdout == "Enqueued 3 messages.\n"
    assert stored(db) == [('{"a": "é\u2028"}',), ("1e400",), ("null",)]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [(b"{", "not JSON"), (b"NaN", "NaN"), (b'"\xe9"', "not UTF-8"), (b" " * MAX_BYTES + b" 1", "16 MB")],
    ids=["cut short", "NaN", "Latin-1", "too long"],
)
def test_a_bad_line_is_named_and_nothing_is_enqueued(relay_send, db, monkeypatch, line, complaint):
    monkeypatch.setattr(send, "BATCH_MESSAGES", 1)
    result = relay_send("t", "--file", "-", input=b"1\n\n" + line + b"\n2\n")
    assert result.exit_code == 1
    assert "standard input, line 3: " in result.stderr
    assert complaint in result.stderr
    assert stored(db) == []


def test_bad_arguments_say_what_is_wrong(relay_send, db, empty_url):
    for arguments, complaint in [
        (["t", "hello"], "not JSON"),
        (["", "1"], "Error: The topic is empty"),
        (["t", "--delay", "soon"], "not a duration"),
        (["t", "--header", "Accept: a=b"], "NAME=VALUE"),
        (["t", "1", "--file", "-"], "not both"),
        (["t", "--file", "-", "--dedupe-key", "d"], "every line"),
        (["t", "--file", "absent.jsonl"], "No such file"),
    ]:
        result = relay_send(*arguments)
        assert result.exit_code != 0
        assert complaint in result.stderr
    assert "Run: relay migrate" in relay_send("t", url=empty_url).stderr
    assert stored(db) == []
