"""The dashboard in Chromium. It is one module, so that one browser serves it all."""

import asyncio
import re
import threading

import httpx
import pytest
import trustme
from fastapi import FastAPI
from playwright.sync_api import expect
from starlette.requests import Request
from starlette.responses import Response

from relay.dashboard import Dashboard
from relay.endpoints import Endpoints
from tests.relay.admin.scenes import add_endpoint, fail_with, to_customers
from tests.relay.dashboard.conftest import TOKEN, Tab
from tests.support.browser import serving, violations

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


def bury(stage, *keys, error="refused"):
    ids = [stage.send(key, key=key)[0] for key in keys]
    stage.bury("mail", error)
    return ids


def dead_keys(admin):
    return [letter["key"] for letter in admin.dead.find()]


# Never a wrong state


def test_the_overview_draws_traffic_and_updates_by_itself(stage, page, tab):
    stage.route("mail")
    stage.db.execute(
        "INSERT INTO relay.traffic (route, at, taken, delivered, lag_seconds)"
        " SELECT id, now() - interval '5 minutes', 750, 400, 90 FROM relay.route"
    )
    tab.visit()
    expect(tab.figure("Pending").locator("strong")).to_have_text("0")
    expect(page.locator(".y span:first-child")).to_have_text(["80", "2 min"])
    expect(page.locator("path.line.rate_out")).to_have_attribute("d", re.compile(",50L"))
    assert TOKEN not in page.url

    stage.fill(1234)
    expect(tab.figure("Pending").locator("strong")).to_have_text("1,234")


def test_a_failing_route_and_a_reported_problem_are_red_and_lead_to_their_button(stage, page, tab):
    stage.route("mail")
    stage.send(1, key="k")
    stage.settle(stage.claim("mail")[0], 0, "HTTP 503")
    stage.db.execute("INSERT INTO relay.route_failing SELECT id, '2020-05-06 07:08:09Z' FROM relay.route")
    stage.db.execute("SELECT relay.report_problem('intake', 'No space left on device', 'Add disk.', 3600)")
    tab.visit()
    expect(tab.row("mail").locator(".badge.bad")).to_have_text("failing")
    expect(tab.row("mail")).to_contain_text("since 2020-05-06 07:08:09 UTC")
    expect(page.get_by_role("listitem").first).to_contain_text("No space left on device")

    page.get_by_role("listitem").filter(has_text="is failing").get_by_role("button", name="Retry now").click()
    expect(page.locator("#toast")).to_have_text("Retrying 1 message now.")
    assert stage.deliver("mail") == [1]


def test_with_no_host_lag_rises_and_one_route_shows_only_its_own_in_the_same_range(stage, page, tab):
    stage.route("mail", topics=["mail"])
    stage.route("search", topics=["search"])
    stage.leave()
    stage.db.execute(
        "INSERT INTO relay.outbox (topic, payload, created_at)"
        " SELECT 'mail', '1', now() - n * interval '1 s' FROM generate_series(10800, -600, -1) n"
    )
    tab.visit("?seconds=86400")
    expect(page.locator(".legend")).to_have_text([re.compile(r"^nowin 1out 0"), "nowoldest 3 h"])
    expect(page.locator(".x span").first).to_have_text(re.compile(r"^\w{3} \d+, .*\d\d:\d\d UTC$"))

    page.get_by_role("link", name="search", exact=True).click()
    expect(tab.figure("Pending")).to_contain_text(re.compile("Pending00 more in the outbox"))
    expect(tab.figure("Oldest").locator("strong")).to_have_text("0 s")
    expect(page.locator(".choices [aria-current]")).to_have_text("1 day")


