import runpy
import shutil

from tests.support.pages import ROOT

EXAMPLE = ROOT / "examples" / "document_pipeline"
GATED = """
from pipeline import Engine, app
import pool

class Gated(Engine):
    def __init__(self, stopping: pool.Stopping):
        self.stopping = stopping

    def read(self, text):
        note(reading=text)
        while text == "slow" and not (HERE / "read").exists():
            time.sleep(0.01)
        return super().read(text)

    def index(self, document, number):
        note(document=document, indexing=number)
        while number == 2 and not self.stopping.is_set():
            time.sleep(0.01)

app.override(Engine, factory=Gated)
"""


def test_documents_go_through_a_deploy_a_dead_page_and_a_cancel(project, db):
    documents = type("Documents", (), runpy.run_path(str(EXAMPLE / "documents.py")))
    shutil.copy(EXAMPLE / "pipeline.py", project.folder)
    project.app(GATED)
    db.execute(documents.TABLES)
    old = project.start()

    unwanted = documents.upload(db, "slow\n\nslow", "acme")
    project.wait_for_notes(2, reading="slow")  # both pages at once
    documents.cancel(db, unwanted)
    project.write("read")
    assert documents.status(db, unwanted, wait=30).state == "cancelled"

    wanted = documents.upload(db, "a b\n\nc\n\nd e f\n\n\N{REPLACEMENT CHARACTER}\n\ng", "acme")
    project.wait_for_notes(1, indexing=2)
    halfway = documents.status(db, wanted)
    assert (halfway.state, halfway.progress) == ("running", 0.5)

    assert old.stop() == 0
    project.start()

    done = documents.status(db, wanted, wait=30)
    assert (done.state, done.value) == ("succeeded", {"words": 7, "unreadable": 1})
    assert [note["indexing"] for note in project.notes(document=wanted)] == [0, 1, 2, 4]
    assert project.notes(document=unwanted) == []
