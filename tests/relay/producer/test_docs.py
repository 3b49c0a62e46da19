"""Runs the examples of docs/producers.md and docs/sqlalchemy.md."""

import io
import secrets
import shlex
from pathlib import Path

import psycopg
import pytest
import sqlalchemy
from alembic.migration import MigrationContext
from alembic.operations import Operations
from click.testing import CliRunner
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import orm

import relay
from relay.cli import main
from relay.store.schema import latest_version
from tests.support.pages import code_blocks


class Base(orm.DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    state: orm.Mapped[str]


def run_python(page, **names):
    for block in code_blocks(page, "python"):
        exec(block, names)
    return names


def topics(db):
    return [topic for (topic,) in db.execute("SELECT topic FROM relay.outbox ORDER BY position")]


def engine_for(url, driver="psycopg"):
    return sqlalchemy.create_engine(
        f"postgresql+{driver}://", connect_args=conninfo_to_dict(url), poolclass=sqlalchemy.NullPool
    )


def test_the_python_examples_enqueue(db, monkeypatch):
    monkeypatch.setattr("relay.producer.context.hooks", [])
    db.execute("CREATE TABLE orders (id int, state text)")
    run_python("producers.md", conn=db, __name__=__name__)["app"].check()
    assert topics(db) == ["order.paid", "cache.cleared", "order.paid", "order.paid", "search.reindex"]


@pytest.mark.parametrize("version", [1, 2])
def test_the_documented_privileges_are_enough(version, db):
    insert, grants = code_blocks("producers.md", "sql")
    grants = grants.replace("topic, headers, ", "") if version == 1 else grants
    role = f"producer_{secrets.token_hex(4)}"
    with db.transaction(force_rollback=True):
        db.execute(grants.replace("producer", role) + f"SET LOCAL ROLE {role};" + insert)
        id = relay.enqueue(db, "t", 1, delay=60, dedupe_key="d")
        assert relay.replace(db, "t", 2, dedupe_key="d", delay=5)
        assert relay.cancel(db, id=id)
        relay.enqueue(db, "t", 1, delay=60, dedupe_key="e")
        assert relay.cancel(db, dedupe_key="e")


def test_the_command_line_examples_enqueue(db, database_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("orders.jsonl").write_text("1\n2\n")
    for line in code_blocks("producers.md", "sh")[0].splitlines():
        result = CliRunner().invoke(main, shlex.split(line)[1:], env={"RELAY_DATABASE_URL": database_url})
        assert result.exit_code == 0, result.output
    assert topics(db) == ["order.placed"] * 3


def test_the_sqlalchemy_examples_enqueue_and_handle(db, database_url):
    db.execute("CREATE TABLE orders AS SELECT 7 AS id, 'new' AS state")
    names = run_python("sqlalchemy.md", engine=engine_for(database_url), Order=Order)
    names["app"].check()
    assert topics(db) == ["order.paid"]
    for session in names["open_session"]():
        names["ship"](relay.Message("order.paid", b'{"id": 7}'), session)
    assert db.execute("SELECT state FROM orders").fetchall() == [("shipped",)]


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "offline"])
def test_the_alembic_recipe_makes_what_relay_migrate_makes(driver, db, empty_url):
    assert latest_version() == 2, "Raise --to in docs/sqlalchemy.md, and add a revision to the example."
    names = {}
    exec(code_blocks("sqlalchemy.md", "python")[-1], names)
    if driver == "offline":
        options = {"as_sql": True, "output_buffer": (script := io.StringIO())}
        with Operations.context(
            MigrationContext.configure(
                dialect_name="postgresql", dialect_opts={"paramstyle": "named"}, opts=options
            )
        ):
            names["upgrade"]()
        with psycopg.connect(empty_url) as connection:
            connection.execute(script.getvalue())
    else:
        with (
            engine_for(empty_url, driver).begin() as connection,
            Operations.context(MigrationContext.configure(connection)),
        ):
            names["upgrade"]()
    functions = "SELECT proname, prosrc FROM pg_proc WHERE pronamespace = 'relay'::regnamespace ORDER BY 1, 2"
    with psycopg.connect(empty_url) as connection:
        assert connection.execute(functions).fetchall() == db.execute(functions).fetchall()
