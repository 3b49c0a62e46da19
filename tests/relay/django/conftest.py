"""The Django shop of examples/, with the files of docs/django.md added, in processes of its own."""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest

from tests.support.pages import ROOT, code_blocks

SCRIPT_START = """
import asyncio, contextlib, datetime, django
django.setup()
import relay
from django.core.management import call_command
from django.db import connection, connections, transaction
from shop.models import Order
call_command("migrate", verbosity=0)
"""
SAYING = """
import os

def say(*words):
    "One write, so that threads cannot mix their lines."
    os.write(1, f"\\n{' '.join(map(str, words))}\\n".encode())
"""


class Shop:
    def __init__(self, folder, url):
        self.folder = shutil.copytree(ROOT / "examples" / "django_shop", folder)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RELAY_")}
        self.environment = inherited | {
            "SHOP_DATABASE_URL": url,
            "DJANGO_SETTINGS_MODULE": "shop.settings",
            "RELAY_WORKERS": "1",
        }
        self.add("saying.py", SAYING)

    def add(self, name, text):
        with (self.folder / "shop" / name).open("a") as file:
            file.write("\n" + textwrap.dedent(text))

    def add_from_docs(self, *holding):
        for block in code_blocks("django.md", "python"):
            if any(text in block for text in holding):
                self.add(block.split()[1].removeprefix("shop/"), block)

    def python(self, *arguments, code=0):
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=100,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def script(self, text):
        return self.python("-c", SCRIPT_START + textwrap.dedent(text))

    def drain(self, *arguments):
        return self.python("manage.py", "relay", "run", "--until-empty", *arguments)


@pytest.fixture
def shop(tmp_path, database_url):
    return Shop(tmp_path / "project", database_url)


@pytest.fixture
def new_shop(tmp_path, empty_url):
    return Shop(tmp_path / "project", empty_url)
