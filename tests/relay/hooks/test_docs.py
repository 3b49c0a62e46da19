import json

from tests.support.pages import code_blocks


def test_the_pages_examples_run_as_one_app(project):
    project.app("\n".join(code_blocks("hooks.md", "python")))
    project.settings("".join(code_blocks("hooks.md", "toml")))
    _, bad = project.send({"total": 12}, {}, topic="order.placed")
    done = project.drain(check=False)
    sent = json.loads(done.stdout)
    assert (sent["topic"], sent["payload"]) == ("sale", {"amount": 12})
    assert f"No invoice for {bad} after 1 attempts: An order needs a total." in done.stderr
    assert done.stderr.count("invoice took") == 2
