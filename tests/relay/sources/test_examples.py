import json
import shutil
import subprocess
import sys
from decimal import Decimal

from tests.support.consumers import KafkaHarness, RabbitMQHarness
from tests.support.pages import ROOT, code_blocks

EXAMPLES = ROOT / "examples"


def test_orders_from_sqs_become_invoices(project, moto):
    shutil.copytree(EXAMPLES / "sqs_invoices", project.folder, dirs_exist_ok=True)
    project.db.execute((project.folder / "invoice.sql").read_text())
    sqs = moto.client("sqs")
    queue = sqs.create_queue(QueueName="orders")["QueueUrl"]
    orders = [{"number": n, "customer": "A", "lines": [{"quantity": n, "price": "0.10"}]} for n in range(25)]
    for order in [{"number": "none"}, *orders, orders[0]]:
        sqs.send_message(QueueUrl=queue, MessageBody=json.dumps(order))
    host = project.start(**{f"sources__orders__{name}": value for name, value in moto.settings.items()})
    project.wait_until(lambda: project.count("message") == 27)
    project.wait_until_settled()
    assert project.db.execute("SELECT count(*), sum(total) FROM invoice").fetchone() == (25, Decimal(30))
    assert project.count("dead_letter") == 1
    assert host.stop() == 0


def test_a_rabbitmq_request_gets_its_reply(project, rabbitmq):
    shutil.copytree(EXAMPLES / "rabbitmq_quotes", project.folder, dirs_exist_ok=True)
    with RabbitMQHarness(rabbitmq).channel() as channel:
        channel.queue_declare("quote-requests", durable=True)
    host = project.start(sources__quotes__from=rabbitmq.url)
    asked = subprocess.run(
        [sys.executable, project.folder / "ask.py", rabbitmq.url, "1200"], capture_output=True, text=True
    )
    assert asked.stdout == '{"cents":620}\n', asked.stderr + host.log
    rabbitmq.freeze()
    try:
        assert host.stop() == 0
    finally:
        rabbitmq.thaw()
    assert "Traceback" not in host.log


def test_debeziums_table_reaches_kafka_as_its_router_would_send_it_before_and_after_a_cut_over(
    project, kafka
):
    class Orders(KafkaHarness):
        def prepare(self):
            self.name = "outbox.event.order"
            super().prepare()

    topic = Orders(kafka)
    shutil.copytree(EXAMPLES / "debezium_to_kafka", project.folder, dirs_exist_ok=True)
    project.db.execute((project.folder / "outbox.sql").read_text())
    assert "Moved 1 row" in project.cli("migrate").stdout
    project.drain(routes__kafka__to=kafka.url)
    [record] = topic.records()
    assert (record.topic(), record.key()) == ("outbox.event.order", b"7")
    assert dict(record.headers())["id"] == b"0b6f3c52-7d1e-4a89-b3c4-5e2f9a1d8c70"
    assert record.value() == b'{"id": 7, "total": 12.50}'

    insert = "INSERT INTO outbox VALUES (gen_random_uuid(), 'order', '7', 'OrderChanged', %s)"
    project.settings('[routes.kafka]\nto = "kafka://localhost:9092"')
    assert "is removed" in project.cli("migrate").stdout
    project.db.execute(insert, ['"published by the connector"'])
    project.settings(code_blocks("debezium.md", "toml")[0])
    project.cli("migrate")
    with project.db.transaction():
        project.db.execute(insert, ["1"])
        project.db.execute("DELETE FROM outbox WHERE payload = '1'")
    project.db.execute(insert, ["2"])
    project.drain(routes__kafka__to=kafka.url)
    assert [record.value() for record in topic.records()[1:]] == [b"1", b"2"]
    assert project.db.execute("SELECT count(*) FROM outbox").fetchone() == (2,)
