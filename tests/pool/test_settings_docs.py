import re
import subprocess
import sys
from pathlib import Path

import pytest

from pool import LogOptions, Settings

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    ("page", "logged"),
    [("settings.md", ""), ("dependencies.md", "host.ready"), ("logging.md", '"tenant":"acme","total":12}')],
)
def test_the_example_on_each_page_runs(tmp_path, page, logged):
    (example,) = blocks(page, "python")
    (tmp_path / "example.py").write_text(example)
    (tmp_path / "orders.toml").write_text("".join(blocks(page, "toml")))
    result = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert logged in result.stderr


def test_the_log_table_in_the_docs_binds(tmp_path):
    (tmp_path / "orders.toml").write_text("".join(blocks("logging.md", "toml")))
    options = Settings.load("orders", root=tmp_path).bind(LogOptions, "log")
    assert options.levels == {"httpx": "warning", "orders.rates": "debug"}
