"""The package as pip installs it. Everything is built from a copy, so the checkout stays clean."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PACKAGES = {"pool": "pool", "relay": "relay", "sql": "relay/sql"}
# No index is needed: the build uses the tests' own setuptools, and dependencies are lent by `lend`.
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--quiet"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix() for path in found}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for folder in (*PACKAGES, "tests", "benchmarks", "examples"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def from_a_wheel(source, folder):
    shutil.copytree(source, folder / "copy")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", folder, folder / "copy")
    [wheel] = folder.glob("outbox_relay-*-py3-none-any.whl")
    return wheel


def from_a_git_url(source, folder):
    shutil.copytree(source, folder / "repository")
    alone = {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    git = [
        "git",
        "-C",
        folder / "repository",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
    ]
    for command in (["init"], ["add", "."], ["commit", "--message", "Copy the checkout"]):
        run(*git, *command, env=alone)
    return f"outbox-relay @ git+{(folder / 'repository').as_uri()}"


def lend(distribution, site, extras=()):
    """Links what a distribution declares that it needs into `site`, and nothing else."""
    for requirement in map(Requirement, distribution.requires or []):
        marker = requirement.marker
        if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            needed = metadata.distribution(requirement.name)
            assert requirement.specifier.contains(needed.version, prereleases=True), requirement
            for top in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(needed.locate_file(top))
            lend(needed, site, requirement.extras)


@pytest.mark.parametrize("origin", [from_a_wheel, from_a_git_url])
def test_pip_installs_it_whole_and_it_runs_outside_the_checkout(origin, source, tmp_path, empty_url):
    home, work = tmp_path / "venv", tmp_path / "work"
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python"]
    tools = tmp_path / "tools"
    tools.mkdir()
    for top in {file.parts[0] for file in metadata.files("setuptools")}:
        (tools / top).symlink_to(metadata.distribution("setuptools").locate_file(top))
    requirement = origin(source, tmp_path)
    run(*pip, "install", *OFFLINE, "--no-compile", requirement, env=os.environ | {"PYTHONPATH": str(tools)})

    shipped = {path for path in files_in(site) if ".dist-info/" not in path}
    assert shipped == {
        f"{to}/{path}" for folder, to in PACKAGES.items() for path in files_in(source / folder)
    }

    [installed] = metadata.distributions(path=[str(site)])
    lend(installed, site)
    work.mkdir()
    environment = {"PATH": os.defpath, "DATABASE_URL": empty_url, "RELAY_ROUTES__ALL__TO": "stdout:"}

    def relay(*arguments):
        return run(home / "bin/relay", *arguments, cwd=work, env=environment)

    assert "is now at version" in relay("migrate")
    relay("send", "order.placed", '{"total": 12}')
    assert json.loads(relay("run", "--until-empty", "--workers", "1"))["payload"] == {"total": 12}
    relay("new", "shop")
    assert {"app.py", "relay.toml", "Procfile", "Dockerfile", ".gitignore"} <= files_in(work / "shop")
