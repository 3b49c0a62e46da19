"""The model checker notices each of these faults in the SQL.

Each comes with a history that shows it, so that the test needs no luck. The history must pass without it.
"""

import pytest

from relay.store.sql_files import fill, functions
from tests.relay.model.model import Draft

PLAIN, K, J = Draft("a"), Draft("a", "k"), Draft("a", "j")
LONE = [Draft("a", key) for key in "kjih"]


def begin(relay, *batch, limits=None, as_group=False):
    relay.begin_with_a_backlog(limits or {}, list(batch), as_group)


def claim(relay, who=0, starts=3):
    relay.claim(who, slots=3, ahead=2, fault=None, starts=starts)


def of(*batch, **options):
    """A history in which one worker starts what it can, and then all is delivered."""

    def history(relay):
        begin(relay, *batch, **options)
        claim(relay)
        relay.duties_run()

    return history


def a_frozen_worker_wakes(relay):
    begin(relay, K, K)
    claim(relay)
    relay.reap_a_worker_that_is_only_frozen(0)
    claim(relay, 1)
    relay.finish(0, 0, None, go_on=False)
    relay.settle(0, progress=True, hand_back=False, fault=None)


def a_worker_crashes(relay):
    begin(relay, K, J)
    claim(relay)
    relay.crash(0, with_its_host=False)


def then_comes(*batch):
    def history(relay):
        begin(relay, *LONE)
        claim(relay)
        relay.enqueue(0, list(batch), as_group=False, commit=True)
        for _ in range(2):
            claim(relay, 1)

    return history


def a_tenant_hands_back(relay):
    begin(relay, Draft("a", tenant="t"), Draft("a", tenant="t"))
    claim(relay, starts=0)
    relay.settle(0, progress=True, hand_back=True, fault=None)


def priorities_wait(relay):
    begin(relay, *[Draft("a", priority=priority) for priority in (-5, -5, -5, 5)])


def one_expires(relay):
    begin(relay, Draft("a", "k", expiring=True), K)
    relay.messages_expire()


def one_is_cancelled(relay):
    begin(relay, K, K)
    relay.one("SELECT relay.intake(10, 60)")
    relay.cancel(0)


def a_part_fails(relay):
    begin(relay, PLAIN, PLAIN, as_group=True)
    relay.work(0, ["later", None], hand_back=True, fault=None)
    relay.duties_run()


def a_route_is_purged(relay):
    begin(relay, K, K, K)
    claim(relay, starts=0)
    relay.purge(0, 100)
    relay.start(0, 1)


def a_key_is_erased(relay):
    begin(relay, K, K)
    claim(relay, starts=0)
    relay.erase("k")


def history_is_replayed(relay):
    begin(relay, Draft("a", "k", priority=5))
    relay.work(0, [None], hand_back=True, fault=None)
    relay.replay(0)


PLANTED = {
    "fence": ("AND worker = me AND token = s.token FOR UPDATE", "FOR UPDATE", a_frozen_worker_wakes),
    "order": ("SELECT base + n, lane_for", "SELECT base + cardinality(places) + 1 - n, lane_for", of(K, K)),
    "second lone message": (
        "9223372036854775807, $4, $5)",
        "9223372036854775807, $4, $5) WHERE false",
        then_comes(*LONE),
    ),
    "run ahead of a lone message": (
        "SELECT CASE WHEN {schema}.is_key($3) THEN (",
        "SELECT CASE WHEN false THEN (",
        then_comes(K),
    ),
    "reaper": ("PERFORM release(who, '{}');", "NULL;", a_worker_crashes),
    "priority reorders a key": ("coalesce(changes[n], 0) * 256", "0", of(K, Draft("a", "k", priority=5))),
    "lowest priority first": ("priority DESC LIMIT 1;", "priority LIMIT 1;", priorities_wait),
    "range of two tenants": (
        "GROUP BY rank, tenant, topic",
        "GROUP BY rank, topic",
        of(PLAIN, Draft("a", tenant="t")),
    ),
    "lost ticket": ("IF NEW.due = {schema}.held() OR", "IF true OR", a_tenant_hands_back),
    "route's limit": (
        "room := its.max_in_flight - (",
        "room := 1 + its.max_in_flight - (",
        of(*[PLAIN] * 4, limits={"max_in_flight": 2}),
    ),
    "tenant's limit": ("$4) - (", "$4) + 1 - (", of(*[PLAIN] * 4, limits={"tenant_max_in_flight": 1})),
    "early expiry": (
        "WHERE m.expires_at <= $6",
        "WHERE m.expires_at IS NOT NULL",
        of(Draft("a", expiring=True)),
    ),
    "expired message holds its key": ("WHERE m.expires_at <= $6", "WHERE false", one_expires),
    "cancelled message starts": (
        "IF next.may_expire OR any_cancelled THEN",
        "IF next.may_expire THEN",
        one_is_cancelled,
    ),
    "failed part counts as delivered": (
        " EXCEPT SELECT unnest((excepted ->> route::text)::bigint[])",
        "",
        a_part_fails,
    ),
    "group never ends": ("expires_at, any_watch,", "expires_at, false,", of(PLAIN, as_group=True)),
    "purge takes from a worker": (
        "held() THEN 1 ELSE owed.claimed END",
        "held() THEN 1 ELSE 0 END",
        a_route_is_purged,
    ),
    "erase takes from a worker": ("CASE WHEN force THEN 0", "CASE WHEN true THEN 0", a_key_is_erased),
    "copy loses its priority": (
        "watch, part, payload_id, payload_size, {content}\n        FROM",
        "watch, part, payload_id, payload_size,"
        " created_at, id, topic, key, headers, payload, payload_bytes, 0 FROM",
        history_is_replayed,
    ),
}


def play(machine, history):
    relay = machine()
    history(relay)
    relay.the_tables_agree()
    relay.everything_heals()
    relay.the_tables_agree()


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught(machine, db, fault):
    sound, broken, history = PLANTED[fault]
    play(machine, history)
    [text] = [text for text in functions() if sound in text]
    db.execute(fill(text.replace(sound, broken), "relay"))
    promises = r"Promise \d|Turns:|Limits:|Groups:|Cancelling:|Dropping:|Erasing:"
    with pytest.raises(AssertionError, match=promises):
        play(machine, history)
