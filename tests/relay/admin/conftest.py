import json

import pytest
from click.testing import CliRunner

from relay.cli import main
from tests.support.stage import Stage


@pytest.fixture
def stage(db, database_url):
    return Stage(db, database_url)


@pytest.fixture
def admin(stage):
    return stage.admin


@pytest.fixture
def cli(database_url, tmp_path, monkeypatch):
    """Runs a command in this process, with no terminal. The result's `json` is its parsed output."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, exit_code=0, **environment):
        environment = {"RELAY_DATABASE_URL": database_url, "COLUMNS": "200"} | environment
        result = CliRunner().invoke(
            main, arguments, prog_name="relay", env=environment, catch_exceptions=False
        )
        assert result.exit_code == exit_code, result.output
        result.json = lambda: json.loads(result.stdout)
        return result

    return run
