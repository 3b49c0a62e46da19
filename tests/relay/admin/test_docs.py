"""The examples in docs/operating.md and docs/dashboard.md."""

import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

DOCS = Path(__file__).parents[3] / "docs"


def examples(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL))


@pytest.fixture
def dead_id(stage, database_url, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", database_url)
    stage.route("billing")
    stage.route("search")
    [id] = stage.send(1, topic="order.placed", key="customer-42")
    stage.deliver("search")
    stage.bury("billing", "timeout")
    return id


def test_the_commands_run_in_the_order_given(stage, cli, admin, dead_id):
    for line in examples("operating.md", "sh").replace("$ID", dead_id).splitlines():
        if " rename " in line:
            stage.leave()
        cli(*shlex.split(line)[1:], exit_code=int(line.startswith("relay doctor")))
    assert [route["name"] for route in admin.routes.all()] == ["billing"]
    assert (admin.dead.count(), admin.messages.count_key("customer-42")) == (0, 0)


def test_the_python_example_retries_and_replays(stage, dead_id):
    exec(examples("operating.md", "python"), {})
    assert stage.deliver("billing") == stage.deliver("search") == [1]


async def test_the_mounted_dashboard_lets_in_staff_alone(dead_id):
    example = {}
    exec(examples("dashboard.md", "python"), example)
    for user, status in [
        (None, 403),
        (SimpleNamespace(is_staff=False), 403),
        (SimpleNamespace(is_staff=True), 200),
    ]:

        async def signed_in(scope, receive, send, user=user):
            await example["app"](scope | {"user": user}, receive, send)

        web = httpx.AsyncClient(transport=httpx.ASGITransport(signed_in), base_url="http://shop.test")
        assert (await web.get("/admin/relay/api/status")).status_code == status
