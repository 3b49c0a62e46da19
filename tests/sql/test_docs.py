import re

import pytest

import relay
from tests.support.pages import ROOT, code_blocks


def test_the_worked_example_shows_the_runs_that_its_steps_leave(db):
    page = (ROOT / "docs/worked-example.md").read_text(encoding="utf-8")
    steps = re.findall(r"```sql\n(.*?)```\n\n((?:\|[^\n]*\n)*)", page, re.DOTALL)
    assert len(steps) == len(code_blocks("worked-example.md", "sql")) > 10
    for sql, table in steps:
        db.execute(sql)
        shown = [[cell.strip() for cell in row.split("|")[1:-1]] for row in table.splitlines()[2:]]
        runs = [["" if cell is None else str(cell) for cell in run] for run in db.execute("TABLE runs")]
        assert runs == shown, sql


@pytest.mark.parametrize("language", ["python", "sql"])
def test_the_page_on_priorities_gives_the_order_that_its_messages_start_in(desk, language):
    example = code_blocks("priorities.md", language)[0]
    with desk.db.transaction():
        if language == "sql":
            desk.db.execute(example)
        else:
            exec(example, {"relay": relay, "conn": desk.db})
    desk.intake()
    order = ", ".join(str(payload["report"]) for payload in desk.take(6))
    assert f"start in the order {order}." in (ROOT / "docs/priorities.md").read_text(encoding="utf-8")