def test_a_frozen_server_dims_the_figures_and_gives_their_time(stage, page, admin):
    stage.route("mail")
    dashboard, awake, holding = Dashboard(admin, token=TOKEN), threading.Event(), threading.Event()

    async def freezing(scope, receive, send):
        if scope["type"] == "http" and "/api/" in scope["path"] and not awake.is_set():
            holding.set()
            await asyncio.to_thread(awake.wait, 100)
        await dashboard(scope, receive, send)

    awake.set()
    with serving(freezing) as address:
        Tab(page, address).visit()
        expect(page.locator("#pulse")).to_have_text("Live")
        awake.clear()
        try:
            assert holding.wait(30)
            page.clock.fast_forward(5000)
            expect(page.locator("#pulse")).to_have_text(re.compile(r"Out of date: as of [\d :-]{19} UTC"))
            expect(page.locator("#trouble")).to_be_hidden()  # the request has yet to time out
            expect(page.locator("#content")).to_have_css("opacity", "0.5")
        finally:
            awake.set()
        expect(page.locator("#pulse")).to_have_text("Live")
        expect(page.locator("#content")).to_have_css("opacity", "1")
        page.close()


def test_a_message_for_customers_shows_as_dead_or_sent_to_nobody(stage, page, tab):
    endpoint = to_customers(stage, tenant="acme")
    stage.bury("hooks-delivery", "HTTP 410")
    tab.visit("messages")
    expect(tab.row("order-1").last).to_contain_text("hooks-delivery: dead")
    expect(tab.row("order-2")).to_contain_text("hooks: sent to nobody")
    expect(page.locator("#content")).not_to_contain_text("delivered")

    tab.visit("dead?key=order-1")
    tab.row("order-1").get_by_role("link").first.click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Message")
    page.get_by_role("link", name=endpoint[:8]).click()
    expect(page.locator("#content")).to_contain_text("acme")


def test_a_stuck_worker_names_its_message_and_then_its_exit_does(stage, page, tab):
    stage.route("mail")
    [id] = stage.send(1)
    doing = '{"mail": {"in_flight": 1, "oldest_seconds": 31, "oldest_seq": 1, "overdue": true}}'
    stage.db.execute("UPDATE relay.heartbeat SET activity = %s", [doing])
    tab.visit("workers")
    expect(tab.row("stuck").get_by_role("link")).to_contain_text(id[:8])

    stage.leave()
    stage.db.execute(
        "SELECT relay.record_exit('box', 9, 'w', 41, 'crashed', 'SIGKILL', 1, json_build_array(ARRAY[id, 1]))"
        " FROM relay.route"
    )
    tab.refresh()
    expect(tab.row("SIGKILL").get_by_role("link")).to_contain_text(id[:8])


def test_a_schedule_that_nobody_fires_is_overdue(stage, tab):
    stage.db.execute(
        "INSERT INTO relay.schedule (name, timing, topic, fingerprint, next_at, seen_at)"
        " VALUES ('nightly', 'every 60 s', 't', '', now() - interval '30 s', now())"
    )
    tab.visit("schedules")
    expect(tab.row("nightly").locator(".badge.bad")).to_have_text("overdue")


# An action hits what was shown


def test_a_group_s_buttons_act_on_that_group_as_it_was_shown(stage, page, tab, admin):
    stage.route("mail")
    for key, error, place in [
        ("ann", "0b9c1f6e-5d0a-4c57-9a39-2f6c1f3f8f41 is gone", "KeyError at shop.send:4"),
        ("bob", "ffe01f6e-5d0a-4c57-9a39-2f6c1f3f8f41 is gone", "KeyError at shop.send:4"),
        ("eve", "0b9c1f6e-5d0a-4c57-9a39-2f6c1f3f8f41 is gone", "KeyError at shop.render:9"),
    ]:
        stage.send(key, key=key)
        fail_with(stage, "mail", error, place)
    tab.visit("dead?since=1h")
    tab.row("shop.send:4").get_by_role("link").click()
    tab.answer_next(accept=False)
    page.get_by_role("button", name="Discard all 2").click()
    assert admin.dead.count() == 3

    def die_unseen():
        stage.send("late", key="joe")
        fail_with(stage, "mail", "late is gone", "KeyError at shop.send:4")

    tab.answer_next(accept=True, first=die_unseen)
    with page.expect_request("**/dead/discard?*") as sent:
        page.get_by_role("button", name="Discard all 2").click()
    expect(page.locator("#toast")).to_have_text("Discarded 2 dead letters.")
    assert dead_keys(admin) == ["eve", "joe"]
    assert "since=1h" not in sent.value.url, "an hour ago is later by the time that the user answers"


