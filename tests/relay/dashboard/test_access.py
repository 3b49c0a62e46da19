"""Who gets in, and the `relay dashboard` command."""

import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
from starlette.responses import RedirectResponse

from relay import RelayError
from relay.dashboard import Dashboard, api

TOKEN = "a-token-of-enough-length"
OURS = {"authorization": f"Bearer {TOKEN}", "x-relay-dashboard": "1"}


def client(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://relay.test")


@contextmanager
def serving(project, **environment):
    command = [sys.executable, "-m", "relay", "dashboard"]
    environment = project.environment | environment
    with subprocess.Popen(
        command, env=environment, cwd=project.folder, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0


@pytest.mark.parametrize(
    "guards", [{}, {"token": ""}, {"token": "short"}, {"token": TOKEN, "authorize": bool}]
)
def test_there_is_no_dashboard_without_one_sound_guard(guards):
    with pytest.raises(RelayError, match="token"):
        Dashboard(None, **guards)


async def test_every_call_needs_the_token_in_its_header(admin):
    web = client(Dashboard(admin, token=TOKEN))
    for method, paths in {"GET": api.READS, "POST": api.CHANGES}.items():
        for path in paths:
            for wrong in ("", "Bearer ", f"Bearer {TOKEN}x", f"Basic {TOKEN}", "Bearer é".encode()):
                headers = OURS | {"authorization": wrong}
                reply = await web.request(method, f"/api/{path}?token={TOKEN}", headers=headers)
                assert reply.status_code == 401
    assert (await web.get("/")).status_code == 401
    assert (await web.get("/api/status", headers=OURS)).json()["outbox"] == 0


@pytest.mark.parametrize("answer", [False, None, "yes", RedirectResponse("/login")])
async def test_only_true_from_the_host_app_lets_a_request_in(admin, answer):
    async def authorize(request):
        return request.cookies.get("staff") == "1" or answer

    web = client(Dashboard(admin, authorize=authorize))
    assert [(await web.get(path)).status_code for path in ("/", "/api/status")] == [403, 403]
    assert (await web.get("/api/status", headers={"cookie": "staff=1"})).status_code == 200


async def test_a_signed_in_browser_changes_nothing_for_another_site(stage, admin):
    stage.route("mail")
    web, ours = client(Dashboard(admin, authorize=lambda _: True)), {"x-relay-dashboard": "1"}
    for headers in [
        {},
        ours | {"sec-fetch-site": "cross-site"},
        ours | {"sec-fetch-site": "same-site"},
        ours | {"origin": "http://other.test"},
        ours | {"origin": "null"},
    ]:
        assert (await web.post("/api/routes/mail/pause", headers=headers)).status_code == 403
    assert (await web.get("/api/routes/mail/pause", headers=ours)).status_code == 405
    assert not admin.routes.all()[0]["paused"]
    assert "frame-ancestors 'none'" in (await web.get("/")).headers["content-security-policy"]

    await web.post("/api/routes/mail/pause", headers=ours | {"origin": "http://relay.test"})
    assert admin.routes.all()[0]["paused"]


async def test_bad_input_is_refused_with_its_cause(admin):
    web = client(Dashboard(admin, token=TOKEN))
    for method, path, status, cause in [
        ("GET", "api/messages/7", 400, "not a message id"),
        ("GET", "api/messages?since=lately", 400, "neither a time"),
        ("GET", "api/messages?cursor=-1", 400, "whole number"),
        ("GET", "api/messages?key=%00", 400, "NUL"),
        ("GET", "api/messages?topic=[z-a]", 400, "not a topic pattern"),
        ("GET", "api/overview?seconds=999999999", 400, "whole number"),
        ("GET", "api/dead?after=1", 400, "after must be"),
        ("GET", "api/dead?route=absent", 404, "No route is named absent"),
        ("POST", "api/dead/discard", 400, "Give an id"),
        ("POST", "api/routes/mail/remove", 404, "The actions are"),
        ("GET", "static/app.py", 404, "no such file"),
    ]:
        reply = await web.request(method, f"/{path}", headers=OURS)
        assert (reply.status_code, cause in reply.json()["error"]) == (status, True), reply.text


async def test_a_list_that_has_grown_since_it_was_shown_is_left_alone(stage, admin):
    stage.route("mail")
    stage.send(1, 2)
    stage.bury("mail")
    web = client(Dashboard(admin, token=TOKEN))
    reply = await web.post("/api/dead/discard?until=0s&count=1", headers=OURS)
    assert ("has grown" in reply.json()["error"], admin.dead.count()) == (True, 2)
    assert (await web.post("/api/dead/discard", content=b" " * 70_000, headers=OURS)).status_code == 413


def test_the_command_listens_on_loopback_and_prints_a_link_with_a_new_token(project):
    with serving(project, PORT="0") as link:
        address, token = link.split("?token=")
        assert address.startswith("http://127.0.0.1:") and ":8765/" not in address
        assert httpx.get(link).status_code == 200
        assert httpx.get(f"{address}api/status").status_code == 401
        assert httpx.get(f"{address}api/status", headers={"authorization": f"Bearer {token}"}).is_success


def test_a_token_from_the_settings_is_not_printed(project):
    with serving(project, RELAY_DASHBOARD__PORT="0", RELAY_DASHBOARD__TOKEN=TOKEN) as link:
        assert TOKEN not in link
        assert httpx.get(f"{link}api/status", headers=OURS).is_success


def test_the_command_refuses_an_open_address_without_a_token_and_a_port_in_use(cli):
    assert "RELAY_DASHBOARD__TOKEN" in cli("dashboard", "--host", "0.0.0.0", exit_code=1).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another" in cli("dashboard", "--port", str(taken.getsockname()[1]), exit_code=1).stderr
