import pytest
from playwright.sync_api import expect
from psycopg.conninfo import make_conninfo
from standardwebhooks import Webhook
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from relay.endpoints import Endpoints
from relay.portal import Portal, api
from tests.support.browser import browser, page, serving, violations  # noqa: F401
from tests.support.pages import code_blocks
from tests.support.receiver import reply

# ruff: noqa: F811

OWN_PAGE = {"x-relay-dashboard": "1"}
CALL = """async ([method, path, json]) => {
    const body = method === "POST" ? JSON.stringify(json) : null;
    const response = await fetch(`api/${path}`, { method, body, headers: { "x-relay-dashboard": "1" } });
    return [response.status, await response.text()];
}"""


@pytest.fixture
def visit(customers, page):
    async def tenant_of(request):
        return request.cookies.get("tenant")

    with serving(Starlette(routes=[Mount("/hooks", Portal(customers.endpoints, tenant_of))])) as url:

        def visit(tenant, place=""):
            page.context.add_cookies([{"name": "tenant", "value": tenant, "url": url}])
            page.goto("about:blank")
            page.goto(f"{url}hooks/#/{place}")

        page.on("dialog", lambda dialog: dialog.accept())
        yield visit


def test_a_customer_takes_an_endpoint_through_its_life(customers, page, visit):
    def click(name):
        page.get_by_role("button", name=name, exact=True).first.click()

    def told(text):
        """An action is refused until the one before it has been answered."""
        expect(page.locator("#toast")).to_contain_text(text)

    customers.configure(backoff=600)
    customers.project.start()
    visit("acme")
    click("Add an endpoint")
    page.get_by_label("URL").fill(f"{customers.receiver.url}/acme")
    page.get_by_label("Description").fill("<img src=x onerror=alert(1)>")
    page.get_by_label("Headers").fill("X-Api-Key: hush-hush")
    page.get_by_label("Topics").fill("ordr.*")
    assert violations(page) == []
    click("Add endpoint")
    told("No message can match the topic 'ordr.*'")
    page.get_by_label("Topics").fill("order.*, test")
    click("Add endpoint")
    expect(page.locator("dl")).to_contain_text("<img src=x onerror=alert(1)>")

    click("Edit")
    expect(page.get_by_label("Headers")).to_have_value("x-api-key: (unchanged)")
    page.get_by_label("Rate limit").fill("600/m")
    click("Save")
    expect(page.locator("dl")).to_contain_text("10 a second")
    click("Reveal")
    expect(page.locator(".secret")).to_contain_text("whsec_")
    first = page.locator(".secret").inner_text()
    click("Rotate")
    expect(page.locator(".secret")).not_to_have_text(first)
    click("Send a test event")
    told("Sent.")
    expect(page.get_by_role("row").filter(has_text="relay.test")).to_contain_text("200")
    [request] = customers.requests("acme")
    for secret in first, page.locator(".secret").inner_text():
        assert Webhook(secret).verify(request.body, dict(request.headers))["test"] is True
    assert request.headers["x-api-key"] == "hush-hush" and "hush" not in page.content()

    customers.answers["acme"] = lambda request: reply(422 if request.body == b"1" else 200, body=b"<b>no</b>")
    customers.send(1, 2, key="a", tenant="acme")
    failing = page.locator("section", has_text="Failing messages")
    failing.get_by_role("button", name="Resend").click()
    told("sent again")
    expect(failing.locator("td[data-label=Attempts]")).to_have_text("2")
    expect(page.get_by_text("<b>no</b>")).to_have_count(2)
    assert violations(page) == []
    click("Skip")
    told("Skipped.")
    customers.wait_for("acme", 4)
    assert customers.got("acme")[1:] == [1, 1, 2]

    click("Disable")
    told("Disabled.")
    expect(page.locator("dl")).to_contain_text("disabled")
    click("Enable")
    expect(page.locator("dl")).to_contain_text("active")
    click("Remove")
    expect(page.get_by_text("No endpoints yet")).to_be_visible()


