import re
import subprocess
import sys
from json import loads

import psycopg
import pytest
from click.testing import CliRunner

import relay
from pool import SettingsError
from relay.admin import Admin
from relay.cli import main
from relay.endpoints import Endpoints
from tests.support.pages import code_blocks


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"url": "ftp://example.com"}, "must look like https://"),
        ({"url": "https://user:hunter2@example.com"}, "with no password"),
        ({"url": "https://example.com/a\r\nhost: b"}, "url is http or https"),
        ({"url": "https://example.com/" + "a" * 2048}, "at most 2048 bytes"),
        ({"tenant": ""}, "tenant is 1 to 255 bytes"),
        ({"tenant": "a\0"}, "NUL"),
        ({"topics": []}, "1 to 100 patterns"),
        ({"topics": "[z-a]"}, "not a topic pattern"),
        ({"route": "customer"}, "must be one of: customers"),
        ({"secret": "not base64!"}, "must be whsec_"),
    ],
)
def test_a_bad_endpoint_is_refused_with_its_cause(customers, fields, complaint):
    with pytest.raises(relay.RelayError, match=complaint) as refusal:
        customers.endpoints.add(**{"url": "https://example.com"} | fields)
    assert type(refusal.value) is relay.RelayError and "hunter2" not in str(refusal.value)
    assert customers.endpoints.all() == []


def test_sql_cannot_store_a_plain_secret_or_hand_a_backlog_to_another_tenant(customers):
    customers.add("a", "acme")
    for change in "sealed_secret = 'whsec_abcd'", "tenant = 'globex'", "tenant = NULL":
        with pytest.raises(psycopg.errors.CheckViolation):
            customers.project.db.execute(f"UPDATE relay.endpoint SET {change}")


def test_a_role_with_rights_on_the_table_alone_can_manage_endpoints(customers):
    db = customers.project.db
    role = f"application_{db.info.dbname}"
    with db.transaction(force_rollback=True):
        db.execute(f"""
            CREATE ROLE {role};
            GRANT USAGE ON SCHEMA relay TO {role};
            GRANT SELECT, INSERT, UPDATE, DELETE ON relay.endpoint TO {role};
            SET LOCAL ROLE {role};
            SET CONSTRAINTS ALL IMMEDIATE;
            INSERT INTO relay.endpoint (route, url, disabled_at)
            VALUES ('customers', 'https://example.com', now());
            UPDATE relay.endpoint SET disabled_at = NULL, topics = '{{a.*}}'""")
        assert db.execute("DELETE FROM relay.endpoint RETURNING likes").fetchall() == [(["a.%"],)]


