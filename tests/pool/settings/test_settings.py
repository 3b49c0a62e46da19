import os
import subprocess
import sys
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from pool.errors import SettingsError
from pool.redaction import redact
from pool.settings import Duration, Secret, Settings, Size, parse_duration, parse_size


@dataclass(frozen=True)
class Health:
    port: int | None = None
    address: str = "127.0.0.1"


@dataclass(frozen=True)
class Top:
    workers: int = 1
    database_url: Secret | None = None
    shutdown_timeout: Duration = 25.0
    limit: Size = 0
    ratio: float = 1.0
    notify: bool = True
    data: Path = Path("data")
    health: Health = Health(address="::")


@dataclass(frozen=True)
class Route:
    to: Secret | None = None
    topics: tuple[str, ...] = ("*",)
    timeout: Duration = 30.0
    on_dead: Literal["hold", "skip"] = "hold"

    def __post_init__(self):
        if self.timeout <= 0:
            raise ValueError("timeout must be more than 0")


@dataclass(frozen=True)
class Webhook:
    secret: tuple[Secret, ...] = ()
    headers: dict[str, Secret] = field(default_factory=dict)
    template: str = "{topic}"
    payload: Any = None

    def __post_init__(self):
        for secret in self.secret:
            if not secret.startswith("whsec_"):
                raise ValueError(f"secret {secret} must start with whsec_")


def bind_all(settings):
    top = settings.bind(Top)
    paths = {name: f"routes.{name}" for name in settings.names("routes")}
    routes = {
        name: (settings.bind(Route, path), settings.bind(Webhook, path)) for name, path in paths.items()
    }
    settings.check_unknown()
    return top, routes


def refusal(load, *arguments, **keywords):
    with pytest.raises(SettingsError) as caught:
        bind_all(load(*arguments, **keywords))
    assert "\n" not in str(caught.value)
    return str(caught.value)


def lines(settings):
    return {setting.path: (setting.value, setting.origin) for setting in settings.report()}


def test_each_layer_beats_the_one_before(load):
    def workers(settings, **keywords):
        settings.bind(Top, **keywords)
        return lines(settings)["workers"]

    assert workers(load()) == (1, "default")
    assert workers(load(), defaults={"workers": 2}) == (2, "code")
    assert workers(load("workers = 3"), defaults={"workers": 2}) == (3, "shop.toml")
    Path("shop.production.toml").write_text("workers = 4")
    assert workers(load()) == (4, "shop.production.toml")
    assert workers(load(dotenv="SHOP_WORKERS=5")) == (5, "SHOP_WORKERS in .env")
    assert workers(load(env={"SHOP_WORKERS": "6"})) == (6, "SHOP_WORKERS")
    assert workers(load(overrides={"workers": None})) == (6, "SHOP_WORKERS")
    assert workers(load(overrides={"workers": 7})) == (7, "command line")


def test_a_fallback_only_fills_in_what_is_not_set(load):
    assert load(dotenv="DATABASE_URL=postgres:///a").bind(Top).database_url == "postgres:///a"
    assert load(env={"DATABASE_URL": "postgres:///b"}).bind(Top).database_url == "postgres:///b"
    assert load('database_url = "postgres:///c"').bind(Top).database_url == "postgres:///c"


def test_an_empty_variable_is_not_set(load):
    assert load("workers = 3", env={"SHOP_WORKERS": ""}).bind(Top).workers == 3


def test_the_environment_can_be_named_in_dotenv(load, tmp_path):
    (tmp_path / "shop.staging.toml").write_text("workers = 9")
    settings = load(dotenv="SHOP_ENVIRONMENT=Staging")
    assert (settings.environment, bind_all(settings)[0].workers) == ("staging", 9)
    assert "must be a name" in refusal(load, env={"SHOP_ENVIRONMENT": "../other"})


@pytest.mark.parametrize("how", ["config", "root", "SHOP_CONFIG", "SHOP_ROOT"])
def test_files_and_relative_paths_are_found_from_the_content_root(load, tmp_path, how):
    root = tmp_path / "app"
    root.mkdir()
    (root / "shop.toml").write_text('data = "files"')
    (root / ".env").write_text("SHOP_WORKERS=8")
    place = root / "shop.toml" if "config" in how.lower() else root
    top, _ = bind_all(load(env={how: str(place)}) if how.isupper() else load(**{how: place}))
    assert (top.data, top.workers) == (root / "files", 8)


