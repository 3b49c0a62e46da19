import json
import re
import shlex

from tests.support.pages import ROOT, code_blocks


def test_the_readmes_example_reaches_its_handler_and_its_route(project, db):
    app, producer = code_blocks("../README.md", "python")
    [settings] = code_blocks("../README.md", "toml")
    [send] = re.findall(r"^    relay (send .*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    db.execute("CREATE TABLE orders (id integer, state text)")
    project.write("app.py", app)
    project.settings(settings)
    project.cli("migrate")
    project.cli(*shlex.split(send))
    exec(producer, {"conn": db})
    lines = project.drain(workers=1).stdout.splitlines()
    assert [line for line in lines if line[0] != "{"] == ["invoice for order-7 12"] * 2
    assert [json.loads(line)["payload"] for line in lines if line[0] == "{"] == [{"total": 12}] * 2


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