@pytest.mark.parametrize(("hard", "slots"), [(512, 224), (4096, 2000)])
def test_slots_fit_the_limit_on_open_files_once_that_is_raised(customers, hard, slots):
    script = f"""if True:
        import resource, relay
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, {hard}))
        app = relay.App()
        app.check()
        print(app.routes[1].options.concurrency, resource.getrlimit(resource.RLIMIT_NOFILE)[0])"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=customers.project.folder)
    assert printed.split() == [b"%d" % slots, b"%d" % hard]


def test_a_secret_opens_only_for_its_own_endpoint_and_key(customers):
    first, second = customers.add("a"), customers.add("b")
    customers.project.db.execute(
        "UPDATE relay.endpoint SET sealed_secret = (SELECT sealed_secret FROM relay.endpoint WHERE id = %s)",
        [first],
    )
    assert customers.endpoints.secret(first).startswith("whsec_")
    stranger = Endpoints(customers.url, encryption_key="w" * 32)
    for endpoints, id in (customers.endpoints, second), (stranger, first):
        with pytest.raises(relay.RelayError, match="No encryption_key opens"):
            endpoints.secret(id)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"encryption_key": []}, "openssl rand"),
        ({"encryption_key": "short"}, "32 or more"),
        ({"allow_networks": ["intranet"]}, "allow_networks takes networks"),
        ({"ordered": False}, "ordered must be true"),
    ],
)
def test_bad_settings_are_refused_at_start(customers, options, complaint):
    with pytest.raises(SettingsError, match=complaint):
        customers.configure(**options)


@pytest.mark.parametrize(("size", "most"), [(10, 100), (1_000_000, 8)])
def test_a_fan_out_goes_in_bounded_steps_and_misses_no_endpoint(customers, size, most):
    db, endpoints = customers.project.db, most * 3 // 2
    db.execute(
        "INSERT INTO relay.endpoint (route, url)"
        " SELECT 'customers', 'https://example.com' FROM generate_series(1, %s)",
        [endpoints],
    )
    customers.send("a" * size, "b" * size)
    while db.execute("SELECT more FROM relay.intake(100, 60)").fetchone()[0]:
        pass
    seqs, at, copied = [seq for (seq,) in db.execute("SELECT seq FROM relay.message ORDER BY 1")], None, 0
    while seqs:
        [(at, done, _)] = db.execute("SELECT * FROM relay.fan_out('customers', %s, 100, %s)", [seqs, at])
        before, copied, seqs = copied, customers.project.count("outbox"), seqs[done:]
        assert copied - before <= most + 1
    orders = db.execute(
        "SELECT string_agg(substr(payload::text, 2, 1), '' ORDER BY position) FROM relay.outbox GROUP BY key"
    )
    assert orders.fetchall() == [("ab",)] * endpoints


def test_a_route_with_endpoints_is_not_removed(customers):
    customers.add("a")
    with pytest.raises(relay.RelayError, match="has 1 endpoint"):
        Admin(customers.url).routes.remove("customers")


def test_the_commands_take_an_endpoint_through_its_life(customers, monkeypatch):
    monkeypatch.chdir(customers.project.folder)

    def run(*arguments):
        done = CliRunner(env={"DATABASE_URL": customers.url}).invoke(main, ["endpoints", *arguments])
        assert done.exit_code == 0, done.output
        return done.stdout if "--text" in arguments else loads(done.stdout)

    added = run("add", "https://example.com/token", "--tenant", "a\x1b[2J", "--topic", "a.*", "--topic", "b")
    id = added["id"]
    assert (added["topics"], run("secret", id)) == (["a.*", "b"], {"secret": added["secret"]})
    assert added["secret"] != run("rotate", id, "--overlap", "1h")["secret"] == run("secret", id)["secret"]
    assert run("update", id, "--description", "theirs")["description"] == "theirs"
    assert run("disable", id)["state"] == "disabled"
    listed = run("list", "--state", "disabled", "--text")
    assert id in listed and "token" not in listed and "\x1b" not in listed
    assert run("list", "--state", "active") == []
    assert run("enable", id)["state"] == "active"
    assert "theirs" in run("show", id, "--text")
    assert run("replay", id, "--since", "1h", "--yes")["replayed"] == 0
    assert run("remove", id, "--yes")["removed"] == 1
    assert run("list") == []


def test_the_manual_s_examples_work(customers, monkeypatch):
    project, url = customers.project, "https://acme.example/hooks"
    project.settings(code_blocks("endpoints.md", "toml")[0] + 'allow_networks = ["127.0.0.1"]')
    project.environment["RELAY_ROUTES__CUSTOMERS__ENCRYPTION_KEY"] = customers.key
    for name in "DATABASE_URL", "RELAY_ROUTES__CUSTOMERS__ENCRYPTION_KEY":
        monkeypatch.setenv(name, project.environment[name])
    for text in code_blocks("endpoints.md", "sql"):
        project.db.execute(text.replace(url, f"{customers.receiver.url}/sql"))
    for text in code_blocks("endpoints.md", "python"):
        exec(text.replace(url, f"{customers.receiver.url}/python"), {})
    assert all(each["url"].startswith(customers.receiver.url) for each in customers.endpoints.all())
    project.drain()
    assert customers.got("python") == customers.got("sql") == [{"total": 12}]


def test_an_app_that_uses_neither_endpoints_nor_transactions_imports_neither(tmp_path):
    script = """if True:
        import sys, relay
        app = relay.App()
        @app.handler("a")
        def handle(message: relay.Message, stopping: "pool.Stopping"): ...
        import pool
        app.check()
        print(*sys.modules)"""
    (tmp_path / "relay.toml").write_text('[routes.hook]\nto = "https://example.com"')
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert "relay.worker" in loaded
    assert not re.findall(r"relay\.endpoints|relay\.transactions|cryptography", loaded)
