REJECTS_UNTIL_MENDED = """
@app.handler("*", name="work")
async def work(message: relay.Message):
    if message.payload == "bad" and not (HERE / "mended").exists():
        raise relay.Reject("no such customer")
    note(message)
"""


def test_a_script_sees_a_dead_letter_and_retries_it_without_a_terminal(project):
    project.app(REJECTS_UNTIL_MENDED)
    bad, _ = project.send("bad", "later", key="k")
    project.drain()

    work = project.json("status")["routes"]["work"]
    assert (work["pending"], work["in_flight"], work["dead"], work["paused"]) == (1, 0, 1, False)
    [letter] = project.json("dead", "show", bad)
    assert (letter["payload"], letter["error"], letter["holds_key"]) == ("bad", "no such customer", True)

    project.write("mended")
    assert project.json("dead", "retry", "--route", "work")["retried"] == 1
    project.json("routes", "pause", "work")
    assert project.json("routes", "list")[0]["paused"]
    project.json("routes", "resume", "work")
    project.drain()
    assert project.payloads() == ["bad", "later"]
    assert project.json("dead", "list") == []
