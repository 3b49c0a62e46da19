from pathlib import Path

import pytest

from pool import Settings


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DATABASE_URL", raising=False)

    def load(toml=None, *, dotenv=None, env=None, **arguments):
        for name, content in (("shop.toml", toml), (".env", dotenv)):
            if content is not None:
                Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        for name, value in (env or {}).items():
            monkeypatch.setenv(name, value)
        return Settings.load("shop", fallbacks={"database_url": "DATABASE_URL"}, **arguments)

    return load
