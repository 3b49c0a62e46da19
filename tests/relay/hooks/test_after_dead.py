import json

import pytest

import pool
import relay


def test_it_runs_for_each_dead_letter_however_it_died_and_is_itself_retried(project, db):
    project.app("""
    from relay.hooks import LastAttempt

    @app.handler("*", max_attempts=2, backoff=0.01)
    def work(message: relay.Message):
        if message.payload == "kills":
            os._exit(3)
        if message.payload != "fine":
            raise relay.Reject("no") if message.payload == "full" else KeyError("vat")

    @app.after_dead("work", backoff=0.01)
    def tell(message: relay.Message, last: LastAttempt):
        if message.attempt == 1:
            raise OSError("the pager is down")
        note(message, last=vars(last), own=message.headers.get("own"))
    """)
    project.start()
    [fails] = project.send("fails", key="held")
    full = json.dumps({"own": "x" * 16_370})
    db.execute("INSERT INTO relay.outbox (topic, payload, headers) VALUES ('t', '\"full\"', %s)", [full])
    project.send("fine")
    project.wait_for_notes(2)
    project.send("kills")
    project.wait_for_notes(3)
    project.wait_until_settled()
    notes = {note["payload"]: note for note in project.notes()}
    assert notes.keys() == {"fails", "full", "kills"} and project.count("dead_letter") == 3
    last = notes["fails"]["last"]
    assert (notes["fails"]["id"], notes["fails"]["key"]) == (fails, "held")
    assert (last["route"], last["number"], last["error"]) == ("work", 2, "KeyError: 'vat'")
    assert "in work" in last["traceback"]
    assert "exit code 3" in notes["kills"]["last"]["error"]
    assert len(notes["full"]["own"]) == 16_370


@pytest.mark.parametrize("hook", ["after_dead", "transform"])
def test_a_hook_for_no_route_stops_the_start(tmp_path, hook):
    app = relay.App(root=tmp_path)
    getattr(app, hook)("biling")(lambda message: None)
    with pytest.raises(pool.StartError, match="names no route"):
        app.check()
