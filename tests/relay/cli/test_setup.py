"""`relay config`, `relay new` and `relay service`."""

import json
import os
import shlex
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from click.testing import CliRunner

import pool
from relay.cli import main
from tests.support.validators import validator


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "my app 100%"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", sys.path[:])  # loading an app adds its folder
    for name in list(os.environ):
        if name.startswith(("RELAY_", "DATABASE_URL", "WEB_CONCURRENCY")) and "_TEST_" not in name:
            monkeypatch.delenv(name)
    return folder


def relay(*arguments, exit_code=0, **env):
    result = CliRunner().invoke(main, arguments, env=env, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def python(*arguments, cwd, **env):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_config_shows_each_origin_and_no_secret(folder):
    (folder / ".env").write_text("DATABASE_URL=postgres://app:Qz1-secret@db/shop")
    (folder / "relay.toml").write_text(
        '[routes.my-route]\nto = "https://billing.example/Qz2"\nheaders = { X-Api-Key = "Qz3" }'
    )
    variables = {"RELAY_ROUTES__MY_ROUTE__TIMEOUT": "2m"}
    text, as_json = relay("config", **variables).output, relay("config", "--json", **variables).stdout
    assert "Qz" not in text + as_json
    rows = [line.split() for line in text.splitlines()]
    assert ["routes.my-route.timeout", "120", "RELAY_ROUTES__MY_ROUTE__TIMEOUT"] in rows
    settings = json.loads(as_json)["settings"]
    assert settings["database_url"] == {"value": "postgres://***@db/shop", "origin": "DATABASE_URL in .env"}
    assert settings["routes.my-route.headers.X-Api-Key"] == {"value": "***", "origin": "relay.toml"}
    assert settings["schema"] == {"value": "relay", "origin": "default"}


@pytest.mark.parametrize("command", ["config", "service"])
def test_a_bad_setting_is_one_line(folder, command):
    (folder / "other.toml").write_text("wrokers = 2")
    result = relay(command, "--config", "other.toml", exit_code=1)
    assert result.output == "Error: wrokers is not a setting (other.toml). Did you mean workers?\n"


def test_a_new_project_passes_its_tests_on_its_own_copy_of_the_package(folder, tmp_path):
    relay("new", "shop")
    project, site = folder / "shop", tmp_path / "site"
    with zipfile.ZipFile(project / (project / "requirements.txt").read_text().split()[-1]) as wheel:
        wheel.extractall(site)
    (project / "test_copy.py").write_text(
        "import pool, relay.sql\n"
        "def test_copy():\n"
        f"    assert all(m.__file__.startswith({str(site)!r}) for m in (pool, relay, relay.sql))\n"
    )
    done = python("-m", "pytest", cwd=project, PYTHONPATH=str(site), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "4 passed" in done.stdout
    assert list(site.glob("relay/sql/**/*.sql"))
    assert ".env" in (project / ".dockerignore").read_text().split()
    assert "\nUSER 10001\n" in (project / "Dockerfile").read_text()


def test_a_new_project_relays_a_message_as_its_readme_and_procfile_say(folder, empty_url):
    relay("new", ".")
    (folder / ".env").write_text(f"DATABASE_URL={empty_url}")
    lines = [line.strip() for line in (folder / "README.md").read_text().splitlines()]
    migrate, send, run = [line for line in lines if line.startswith("relay ")]
    assert (folder / "Procfile").read_text().endswith(f"release: {migrate}\nworker: {run}\n")
    for line in (migrate, send, f"{run} --until-empty --workers 1"):
        done = python("-m", *shlex.split(line), cwd=folder)
    (record,) = [json.loads(line) for line in done.stderr.splitlines() if ": 12 USD" in line]
    assert record["route"] == "invoices"


def test_a_new_project_runs_under_honcho_as_its_readme_says(folder, empty_url):
    relay("new", ".")
    (folder / ".env").write_text(f"DATABASE_URL={empty_url}\nRELAY_UNTIL_EMPTY=true\nRELAY_WORKERS=1")
    lines = [line.strip() for line in (folder / "README.md").read_text().splitlines()]
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    for line in (line for line in lines if line.startswith("honcho ")):
        done = python("-m", *line.split(), cwd=folder, PATH=path)
    assert "Stopped cleanly" in done.stdout
    version = (folder / ".python-version").read_text().strip()
    assert sys.version.startswith(f"{version}.")
    assert f"FROM python:{version}-slim" in (folder / "Dockerfile").read_text()


@pytest.mark.parametrize(
    ("file", "launcher"), [("pool.py", "module"), ("pool.py", "script"), ("relay.py", "script")]
)
def test_a_projects_own_module_that_hides_ours_is_named_with_the_fix(folder, file, launcher):
    (folder / file).write_text("size = 5")
    (folder / "app.py").write_text("import relay\napp = relay.App()")
    script = Path(sysconfig.get_path("scripts"), "relay")
    start = ["-m", "relay"] if launcher == "module" else [script]
    done = subprocess.run([sys.executable, *start, "run", "app:app"], capture_output=True, text=True)
    assert done.returncode == 1
    assert f"{folder / file} hides the package" in done.stderr and "Rename it" in done.stderr


def test_new_overwrites_nothing(folder):
    (folder / "app.py").write_text("mine")
    assert "already has app.py" in relay("new", ".", exit_code=1).output
    assert "Cannot write" in relay("new", "app.py", exit_code=1).output
    assert [(file.name, file.read_text()) for file in folder.iterdir()] == [("app.py", "mine")]


def test_the_unit_outlasts_the_drain_and_holds_no_secret(folder):
    (folder / "my.toml").write_text('shutdown_timeout = "2m"')
    result = relay("service", "--config", "my.toml", SUDO_USER="shop", DATABASE_URL="postgres://u:Qz4@db/x")
    unit = dict(line.split("=", 1) for line in result.stdout.splitlines() if "=" in line)
    assert shlex.split(unit["ExecStart"].replace("%%", "%")) == [
        *(sys.executable, "-m", "relay", "run", "--config", str(folder / "my.toml"))
    ]
    assert int(unit["TimeoutStopSec"]) > 120
    assert unit["User"] == "shop"
    assert "Qz4" not in result.output
    assert "will not see your shell's DATABASE_URL" in result.stderr


def test_the_unit_does_not_run_as_root_by_default():
    assert "DynamicUser=yes" in relay("service", SUDO_USER="root").stdout


def test_systemd_accepts_the_unit(tmp_path):
    def verify(text):
        unit = tmp_path / "relay.service"
        unit.write_text(text)
        command = [validator("systemd-analyze"), "verify", "--recursive-errors=no", unit]
        return subprocess.run(command, capture_output=True, text=True)

    unit = relay("service").stdout
    accepted = verify(unit)
    assert accepted.returncode == 0, accepted.stderr
    assert verify(unit.replace("KillMode", "KilMode")).returncode != 0


def test_the_windows_service_is_given_the_run_command_and_this_folder(monkeypatch):
    calls = []
    monkeypatch.setattr(pool, "install_windows_service", lambda *given, **named: calls.append((given, named)))
    monkeypatch.setattr(pool, "remove_windows_service", calls.append)
    relay("service", "relay.app:App", "--install", "--name", "shop")
    relay("service", "--remove", "--name", "shop")
    assert calls == [(("shop", ["-m", "relay", "run", "relay.app:App"]), {"directory": Path.cwd()}), "shop"]


@pytest.mark.skipif(sys.platform == "win32", reason="would install a service")
def test_installing_elsewhere_says_that_it_needs_windows():
    assert "needs Windows" in relay("service", "--install", exit_code=1).output
