"""The dashboard in Chromium."""

import re
import socket
import threading
from contextlib import contextmanager

import pytest
import uvicorn
from fastapi import FastAPI
from playwright.sync_api import expect, sync_playwright

from relay.dashboard import Dashboard
from relay.endpoints import Endpoints
from tests.support.validators import validator

TOKEN = "a-token-of-enough-length"
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    program = validator("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """Fails the test on a script error, or a request to anywhere but the test's own server."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or faults.append(sent.url))
        yield page
    assert faults == []


@contextmanager
def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, loop="asyncio"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def visit(page, admin):
    with serving(Dashboard(admin, token=TOKEN)) as address:
        yield lambda place="", token=TOKEN: page.goto(
            f"{address}{f'?token={token}' if token else ''}#/{place}"
        )


def test_the_overview_draws_traffic_and_updates_by_itself(stage, page, visit):
    stage.route("mail")
    stage.db.execute(
        "INSERT INTO relay.traffic (route, at, taken, delivered, lag_seconds)"
        " SELECT id, now() - interval '5 minutes', 750, 400, 90 FROM relay.route"
    )
    visit()
    pending = page.locator(".figure", has_text="Pending").locator("strong")
    expect(pending).to_have_text("0")
    expect(page.locator(".y span:first-child")).to_have_text(["80", "2 min"])
    expect(page.locator("path.line.rate_out")).to_have_attribute("d", re.compile(",50L"))
    assert TOKEN not in page.url

    stage.fill(1234)
    expect(pending).to_have_text("1,234")


def test_it_asks_for_the_token_and_remembers_it(stage, page, visit):
    stage.route("mail")
    visit("workers", token=None)
    for token in ("wrong ü€", TOKEN):
        expect(page.get_by_role("heading")).to_have_text("Sign in")
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_contain_text("box" if token == TOKEN else "That token is wrong")
    page.reload()
    expect(page.locator("tbody")).to_contain_text("running")


def test_dead_letters_are_retried_and_after_a_question_discarded(stage, page, visit, admin):
    stage.route("mail")
    for key, error in [("ann", "timeout"), ("bob", "no order 10023"), ("eve", "no order 10077")]:
        stage.send(key, key=key)
        stage.bury("mail", error)
    visit("dead")

    page.get_by_role("row").filter(has_text="ann").get_by_role("button", name="Retry").click()
    expect(page.get_by_role("status")).to_have_text("Retried 1 dead letter.")
    assert stage.deliver("mail") == ["ann"]

    page.get_by_role("link", name="no order 10023").click()
    page.once("dialog", lambda question: question.dismiss())
    page.get_by_role("button", name="Discard all 2").click()
    assert admin.dead.count() == 2

    def die_unseen_then_accept(question):
        stage.send("late", key="joe")
        stage.bury("mail", "no order 10099")
        question.accept()

    page.once("dialog", die_unseen_then_accept)
    page.get_by_role("button", name="Discard all 2").click()
    expect(page.get_by_role("status")).to_have_text("Discarded 2 dead letters.")
    assert [letter["key"] for letter in admin.dead.find()] == ["joe"]


def test_a_search_leads_to_a_message_with_its_exact_payload(stage, page, visit):
    stage.route("mail")
    [id] = stage.send({"total": 10**30 + 1}, key="ann & co")
    stage.send(2, key="bob")
    stage.deliver("mail")
    visit("messages")
    expect(page.locator("tbody tr")).to_have_count(2)

    page.get_by_label("key").fill("ann & co")
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("link", name=id[:8]).click()
    expect(page.locator("pre")).to_have_text('{"total": 1000000000000000000000000000001}')
    expect(page.locator("tbody")).to_contain_text("delivered")


def test_every_page_shows_what_users_wrote_as_text_and_fits_a_phone(stage, page, visit):
    words = MARKUP + "x" * 200
    stage.route("mail", topics=["*", words])
    [id] = stage.send(words, topic=words, key=words)
    stage.bury("mail", words)
    stage.db.execute("UPDATE relay.route SET last_error = %s, unreachable_since = now()", [words])
    stage.db.execute("UPDATE relay.heartbeat SET host = %s", [words])
    stage.db.execute(
        "INSERT INTO relay.schedule VALUES ('nightly', 'every 60 s', %s, '', now(), NULL, now())", [words]
    )
    page.set_viewport_size({"width": 360, "height": 740})

    for place in ("", "routes", "workers", "messages", f"message?id={id}", "dead", "schedules"):
        visit(place)
        expect(page.locator("#content")).to_contain_text(MARKUP)
        assert page.locator("#content img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360, place


def test_an_endpoint_shows_its_attempts_but_not_its_path_and_can_be_enabled(stage, page, visit, admin):
    stage.route("hooks")
    stage.route("hooks-delivery", topics=["none"])
    id = stage.one(
        "INSERT INTO relay.endpoint (route, url, tenant, disabled_at)"
        " VALUES ('hooks', 'https://a.example/hunter2', %s, now()) RETURNING id",
        MARKUP,
    )
    stage.db.execute(
        "INSERT INTO relay.endpoint_attempt VALUES (%s, 0, 1, now(), 0.2, %s, 503, 't', 'busy')", [id, id]
    )
    visit("endpoints")
    expect(page.locator("tbody")).to_contain_text(MARKUP)
    page.get_by_role("link", name="a.example").click()
    expect(page.locator("#content")).to_contain_text("503")
    assert "hunter2" not in page.content()

    page.get_by_role("button", name="Enable").click()
    expect(page.get_by_role("button", name="Disable")).to_be_visible()
    assert Endpoints(admin.url).get(id)["state"] == "active"


def test_mounted_in_an_app_it_follows_that_app_s_check(stage, page, admin):
    stage.route("mail")
    app = FastAPI()
    app.mount("/admin/relay", Dashboard(admin, authorize=lambda request: request.cookies.get("staff") == "1"))
    with serving(app) as address:
        assert page.goto(f"{address}admin/relay").status == 403
        page.context.add_cookies([{"name": "staff", "value": "1", "url": address}])
        page.goto(f"{address}admin/relay#/routes")
        page.once("dialog", lambda question: question.accept())
        page.get_by_role("button", name="Pause").click()
        expect(page.get_by_role("button", name="Resume")).to_be_visible()
        assert admin.routes.all()[0]["paused"]
    expect(page.locator("#pulse")).to_have_text("Out of date")
