import inspect
import re
import subprocess
import sys
from fnmatch import fnmatchcase
from itertools import product
from json import loads

import psycopg
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import relay
from pool import SettingsError
from relay.admin import Admin, NotFound
from relay.cli import main
from relay.endpoints import Endpoints
from relay.endpoints.patterns import overlap
from tests.support.pages import code_blocks

FIELDS = "header_names", "max_in_flight", "rate_limit", "serial"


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
        ({"topics": "order.[z-a]"}, "not a topic pattern"),
        ({"topics": ["order.*", "ordr.*"]}, r"No message can match the topic 'ordr\.\*'. On offer: test, "),
        ({"url": "https://intranet.test/hunter2"}, "not public"),
        ({"url": "http://10.0.0.7"}, "not public"),
        ({"headers": {"Host": "hunter2"}}, "cannot set host"),
        ({"headers": {"a": "hunter2\r\nb: c"}}, "one line"),
        ({"headers": {"a": None}}, "needs a value"),
        ({"headers": {"a": "hunter2" * 2000}}, "8192 bytes"),
        ({"max_in_flight": 1001}, "max in flight is 1 to 1000"),
        ({"rate_limit": "fast"}, "must be like"),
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


@pytest.mark.parametrize(("hard", "slots"), [(512, 224), (4096, 3360)])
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
        ({"topics": None}, "must name what they may get"),
        ({"topics": ["order.*", "*"]}, "must name what they may get"),
        ({"topics": ["*.*"]}, "must name what they may get"),
        ({"topics": ["[a-z]*"]}, "must name what they may get"),
        ({"tenant_max_in_flight": 3}, "Use endpoint_max_in_flight"),
        ({"proxy": "ftp://a"}, "proxy must look like"),
    ],
)
def test_bad_settings_are_refused_at_start(customers, options, complaint):
    with pytest.raises(SettingsError, match=complaint):
        customers.configure(**options)


def test_a_tenant_s_view_reaches_no_other_tenant_s_endpoint_by_any_call(customers):
    everyone = customers.endpoints
    ours, theirs, nobodys = customers.add("a", "acme"), customers.add("b", "globex"), customers.add("c")
    customers.send("theirs", tenant="globex")
    customers.fan_out()
    [(their_message,)] = customers.project.db.execute("SELECT DISTINCT id FROM relay.message")
    view, before = everyone.for_tenant("acme"), [everyone.get(theirs), everyone.get(nobodys)]
    arguments = {"message": their_message, "since": "1h"}
    tried = []
    for name, method in inspect.getmembers(view, inspect.ismethod):
        parameters = inspect.signature(method).parameters
        if "id" in parameters and not name.startswith("_"):
            tried.append(name)
            for id in theirs, nobodys:
                with pytest.raises(NotFound, match=rf"No endpoint has the id {id}\.$"):
                    method(id, **{each: arguments[each] for each in arguments if each in parameters})
    assert len(tried) == 13
    for steer in view.resend, view.skip:
        with pytest.raises(NotFound, match="no such message"):
            steer(ours, their_message)
    for call in (
        lambda: view.all(tenant="globex"),
        lambda: view.add("https://example.com", tenant="globex"),
        lambda: view.for_tenant("globex"),
        view.reencrypt,
        lambda: everyone.for_tenant(None),
        lambda: everyone.for_tenant(""),
    ):
        with pytest.raises(relay.RelayError, match="tenant"):
            call()
    assert [each["id"] for each in view.all()] == [ours] and view.all(search="globex") == []
    assert view.add("https://not-yet.test")["tenant"] == "acme"
    assert [everyone.get(theirs), everyone.get(nobodys)] == before


@given(*[st.lists(st.sampled_from(["a", "b", "*", "?"]), max_size=3).map("".join)] * 2)
def test_two_patterns_overlap_if_some_topic_matches_both(first, second):
    topics = ["".join(letters) for size in range(7) for letters in product("ab", repeat=size)]
    assert overlap(first, second) == any(fnmatchcase(t, first) and fnmatchcase(t, second) for t in topics)
    assert overlap(f"{first}[ab]", f"{first}a") and not overlap(f"{first}[!a]", f"{first}a")


@pytest.mark.parametrize("form", ["{},{}", "{}, {}", "{}\n{}\n", '["{}", "{}"]'])
def test_several_keys_in_one_text_are_read_as_a_host_reads_its_variable(customers, form):
    both = Endpoints(customers.url, encryption_key=form.format(customers.key, "n" * 32))
    added = both.add("https://example.com/hooks")
    assert customers.endpoints.secret(added["id"]) == added["secret"]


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

    added = run(
        "add", "https://example.com/token", "--tenant", "a\x1b[2J", "--topic", "o*", "--topic", "test"
    )
    id = added["id"]
    assert (added["topics"], run("secret", id)) == (["o*", "test"], {"secret": added["secret"]})
    assert added["secret"] != run("rotate", id, "--overlap", "1h")["secret"] == run("secret", id)["secret"]
    assert run("update", id, "--description", "theirs")["description"] == "theirs"
    changed = run(
        "update", id, "--header", "X-A: b", "--max-in-flight", "3", "--rate-limit", "30/m", "--serial"
    )
    assert [changed[name] for name in FIELDS] == [["x-a"], 3, 0.5, True]
    changed = run("update", id, "--no-headers", "--max-in-flight", "0", "--rate-limit", "0", "--no-serial")
    assert [changed[name] for name in FIELDS] == [[], None, None, False]
    assert [len(run("list", "--search", part)) for part in ("HEIR", id[:6], "example", "token")] == [
        1,
        1,
        1,
        0,
    ]
    assert run("test", id)["message_id"] and run("attempts", id, "--failed") == []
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
