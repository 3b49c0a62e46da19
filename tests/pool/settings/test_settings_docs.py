import subprocess
import sys

import pytest

from pool import LogOptions, Settings
from tests.support.pages import code_blocks


@pytest.mark.parametrize(
    ("page", "logged"),
    [("settings.md", ""), ("dependencies.md", "host.ready"), ("logging.md", '"tenant":"acme","total":12}')],
)
def test_the_example_on_each_page_runs(tmp_path, page, logged):
    (example,) = code_blocks(page, "python")
    (tmp_path / "example.py").write_text(example)
    (tmp_path / "orders.toml").write_text("".join(code_blocks(page, "toml")))
    result = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert logged in result.stderr


def test_the_log_table_in_the_docs_binds(tmp_path):
    (tmp_path / "orders.toml").write_text("".join(code_blocks("logging.md", "toml")))
    options = Settings.load("orders", root=tmp_path).bind(LogOptions, "log")
    assert options.levels == {"httpx": "warning", "orders.rates": "debug"}
