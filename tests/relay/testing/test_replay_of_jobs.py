"""`check_replay` with priorities, expiry, cancelling, checkpoints and groups."""

import pytest

import relay
from relay.testing import check_replay


@pytest.fixture
def app(tmp_path):
    return relay.App(root=tmp_path)


def check(app, messages, kept, **more):
    check_replay(app, messages, reset=kept.clear, state=lambda: kept.copy(), max_examples=60, **more)


def test_a_priority_never_reorders_a_key(app):
    first_seen = {}
    app.handler("t", name="first")(lambda message: first_seen.setdefault("first", message.priority))
    check(app, [relay.Outgoing("t", 1, key="k", priority=p) for p in (-5, 5)], first_seen)
    with pytest.raises(AssertionError, match="ends differently"):
        check(app, [relay.Outgoing("t", 1, priority=p) for p in (-5, 5)], first_seen)


@pytest.mark.parametrize(("expires_in", "may_cancel"), [("1m", []), (None, ["open*"])])
def test_a_handler_that_needs_a_message_that_may_never_start_is_found(expires_in, may_cancel, app):
    accounts = {}

    @app.handler("*")
    def keep(message: relay.Message):
        if message.topic == "opened":
            accounts.setdefault("ada", set())
        else:
            accounts["ada"].add(message.payload)

    paid = relay.Outgoing("paid", 5, key="ada")
    check(app, [relay.Outgoing("opened", 0, key="ada"), paid], accounts)
    with pytest.raises(AssertionError, match="never gets message 1, which expired or was cancelled"):
        opened = relay.Outgoing("opened", 0, key="ada", expires_in=expires_in)
        check(app, [opened, paid], accounts, may_cancel=may_cancel)


@pytest.mark.parametrize("saves_first", [False, True])
def test_a_job_that_saves_before_its_work_is_found(saves_first, app):
    written = set()

    @app.handler("t")
    def export(message: relay.Message, job: relay.Job):
        for page in range(job.checkpoint or 0, 3):
            if saves_first:
                job.save(page + 1)
            written.add(page)
            job.save(page + 1)

    if saves_first:
        with pytest.raises(AssertionError, match="stops at a save"):
            check(app, [("t", 1)], written)
    else:
        check(app, [("t", 1)], written)


def test_then_comes_after_every_part_with_the_same_counts_each_time(app):
    kept = {}

    @app.handler("page")
    async def page(message: relay.Message):
        if message.payload == "bad":
            raise relay.Reject
        kept[message.payload] = True

    @app.handler("then")
    async def then(message: relay.Message):
        counts = message.headers.get("group-succeeded"), message.headers.get("group-failed")
        kept.setdefault("pages", len(kept))
        assert counts[0] in (None, str(kept["pages"])) and kept.setdefault("counts", counts) == counts

    parts = [
        ("page", 1),
        relay.Outgoing("page", 2, expires_in=5),
        *(relay.Outgoing("page", payload, key="k") for payload in ("bad", "held")),
    ]
    check(app, parts, kept, then=("then", 0))
    with pytest.raises(AssertionError, match="ends differently"):
        check(app, [*parts, ("then", 0)], kept)
