import os
import subprocess
import sys

from tests.support.pages import ROOT

PLACE = """
import subprocess, sys
from fastapi.testclient import TestClient
from api import api

with TestClient(api) as client:
    assert client.post("/orders", json={"total": "19.99"}).json() == {"id": 1}
    assert client.get("/orders/1/invoice").status_code == 404
    drain = [sys.executable, "-m", "relay", "run", "worker:app", "--workers", "1", "--until-empty"]
    subprocess.run(drain, check=True)
    print(client.get("/orders/1/invoice").text)
"""


def test_an_order_placed_through_the_api_gets_its_invoice(empty_url):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RELAY_")}
    options = {
        "cwd": ROOT / "examples" / "fastapi_orders",
        "env": inherited | {"DATABASE_URL": empty_url},
        "text": True,
    }
    subprocess.check_call([sys.executable, "-m", "alembic", "upgrade", "head"], **options)
    assert subprocess.check_output([sys.executable, "-c", PLACE], **options) == '{"total":"19.99"}\n'