def test_no_row_moves_under_the_pointer_and_the_question_names_the_letter(stage, page, tab, admin):
    stage.route("mail")
    stage.send("early", key="early")
    [early] = stage.claim("mail")
    [_, id] = bury(stage, "ann", "bob")
    tab.visit("dead")
    discard = tab.row("bob").get_by_role("button", name="Discard")
    discard.hover()
    before = discard.bounding_box()

    stage.settle(early, 0, "another error", dead=True)  # a new group, and a new letter, above it
    tab.refresh()
    expect(tab.row("early")).to_be_attached()
    assert discard.bounding_box() == pytest.approx(before, abs=1)

    tab.answer_next(accept=True)
    page.mouse.down()
    page.mouse.up()
    expect(page.locator("#toast")).to_have_text("Discarded 1 dead letter.")
    assert id in tab.questions[0]
    assert dead_keys(admin) == ["early", "ann"]


def test_a_second_click_does_not_reach_the_next_row(stage, page, tab, admin):
    stage.route("mail")
    bury(stage, "ann", "bob", "eve")
    tab.visit("dead")
    tab.row("ann").get_by_role("button", name="Retry").dblclick()
    expect(page.locator("#toast")).to_have_text("Retried 1 dead letter.")
    expect(tab.row("ann")).to_have_count(0)
    page.mouse.down()
    page.mouse.up()

    tab.row("eve").get_by_role("button", name="Retry").click()
    expect(tab.row("eve")).to_have_count(0)
    assert dead_keys(admin) == ["bob"]


# Reach everything, and keep the user's place


def test_every_letter_and_group_can_be_reached_and_back_returns_to_the_same_place(stage, page, tab):
    stage.route("mail")
    stage.fill(60)
    stage.bury("mail")
    stage.db.execute("UPDATE relay.dead_letter SET error = 'error ' || seq % 10")
    tab.visit("dead")
    groups, letters = (page.locator("tbody").nth(nth).locator("tr") for nth in (0, 1))
    expect(letters).to_have_count(50)
    page.get_by_role("link", name="More groups").click()
    expect(groups).to_have_count(2)

    link = letters.nth(40).get_by_role("link")
    link.scroll_into_view_if_needed()
    scrolled = page.evaluate("scrollY")
    link.press("Enter")
    expect(page.locator("pre")).to_be_visible()
    page.go_back()
    expect(link).to_be_focused()
    assert page.evaluate("scrollY") == scrolled > 0

    page.get_by_role("link", name="More letters").click()
    expect(letters).to_have_count(10)


def test_a_refresh_keeps_selection_focus_and_a_chart_s_reading(stage, page, tab):
    stage.route("mail")
    tab.visit()
    page.get_by_role("link", name="mail").focus()
    tab.figure("Dead letters").locator("span").select_text()
    page.get_by_role("img", name="Lag").hover()
    expect(page.locator(".legend").last).to_contain_text("UTC")
    focused = page.evaluate_handle("document.activeElement")

    stage.fill(7)
    tab.refresh()
    expect(tab.figure("Pending").locator("strong")).to_have_text("7")
    assert page.evaluate("getSelection().toString()") == "Dead letters"
    assert focused.evaluate("node => node === document.activeElement && node.textContent") == "mail"
    expect(page.locator(".legend").last).to_contain_text("UTC")


def test_a_search_takes_what_a_list_shows_and_finds_what_is_still_in_the_outbox(stage, page, tab):
    stage.route("mail")
    [id] = stage.send({"total": 10**30 + 1}, key="ann & co")
    stage.send(2, key="bob")
    stage.deliver("mail")
    stage.db.execute("UPDATE relay.message SET taken_at = '2020-05-06 07:08:09.5Z' WHERE id = %s", [id])
    stage.send(3, key="ann & co", intake=False)
    stage.db.execute(
        "INSERT INTO relay.outbox (topic, key, payload, deliver_at)"
        " VALUES ('t', 'ann & co', '4', now() + '1h')"
    )
    tab.visit("messages")
    tab.search(key="  ann & co ")
    expect(page.locator(".badge")).to_have_text(["delayed", "in outbox", "mail: delivered"])

    shown = tab.row("delivered").locator("time").inner_text()
    assert shown == "2020-05-06 07:08:09 UTC"
    tab.search(since=shown, until=shown)
    expect(page.locator(".badge")).to_have_text(["mail: delivered"])
    tab.search(id=tab.row("delivered").get_by_role("link").inner_text())
    expect(page.locator("pre")).to_have_text('{"total": 1000000000000000000000000000001}')


