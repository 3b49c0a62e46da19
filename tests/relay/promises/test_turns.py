"""Priorities, tenants and expiry, through a real host."""

FILL = """
INSERT INTO relay.outbox (topic, key, headers, priority, payload)
SELECT %(topic)s::text, {key}, jsonb_build_object('tenant', %(tenant)s::text),
    %(priority)s, to_json(%(tenant)s::text)
FROM generate_series(1, %(count)s) n
"""
BACKLOGS = {"keyless": "NULL", "keyed": "'k' || n / 5"}


def fill(project, topic, tenant, count=1, priority=0, key="NULL"):
    given = {"topic": topic, "tenant": tenant, "count": count, "priority": priority}
    project.db.execute(FILL.format(key=key), given)


def test_a_small_tenant_and_an_urgent_message_pass_a_large_backlog(project):
    project.app("""
    async def export(message):
        note(message, route=message.topic)
        await gate("go")

    for name in "keyless", "keyed":
        app.handler(name, name=name, concurrency=1, timeout=100)(export)
    """)
    for topic, key in BACKLOGS.items():
        fill(project, topic, "large", 2000, key=key)
    project.start(workers=1)
    project.wait_for_notes(2)
    for topic in BACKLOGS:
        fill(project, topic, "small")
        fill(project, topic, "urgent", priority=1)
    project.wait_until(lambda: not project.count("outbox"))
    project.write("go")
    project.wait_until_settled()
    for topic in BACKLOGS:
        order = project.payloads(route=topic)
        assert len(order) == 2002
        assert order.index("urgent") < order.index("small") < 500


def test_a_tenant_at_its_limit_leaves_slots_to_others_and_its_backlog_expires(project):
    project.app("""
    @app.handler("export", concurrency=8, tenant_max_in_flight=2, timeout=100)
    async def export(message):
        note(message)
        if message.tenant == "slow":
            await gate("go")
    """)
    fill(project, "export", "slow", 50)
    project.db.execute("UPDATE relay.outbox SET expires_at = now() + interval '1 hour'")
    project.start(workers=2)
    project.wait_for_notes(2)
    fill(project, "export", "quick", 100)
    project.wait_for_notes(102)
    assert project.payloads().count("slow") == 2

    project.db.execute("UPDATE relay.message SET expires_at = now() WHERE expires_at IS NOT NULL")
    expire = "UPDATE relay.run SET expires_at = now() WHERE expires_at > now() AND worker IS NULL"
    project.wait_until(lambda: project.db.execute(expire) and project.count("dropped") == 48)
    project.write("go")
    project.wait_until_settled()
    assert project.payloads().count("slow") == 2