def test_a_tenant_never_sees_or_changes_another_s_by_any_id_or_filter(customers, page, visit):
    endpoints = customers.endpoints
    ours = customers.add("ours", "acme", description="our own")
    theirs = customers.add("private", "globex", description="private", headers={"x-private": "private"})
    untenanted = customers.add("private-too", description="private")
    customers.configure(max_attempts=1)
    customers.answers["private"] = lambda _: reply(422, body=b"private")
    customers.send("private", key="private", tenant="globex")
    customers.project.drain()
    [letter] = endpoints.get(theirs)["stuck"]

    def state():
        return [
            (endpoints.get(id), endpoints.secret(id)) for id in (theirs, untenanted)
        ], customers.project.count("outbox")

    before = state()
    visit("globex", f"endpoint?id={theirs}")
    expect(page.locator("dl")).to_contain_text("private")
    for place in f"endpoint?id={theirs}", f"edit?id={theirs}", f"endpoint?id={untenanted}":
        visit("acme", place)
        expect(page.get_by_role("alert")).to_contain_text("No endpoint has the id")
        assert "private" not in page.content()
    visit("acme", "?tenant=globex&search=private")
    expect(page.get_by_role("row")).to_have_count(2)
    assert "our own" in page.content() and "private" not in page.content()

    forged = {
        "tenant": "globex",
        "id": str(theirs),
        "message": str(letter["message_id"]),
        "route": "customers",
    }
    query = "&".join(f"{name}={value}" for name, value in forged.items())
    for method, paths in ("GET", api.READS), ("POST", api.CHANGES):
        for path in paths:
            for id in theirs, untenanted, f"endpoint:{theirs}", *([] if "remove" in path else [ours]):
                if id == ours and "test" in path:
                    continue
                asked = f"{path.format(id=id, message=letter['message_id'])}?{query}"
                status, text = page.evaluate(CALL, [method, asked, forged | {"url": customers.receiver.url}])
                is_theirs = ("{id}" in path and id != ours) or "{message}" in path
                assert status == (404 if is_theirs else 200) and "private" not in text, asked
    assert state() == before
    assert [each["id"] for each in endpoints.all(tenant="globex")] == [theirs]


@pytest.mark.parametrize("tenant", [None, "", True, object()])
def test_only_a_tenant_is_let_in(customers, tenant):
    customers.add("untenanted")
    client = TestClient(Portal(customers.endpoints, lambda request: tenant))
    assert [client.get(path).status_code for path in ("/", "/api/endpoints")] == [403, 403]


def test_bad_input_other_sites_and_greed_are_refused(customers):
    client = TestClient(Portal(customers.endpoints, lambda request: 7, most_endpoints=1), headers=OWN_PAGE)
    good = {"url": "https://example.com"}
    for bad in (
        *({name: [1]} for name in api.FIELDS),
        *({"max_in_flight": number} for number in (33, -1, True)),
        *({name: "a\0"} for name in ("url", "description", "rate_limit")),
        {"url": "http://intranet.test"},
        {"url": "https://" + "a" * 300},
        {"topics": ["\0*"]},
        {"headers": {"é": "1"}},
    ):
        assert client.post("/api/endpoints", json=good | bad).status_code == 400, bad
    assert (
        client.post("/api/endpoints", json=good, headers={"sec-fetch-site": "cross-site"}).status_code == 403
    )
    added = client.post("/api/endpoints", json=good).json()
    assert added["tenant"] == "7"
    assert "Remove one first" in client.post("/api/endpoints", json=good).text
    assert client.get(f"/api/endpoints/{added['id']}/secret").status_code == 405
    for query in "before=soon", "message=1", "before=9999999999d", "before=0001-01-01T00:00%2B23:00":
        assert client.get(f"/api/endpoints/{added['id']}/attempts?{query}").status_code in (200, 400), query


def test_the_manual_s_example_works(customers, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", customers.url)
    monkeypatch.setenv("RELAY_ROUTES__CUSTOMERS__ENCRYPTION_KEY", customers.key)
    exec(code_blocks("portal.md", "python")[0], names := {})
    id = customers.add("a", "acme")

    async def signed_in(scope, receive, send):
        await names["app"](scope | {"session": {"tenant": "acme"}}, receive, send)

    assert [each["id"] for each in TestClient(signed_in).get("/webhooks/api/endpoints").json()] == [str(id)]


def test_a_customer_is_told_nothing_of_a_database_that_is_away(database_url, caplog):
    endpoints = Endpoints(make_conninfo(database_url, user="shop_admin"))
    answer = TestClient(Portal(endpoints, lambda request: "acme")).get("/api/endpoints")
    assert answer.status_code == 503 and "shop_admin" not in answer.text
    assert "shop_admin" in caplog.text