def test_a_story_shows_tracebacks_and_a_payload_in_its_own_order(stage, page, tab):
    stage.route("mail")
    id = stage.one(
        "INSERT INTO relay.outbox (topic, payload_bytes) VALUES ('t', %s) RETURNING id::text",
        "שלום 1 2 \u202e34".encode(),
    )
    stage.intake()
    fail_with(stage, "mail", "KeyError: 'vat'", traceback='File "billing.py", line 41')
    tab.visit(f"message?id={id}")
    page.locator("summary").click()
    expect(page.locator("details pre")).to_be_visible()
    payload = page.locator("pre").last
    expect(payload).to_have_text("שלום 1 2 \\u202e34")
    word, one, two = payload.evaluate("""({ firstChild: word, lastChild: rest }) => [word, 1, 3].map((at) => {
        const range = document.createRange();
        at === word ? range.selectNode(word) : (range.setStart(rest, at), range.setEnd(rest, at + 1));
        return range.getBoundingClientRect().left;
    })""")
    assert word < one < two


def test_endpoints_are_found_by_any_part_and_show_attempts_but_not_paths(stage, page, tab, admin):
    id = to_customers(stage, tenant="acme")
    other = add_endpoint(stage, "https://other.example/hunter2", tenant=MARKUP)
    Endpoints(admin.url).disable(other)
    stage.db.execute(
        "INSERT INTO relay.endpoint_attempt"
        " (endpoint, at, message_id, topic, attempt, status, seconds, error)"
        " VALUES (%s, now(), %s, 't', 1, 503, 0.2, 'busy')",
        [other, other],
    )
    tab.visit("endpoints")
    for words, found in [("cme", id), ("other.ex", other), (f"{id[:8]}…{id[-4:]}", id), ("bold", other)]:
        tab.search(search=words)
        expect(page.locator("tbody tr")).to_have_text([re.compile(found[:8])])
    page.get_by_role("link", name="other.example").click()
    expect(page.locator("#content")).to_contain_text("503")
    assert "hunter2" not in page.content()

    page.get_by_role("button", name="Enable").click()
    expect(page.get_by_role("button", name="Disable")).to_be_visible()
    assert Endpoints(admin.url).get(other)["state"] != "disabled"


def test_an_endpoint_that_a_dead_letter_holds_can_be_enabled(stage, page, tab, admin):
    to_customers(stage, tenant="acme", serial=True)
    stage.bury("hooks-delivery")
    tab.visit("endpoints")
    tab.row("held").get_by_role("button", name="Enable").click()
    expect(page.locator("#toast")).to_contain_text("tenant acme")
    assert stage.deliver("hooks-delivery") == [1]


def test_a_running_job_shows_its_progress_and_can_be_cancelled(stage, page, tab):
    stage.route("export")
    stage.db.execute("""UPDATE relay.route SET definition = definition || '{"track": true}'""")
    [id] = stage.send(1)
    stage.claim("export")
    stage.db.execute("SELECT relay.save_job('export', 1, NULL, 1, '29', 0.29)")
    tab.visit("jobs")
    expect(tab.row(id[:8])).to_contain_text("29%")
    tab.answer_next(accept=True)
    page.get_by_role("button", name="Cancel").click()
    expect(tab.row(id[:8])).to_contain_text("cancelling")
    assert stage.one("SELECT relay.is_cancelled(1)")


def test_every_page_shows_users_text_as_text_keeps_its_buttons_in_view_and_is_accessible(stage, page, tab):
    words, name = MARKUP + "x" * 200, "r" * 100
    stage.route(name, topics=["*", words])
    [id] = stage.send(words, topic=words, key=words)
    fail_with(stage, name, words, traceback=words)
    add_rows_everywhere(stage, name, words)

    places = ["", "routes", "sources", "workers", "jobs", "tenants", "messages", f"message?id={id}", "dead"]
    for nth, place in enumerate([*places, "schedules", "endpoints"]):
        page.emulate_media(color_scheme="dark" if nth % 2 else "light")
        tab.visit(place)
        expect(page.locator("#content")).to_contain_text(MARKUP)
        assert page.locator("#content img").count() == 0
        for width in (360, 768, 1024):
            page.set_viewport_size({"width": width, "height": 740})
            edges = (
                "[...document.querySelectorAll('button')].map((each) => each.getBoundingClientRect().right)"
            )
            assert page.evaluate(f"Math.max(document.documentElement.scrollWidth, ...{edges})") == width, (
                place
            )
        assert violations(page) == [], place