def test_variables_are_converted_to_the_declared_types(load):
    env = {
        "SHUTDOWN_TIMEOUT": "1m30s",
        "LIMIT": "2 MB",
        "RATIO": "0.5",
        "NOTIFY": "Off",
        "HEALTH__PORT": "80",
    }
    top = load(env={f"SHOP_{name}": value for name, value in env.items()}).bind(Top)
    assert (top.shutdown_timeout, top.limit, top.ratio, top.notify) == (90, 2 << 20, 0.5, False)
    assert top.health == Health(port=80, address="::")


@pytest.mark.parametrize("text", ["a.*, b", '["a.*", "b"]'])
def test_a_variable_holds_a_list_as_json_or_between_commas(load, text):
    assert load(env={"SHOP_ROUTES__R__TOPICS": text}).bind(Route, "routes.r").topics == ("a.*", "b")


def test_a_lone_value_in_a_file_is_a_list_of_one(load):
    assert load('routes.r.topics = "a,b"').bind(Route, "routes.r").topics == ("a,b",)


@pytest.mark.parametrize("name", ["my-route", "My_Route", "my.route"])
def test_a_variable_reaches_a_route_whatever_its_spelling(load, caplog, name):
    settings = load(f'[routes."{name}"]\ntimeout = 3', env={"SHOP_ROUTES__MY_ROUTE__TO": "stdout:"})
    assert bind_all(settings)[1] == {name: (Route(to="stdout:", timeout=3), Webhook())}
    assert not caplog.records


@pytest.mark.parametrize("name", ["My-Route", "my.route"])
def test_a_variable_reaches_a_route_that_only_code_names(load, caplog, name):
    settings = load(env={"SHOP_ROUTES__MY_ROUTE__TIMEOUT": "4"})
    assert settings.names("routes", known=[name]) == [name]
    assert settings.bind(Route, f"routes.{name}", defaults={"timeout": 9}).timeout == 4
    settings.check_unknown()
    assert not caplog.records


def test_a_variable_that_could_mean_two_routes_is_refused(load):
    assert list(bind_all(load("[routes.a-b]\n[routes.a_b]"))[1]) == ["a-b", "a_b"]
    assert "could mean a-b or a_b" in refusal(load, env={"SHOP_ROUTES__A_B__TIMEOUT": "1"})


def test_header_names_keep_their_case_and_hyphens_across_layers(load, caplog):
    env = {
        "SHOP_ROUTES__R__HEADERS": '{"X-Json": "from-json"}',
        "SHOP_ROUTES__R__HEADERS__X_API_KEY": "from-variable",
        "SHOP_ROUTES__R__HEADERS__X_NEW": "only-a-variable",
    }
    _, routes = bind_all(load('[routes.r.headers]\nX-Api-Key = "old"\nOdd_One = 2', env=env))
    assert routes["r"][1].headers == {
        "X-Api-Key": "from-variable",
        "Odd_One": "2",
        "X-Json": "from-json",
        "x-new": "only-a-variable",
    }
    assert not caplog.records


def test_json_in_a_variable_is_text_or_data_as_the_type_says(load, caplog):
    env = {"SHOP_ROUTES__R__TEMPLATE": '{"a": 1}', "SHOP_ROUTES__R__PAYLOAD": '{"id": 1, "ID": null}'}
    webhook = bind_all(load("routes.r.payload = { old = 1 }", env=env))[1]["r"][1]
    assert (webhook.template, webhook.payload) == ('{"a": 1}', {"id": 1, "ID": None})
    assert not caplog.records


