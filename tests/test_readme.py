import re

from tests.support.pages import ROOT, code_blocks
from tests.support.receiver import Receiver


def test_the_readmes_example_reaches_its_handler_and_its_webhook(project, db):
    producer, app = code_blocks("../README.md", "python")
    [settings] = code_blocks("../README.md", "toml")
    db.execute("CREATE TABLE orders (id integer, state text)")
    with Receiver() as receiver:
        project.write("app.py", app)
        project.settings(settings.replace("https://billing.example", receiver.url))
        project.cli("migrate")
        exec(producer, {"conn": db})
        assert project.drain().stdout == "invoice for order-7 12\n"
    assert [request.body for request in receiver.requests] == [b'{"total":12}']


def test_every_link_between_the_pages_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), ROOT / "benchmarks/README.md"]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
                assert anchor in anchors, f"{page.name} links to {path}#{anchor}"


def test_ci_runs_the_readmes_test_command():
    [command] = re.findall(r"^    (uv run pytest.*?) +#", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert command in (ROOT / ".ci/run").read_text().splitlines()