def add_rows_everywhere(stage, route, words):
    to_customers(stage, tenant=words[:250])
    stage.db.execute("""UPDATE relay.route SET definition = definition || '{"track": true}'""")
    stage.db.execute(
        "INSERT INTO relay.outbox (topic, headers, payload)"
        " SELECT %(w)s, jsonb_build_object('tenant', %(w)s::text), '1'",
        {"w": words},
    )
    stage.intake()
    stage.claim(route, slots=10)
    stage.db.execute("UPDATE relay.route SET last_error = %s, unreachable_since = now()", [words])
    stage.db.execute("UPDATE relay.heartbeat SET host = %s", [words])
    stage.db.execute(
        "INSERT INTO relay.schedule (name, timing, topic, fingerprint, next_at, seen_at)"
        " VALUES ('nightly', 'every 60 s', %s, '', now() + '1h', now())",
        [words],
    )
    stage.db.execute(
        "INSERT INTO relay.refused (source, reason, id, body) VALUES ('orders', %s, gen_random_uuid(), '')",
        [words],
    )


# Getting in


def test_it_asks_for_the_token_takes_the_printed_link_and_remembers(stage, page, tab):
    stage.route("mail")
    tab.visit("workers", token=None)
    for given, then in [
        ("wrong ü€", "That token is wrong"),
        (f"http://127.0.0.1:8765/?token={TOKEN} ", "box"),
    ]:
        expect(page.get_by_role("heading")).to_have_text("Sign in")
        page.get_by_label("Token").fill(given)
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_contain_text(then)
    page.reload()
    expect(tab.row("box")).to_contain_text("running")


def test_mounted_in_an_app_it_follows_that_app_s_check(stage, page, admin):
    stage.route("mail")
    app = FastAPI()
    app.mount("/admin/relay", Dashboard(admin, authorize=lambda request: request.cookies.get("staff") == "1"))
    with serving(app) as address:
        assert page.goto(f"{address}admin/relay").status == 403
        page.context.add_cookies([{"name": "staff", "value": "1", "url": address}])
        page.goto(f"{address}admin/relay#/routes")
        pause_and_see_it(page, admin)
    expect(page.locator("#pulse")).to_contain_text("Out of date")


def test_it_works_behind_a_tls_proxy_under_a_path_prefix(stage, page, admin, tmp_path):
    stage.route("mail")
    certificate = tmp_path / "proxy.pem"
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)

    async def proxy(scope, receive, send):
        """Strips its prefix and rewrites Host, as nginx does by default."""
        request = Request(scope, receive)
        prefix, _, path = request.url.path.partition("/ops/relay/")
        headers = {name: value for name, value in request.headers.items() if name != "host"}
        async with httpx.AsyncClient(base_url=inner, trust_env=False, verify=False, timeout=30) as client:
            reply = await client.request(request.method, f"{path}?{request.url.query}", headers=headers)
        await Response(reply.content, 404 if prefix else reply.status_code, reply.headers)(
            scope, receive, send
        )

    with (
        serving(Dashboard(admin, token=TOKEN)) as inner,
        serving(proxy, ssl_certfile=certificate, lifespan="off") as outer,
    ):
        page.goto(f"{outer}ops/relay/?token={TOKEN}#/routes")
        pause_and_see_it(page, admin)
        assert page.url == f"{outer}ops/relay/#/routes"
        page.close()


def pause_and_see_it(page, admin):
    page.once("dialog", lambda question: question.accept())
    page.get_by_role("button", name="Pause").press("Enter")
    expect(page.get_by_role("button", name="Resume")).to_be_focused()
    assert admin.routes.all()[0]["paused"]