@pytest.mark.parametrize(
    ("toml", "expected"),
    [
        ("routes.b.timout = 1", "routes.b.timout is not a setting (shop.toml). Did you mean timeout?"),
        ("[route.b]", "route is not a setting (shop.toml). Did you mean routes?"),
        ("[health]\nprot = 1", "Did you mean port?"),
        ("[routes.b]\nworkers = 2", "Move workers above the first [table]."),
        ("workers = 1\nWorkers = 2", "Workers is not a setting"),
        ('workers = "four"', "workers must be a whole number, not 'four' (shop.toml)."),
        ("workers = true", "must be a whole number"),
        ("workers = 1.5", "must be a whole number"),
        ("ratio = nan", "must be a number"),
        ("[workers]", "workers must be a value, not a table"),
        ("health = 8080", "health must be a table, as in [health] (shop.toml)."),
        ("[[routes]]", "routes must be a table"),
        ('routes.b.on_dead = "drop"', "must be one of hold, skip"),
        ("routes.b.timeout = 0", "routes.b.timeout must be more than 0 (shop.toml)."),
        ("workers = ", "shop.toml is not valid TOML"),
        ('"\\u001b[2J" = 1', "\\x1b[2J is not a setting"),
        pytest.param("a = " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * (2 << 20), "over 1 MB", id="large"),
        ("workers = 1".encode("utf-16"), "Save it as UTF-8"),
        ("workers = 1".encode("utf-16-le"), "Save it as UTF-8"),
    ],
)
def test_a_bad_file_is_one_line_that_names_the_cause(load, toml, expected):
    assert expected in refusal(load, toml)


def test_a_named_file_must_exist(load):
    assert "other.toml: No such file" in refusal(load, config=Path("other.toml"))


def test_a_broken_dotenv_line_is_named_but_not_shown(load):
    message = refusal(load, dotenv='A=1\n\n\nSHOP_DATABASE_URL="hunter2-unclosed\n')
    assert "Line 4" in message
    assert "hunter2" not in message


def test_files_as_windows_saves_them_read_the_same(load):
    settings = load(
        "\ufeffWorkers = 3\r\n\r\nshutdown-timeout = 2\r\n", dotenv="\ufeffexport shop_ratio='2'\r\n"
    )
    top, _ = bind_all(settings)
    assert (top.workers, top.shutdown_timeout, top.ratio) == (3, 2, 2)


def test_a_missing_setting_points_at_its_misspelling(load):
    @dataclass(frozen=True)
    class Rates:
        url: str

    with pytest.raises(SettingsError, match=r"rates\.url is required"):
        load().bind(Rates, "rates")
    with pytest.raises(SettingsError, match=r"rates\.ulr is not a setting .* Did you mean url"):
        load('rates.ulr = "x"').bind(Rates, "rates")


def test_options_from_code_are_converted_and_checked(load):
    settings = load()
    defaults = {"timeout": timedelta(minutes=1), "topics": None, "on_ded": "skip"}
    assert settings.bind(Route, "routes.r", defaults=defaults) == Route(timeout=60)
    with pytest.raises(SettingsError, match=r"on_ded is not a setting \(code\). Did you mean on_dead"):
        settings.check_unknown()


def test_a_tool_without_the_app_passes_over_its_tables_and_checks_the_rest(load):
    def check(toml):
        settings = load(toml)
        settings.bind(Top)
        settings.allow_other_tables()
        settings.check_unknown()

    check("rates.url = 1")
    for misspelt in ("health.prot = 1", "wrokers = 1"):
        with pytest.raises(SettingsError, match="Did you mean"):
            check(misspelt)


def test_tables_in_a_list_are_checked_too(load):
    @dataclass(frozen=True)
    class Fleet:
        servers: list[Health]

    assert load("[[servers]]\nport = 1").bind(Fleet).servers == [Health(port=1)]
    with pytest.raises(SettingsError, match=r"servers\[0\].prot is not a setting"):
        load("[[servers]]\nprot = 1").bind(Fleet)


def test_an_unknown_variable_is_only_logged_and_changes_nothing(load, caplog):
    env = {"SHOP_HEALTH_PORT": "tcp://10.0.0.1:80", "SHOP_SERVICE_HOST": "10.0.0.1", "SHOP_WORKRES": "2"}
    settings = load("workers = 3", env=env)
    assert bind_all(settings)[0].workers == 3
    assert settings.get("health.port") is None
    assert len(caplog.records) == 3
    assert "(SHOP_WORKRES). Did you mean workers?" in caplog.text


