import pytest

from relay.dashboard import Dashboard
from tests.relay.admin.conftest import admin, cli, stage  # noqa: F401
from tests.support.browser import browser, page, serving  # noqa: F401

TOKEN = "a-token-of-enough-length"


class Tab:
    """The dashboard in a page whose clock a test can move on, so that no test waits for a refresh."""

    def __init__(self, page, address):  # noqa: F811
        self.page, self.address = page, address
        self.questions = []
        page.clock.install()

    def visit(self, place="", token=TOKEN):
        self.page.goto(f"{self.address}{f'?token={token}' if token else ''}#/{place}")

    def refresh(self):
        self.page.evaluate("dispatchEvent(new Event('refresh'))")

    def answer_next(self, *, accept, first=lambda: None):
        def answer(question):
            self.questions.append(question.message)
            first()
            question.accept() if accept else question.dismiss()

        self.page.once("dialog", answer)

    def row(self, text):
        return self.page.get_by_role("row").filter(has_text=text)

    def figure(self, label):
        return self.page.locator(".figure", has=self.page.get_by_text(label, exact=True))

    def search(self, **fields):
        for name, value in fields.items():
            self.page.get_by_label(name, exact=True).fill(value)
        self.page.get_by_role("button", name="Search").click()


@pytest.fixture
def tab(page, admin):  # noqa: F811
    with serving(Dashboard(admin, token=TOKEN)) as address:
        yield Tab(page, address)
        page.close()  # or its next request would find no server
