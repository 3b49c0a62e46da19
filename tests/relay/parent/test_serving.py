"""`serve` and `skip`."""

import pytest

import pool
import relay

APP = """
@app.handler("test")
async def export_pdf(message):
    note(message, route="export_pdf")

@app.handler("test")
async def export_csv(message):
    note(message, route="export_csv")

@app.handler("test")
async def mail(message):
    note(message, route="mail")
"""


def test_a_host_registers_every_route_and_delivers_only_those_that_it_serves(project):
    project.app(APP)
    project.send(1)
    project.drain("--serve", "export*", "--skip", "*csv")
    assert [note["route"] for note in project.notes()] == ["export_pdf"]
    assert project.count("run") == 2
    project.drain(skip="export_pdf")
    assert sorted(note["route"] for note in project.notes()) == ["export_csv", "export_pdf", "mail"]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ('serve = ["mail", "exprot*"]', r"serve has 'exprot\*', which matches no route. Routes: mail, ocr"),
        ('skip = ["orc"]', "skip has 'orc', which matches no route"),
        ('serve = ["mail"]\nskip = ["m*"]', "leave this host no route"),
        ('[routes.mail]\nformerly = "ocr"', "formerly has 'ocr', which another route has too"),
    ],
)
def test_a_choice_that_cannot_take_effect_stops_the_start(tmp_path, settings, complaint):
    (tmp_path / "relay.toml").write_text(settings)
    app = relay.App(root=tmp_path)
    for name in ("mail", "ocr"):
        app.handler(name=name)(lambda message: None)
    with pytest.raises(pool.StartError, match=complaint):
        app.check()
