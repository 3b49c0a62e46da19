import pytest

import pool
from relay.sources.settings import build_sources
from tests.support.pages import code_blocks


def test_the_documented_sources_are_valid_and_one_can_be_turned_off(sources, monkeypatch):
    monkeypatch.setenv("RELAY_SOURCES__ORDERS__ENABLED", "false")
    app = sources.checked(code_blocks("sources.md", "toml")[0])
    found = build_sources(app.settings)
    assert [source.name for source in found.brokers + found.captures] == [
        "payments",
        "clicks",
        "legacy",
        "users",
    ]
    assert "password@" not in str(app.settings.report())


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ("", "from must start with one of: amqp:"),
        ('from = "redis://:hunter22@h"', "from must start with"),
        ('from = "amqp://u:hunter22@/"', "must look like amqp://"),
        ('from = "amqp://h"\nqeue = "q"', "Did you mean queue?"),
        ('from = "amqp://h"\nprefetch = 0', "prefetch must be"),
        ('from = "amqp://h"\ntopic = "{body}"', "may use only"),
        ('from = "amqp://h"\ntopic = ""', "topic is empty"),
        ('from = "sqs://q"\nmax_backlog = 0', "max_backlog must be"),
        ('from = "kafka://h"', "set group"),
        (
            'from = "kafka://h"\ngroup = "g"\nclient.enable_auto_commit = true',
            "cannot set enable.auto.commit",
        ),
        ('from = "kafka://h"\ngroup = "g"\nclient.nonsense = 1', "nonsense"),
        ('from = "changes:t"\noperations = []', "operations must have"),
        ('from = "changes:t"\noperations = ["upsert"]', "insert"),
        ('from = "table:"', "must look like"),
        ('from = "table:t"\nkey = "order_id"', '"{order_id}"'),
        ('from = "table:t"\ntopic = "{a"', "each in braces"),
    ],
)
def test_a_bad_source_is_refused_at_start_with_its_name(sources, table, complaint):
    with pytest.raises(pool.SettingsError, match=r"sources\.feed") as refusal:
        sources.checked(f"[sources.feed]\n{table}")
    assert complaint in str(refusal.value) and "hunter22" not in str(refusal.value)
