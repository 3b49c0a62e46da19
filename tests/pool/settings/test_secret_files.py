import os
import threading
from dataclasses import dataclass, field
from pathlib import Path

import pytest

import pool
from pool.settings import files, rereading
from tests.pool.settings.test_settings import Top, Webhook, bind_all, lines, refusal


@pytest.fixture(autouse=True)
def look_every_time(monkeypatch):
    monkeypatch.setattr(rereading, "LOOK_EVERY", 0)


def test_any_setting_can_come_from_a_file(load):
    for name, content in {
        "url": "\ufeffpostgres://u:Fq1-long@db/x\r\n",
        "keys": "whsec_Fq2\r\nwhsec_Fq3\r\n",
        "token": "Bearer Fq4\n",
        "to": "https://a.example\n",
        "count": "3\n",
    }.items():
        Path(name).write_bytes(content.encode())
    env = {
        "DATABASE_URL_FILE": "url",
        "SHOP_ROUTES__R__SECRET_FILE": "keys",
        "SHOP_ROUTES__R__TO_FILE": "to",
        "SHOP_ROUTES__R__HEADERS__X_API_KEY_FILE": "token",
        "SHOP_ROUTES__R__HEADERS__AUTHORIZATION_FILE": "token",
    }
    toml = """
    workers_file = "count"
    routes.r.secret = "whsec_old"
    routes.r.headers = { Authorization = "old", X-File = "a" }
    """
    settings = load(toml, env=env)
    assert settings.get("routes.r.to") == "https://a.example"
    top, routes = bind_all(settings)
    assert (top.workers, top.database_url) == (3, "postgres://u:Fq1-long@db/x")
    assert routes["r"][1].secret == ("whsec_Fq2", "whsec_Fq3")
    assert routes["r"][1].headers == {"Authorization": "Bearer Fq4", "x-api-key": "Bearer Fq4", "X-File": "a"}
    assert lines(settings)["routes.r.secret"][1] == "SHOP_ROUTES__R__SECRET_FILE"
    assert "Fq" not in repr(lines(settings))


def test_a_later_layer_beats_a_file_and_a_real_field_keeps_its_name(load):
    @dataclass
    class Tls:
        workers: int = 0
        key: str = ""
        key_file: Path | None = None
        names: dict[str, str] = field(default_factory=dict)

    options = load('workers_file = "absent"\nkey_file = "a.pem"', env={"SHOP_WORKERS": "2"}).bind(Tls)
    assert (options.workers, options.key, options.key_file.name) == (2, "", "a.pem")


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"SHOP_ROUTES__R__SECRET_FILE": "whsec_zq9"}, "There is no such file"),
        ({"SHOP_ROUTES__R__SECRET_FILE": "empty"}, "empty is empty"),
        ({"SHOP_ROUTES__R__SECRET_FILE": "."}, "Is a directory"),
        ({"DATABASE_URL": "zq9", "DATABASE_URL_FILE": "empty"}, "not both"),
        ({"SHOP_ROUTES__R__SECRTE": "zq9"}, "Did you mean secret?"),
        ({"SHOP_ROUTE__R__SECRET": "zq9"}, "Did you mean routes?"),
        ({"SHOP_ROUTES_R_SECRET": "zq9"}, "Put __ after"),
        ({"SHOP_ROUTES__R__SECRET": "${UNSET_NAME}"}, "${UNSET_NAME}, which is not set"),
    ],
)
def test_a_secret_that_would_not_take_effect_stops_the_start(load, env, expected):
    Path("empty").write_text("\n")
    message = refusal(load, "[routes.r]", env=env)
    assert expected in message and "zq9" not in message


def test_variables_are_put_into_text(load):
    toml = """
    workers = "${COUNT:-4}"
    ratio = "${OVERRULED}"
    [routes.r]
    headers = { Authorization = "Bearer ${TOKEN}" }
    secret = ["${KEY}"]
    template = "$${topic} $5"
    """
    top, routes = bind_all(load(toml, dotenv="KEY=whsec_a", env={"TOKEN": "t${X}", "SHOP_RATIO": "2"}))
    assert top.workers == 4
    assert routes["r"][1] == Webhook(("whsec_a",), {"Authorization": "Bearer t${X}"}, "${topic} $5")


def test_a_reference_that_cannot_be_filled_stops_the_start(load):
    assert "uses ${NOWHERE}, which is not set (shop.toml)" in refusal(load, 'routes.r.to = "${NOWHERE}"')
    assert "is not ${NAME}" in refusal(load, 'routes.r.to = "${env.TOKEN}"')
    assert "Line 2" in refusal(load, "", dotenv="THEIRS=${NOWHERE}\nSHOP_ROUTES__R__SECRET=${NOWHERE}")


def test_secrets_follow_their_files(load):
    Path("keys").write_text("whsec_1")
    settings = load(dotenv="DATABASE_URL=url-1", env={"SHOP_ROUTES__R__SECRET_FILE": "keys"})
    url, webhook = settings.bind(Top).database_url, settings.bind(Webhook, "routes.r")
    assert pool.current(url) is url and pool.current("plain") == "plain"
    Path(".env").write_text("DATABASE_URL=url-22")
    assert pool.current(url) == "url-22" and pool.current(webhook) is webhook
    Path("keys").write_text("whsec_22\nwhsec_1")
    assert pool.current(webhook).secret == ("whsec_22", "whsec_1")
    assert pool.current(webhook) is pool.current(webhook)
    assert pool.redact("whsec_22") == "***"


@pytest.mark.parametrize("spoilt", ["", "SHOP_ROUTES__R__SECRET=wrong", "not a line"])
def test_a_file_that_is_spoilt_leaves_the_last_good_secret_until_it_is_mended(load, caplog, spoilt):
    webhook = load(dotenv="SHOP_ROUTES__R__SECRET=whsec_1").bind(Webhook, "routes.r")
    Path(".env").write_text(spoilt)
    assert pool.current(webhook) is pool.current(webhook) is webhook
    assert [record.event for record in caplog.records] == ["settings.reread_failed"]
    Path(".env").write_text("SHOP_ROUTES__R__SECRET=whsec_22")
    assert pool.current(webhook).secret == ("whsec_22",)


def test_a_named_pipe_that_nothing_serves_is_named(load, monkeypatch):
    monkeypatch.setattr(files, "PIPE_PATIENCE", 0.01)
    os.mkfifo(".env")
    assert "is a named pipe, and nothing wrote" in refusal(load)
    Path(".env").write_text("")  # lets the reading thread end


def test_a_named_pipe_is_read_once_for_all_workers(launch, tmp_path):
    os.mkfifo(tmp_path / ".env")
    threading.Thread(
        target=(tmp_path / ".env").write_text, args=("APP_START_TIMEOUT=77",), daemon=True
    ).start()
    source = """
    @host.every(60, per="worker", at_start=True)
    def show(options: pool.HostOptions):
        say("shown", value=options.start_timeout)
    """
    assert [record["value"] for record in launch(source, workers=2).wait_for("shown", 2)] == [77, 77]
