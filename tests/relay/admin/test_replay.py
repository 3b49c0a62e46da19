import threading

from relay.admin import History
from relay.admin.replay import FIRST_BATCH, LARGEST_BATCH, next_batch
from tests.support.waiting import wait_until


def test_replay_sends_one_route_the_chosen_history_with_its_ids_in_order(stage, cli):
    stage.route("search", topics=["product.*"])
    stage.route("audit")
    stage.send("old", topic="product.made", key="a")
    stage.db.execute("UPDATE relay.message SET taken_at = taken_at - interval '3h'")
    ids = stage.send(1, 2, topic="product.made", key="a") + stage.send(3, topic="product.sold", key="b")
    stage.send("other", topic="order.placed")
    stage.deliver("search")
    stage.deliver("audit")

    def replayed(*options):
        cli("replay", "--route", "search", "--yes", *options)
        return stage.deliver("search")

    assert (
        "replay 3 messages to search"
        in cli("replay", "--route", "search", "--since", "1h", exit_code=1).stderr
    )
    assert cli("replay", "--route", "search", "--since", "1h", "--dry-run").json()["matched"] == 3
    assert replayed("--since", "1h") == [1, 2, 3]
    assert stage.one("SELECT array_agg(id::text ORDER BY seq) FROM relay.message WHERE is_copy") == ids
    assert replayed("--since", "2000-01-01", "--until", "1h") == ["old"]
    assert replayed("--key", "a") == ["old", 1, 2]
    assert replayed("--topic", "*.s[a-o]ld") == [3]
    assert stage.deliver("audit") == []


def test_replay_leaves_out_what_the_route_still_owes_or_has_as_a_dead_letter(stage, admin):
    stage.route("mail")
    stage.send("delivered")
    stage.deliver("mail")
    stage.send("dead")
    stage.bury("mail")
    stage.send("pending", key="k")

    assert admin.replay.count(History("mail")) == admin.replay.send(History("mail")) == 1
    assert stage.deliver("mail") == ["pending", "delivered"]


def test_a_live_message_waits_behind_one_batch_and_retention_waits_for_the_replay(stage, admin):
    stage.route("mail")
    stage.fill(1000)
    stage.deliver("mail")
    replay = threading.Thread(target=admin.replay.send, args=[History("mail")], daemon=True)
    replay.start()
    wait_until(lambda: stage.one("SELECT count(*) FROM relay.outbox"))
    stage.db.execute("SELECT relay.prune(0, 0, 60, 10000)")
    stage.send("live")
    snapshots = stage.db.execute(
        "SELECT backend_xmin FROM pg_stat_activity"
        " WHERE datname = current_database() AND query ~ 'xact_lock_shared' AND pid <> pg_backend_pid()"
    )
    assert snapshots.fetchall() == [(None,)]  # holding retention back holds no vacuum back

    delivered = []
    wait_until(lambda: delivered.extend(stage.deliver("mail")) or len(delivered) == 1001)
    replay.join()
    assert delivered.index("live") == FIRST_BATCH
    assert [each for each in delivered if each != "live"] == list(range(1, 1001))


def test_replay_does_not_wait_when_no_host_is_running(stage, admin):
    stage.route("mail")
    stage.fill(12_000)
    stage.deliver("mail")
    stage.leave()
    assert admin.replay.send(History("mail", since="1h")) == admin.status()["outbox"] == 12_000


def test_batches_follow_the_pace_of_the_route():
    assert next_batch(100, 100, seconds=0) == 200
    assert next_batch(100, 100, seconds=2) == 10
    assert next_batch(1, 1, seconds=60) == 1
    assert next_batch(LARGEST_BATCH, LARGEST_BATCH, seconds=0) == LARGEST_BATCH