@pytest.mark.parametrize(
    "toml",
    [
        'routes.r.secret = "zq9"',
        'routes.r.secret = ["whsec_fine", "zq9-long-and-wrong"]',
        'routes.r.secret = [["zq9"]]',
        'routes.r.headers = "Authorization: zq9"',
        'routes.r.headers = { A = ["zq9"] }',
        'routes.r.to = ["https://example.test/zq9"]',
        'routes.r.secrte = "zq9"',
        'routes.r.secret = "zq9',
        'routes.r.timeout = "whsec_zq9zq9zq9zq9zq9"',
        'workers = "postgres://u:zq9@h"',
    ],
)
def test_no_error_echoes_a_secret(load, toml):
    assert "zq9" not in refusal(load, toml)


def test_secrets_are_masked_in_reports_reprs_and_logs(load):
    settings = load(
        """
        database_url = "postgres://app:Kp1-password@db:5432/shop?sslpassword=Kp2"
        [routes.r]
        to = "https://hooks.example/services/Kp3Kp3Kp3Kp3Kp3Kp3"
        secret = ["whsec_Kp4", "whsec_Kp5"]
        headers = { Authorization = "Bearer Kp6-token" }
        payload = { api_key = "Kp7", url = "amqp://u:Kp8@broker" }
        """
    )
    top, routes = bind_all(settings)
    route, webhook = routes["r"]
    report = lines(settings)
    assert report["database_url"][0] == "postgres://***@db:5432/shop?***"
    assert report["routes.r.to"][0] == "https://hooks.example/***"
    assert "Kp" not in repr((report, top, route, webhook.secret, webhook.headers))
    assert webhook.headers["Authorization"] == "Bearer Kp6-token"
    assert "Kp" not in redact(f"{route.to} whsec_Kp5 Kp6-token Kp1-password /Kp3Kp3Kp3Kp3Kp3Kp3")


def test_text_with_a_secret_name_is_masked_without_the_type(load):
    @dataclass(frozen=True)
    class Api:
        api_key: str

    settings = load('api_key = "untyped-key-7"')
    settings.bind(Api)
    assert lines(settings)["api_key"][0] == redact("untyped-key-7") == "***"


@pytest.mark.parametrize(
    ("value", "seconds"),
    [(2, 2), ("1.5", 1.5), ("250ms", 0.25), ("1h 30m", 5400), ("7D", 604800), ("2 minutes", 120)],
)
def test_durations(value, seconds):
    assert parse_duration(value) == seconds


@pytest.mark.parametrize(
    "value", ["", "-1", -1, "1M", "1h30", "1,5s", "5x", "inf", float("nan"), 10**400, True]
)
def test_what_is_not_clearly_a_duration_is_refused(value):
    with pytest.raises(ValueError, match="must be"):
        parse_duration(value)


def test_sizes():
    assert [parse_size(size) for size in (5, "5", "1kB", "1.5 MiB", "2g")] == [5, 5, 1024, 3 << 19, 2 << 30]
    for bad in (-1, "1.5", "MB", "1,5MB", True):
        with pytest.raises(ValueError, match="must be a size"):
            parse_size(bad)


NAMES = st.sampled_from(
    [
        "workers",
        "health",
        "port",
        "routes",
        "R",
        "r",
        "to",
        "topics",
        "headers",
        "secret",
        "timeout",
        "data",
        "limit",
        "a.b",
    ]
)
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6)
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3)
)


@hypothesis_settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.lists(NAMES, min_size=1, max_size=3).map(".".join), VALUES, max_size=2))
def test_any_input_binds_or_is_refused_in_one_line(overrides):
    try:
        settings = Settings.load("fuzzed", overrides=overrides)
        bind_all(settings)
    except SettingsError as error:
        assert str(error).isprintable()
    else:
        assert "workers" in lines(settings)


def test_dotenv_is_not_imported_without_a_dotenv_file(tmp_path):
    code = "import sys, pool.settings as s; s.Settings.load('shop'); sys.exit('dotenv' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ).returncode == 0
