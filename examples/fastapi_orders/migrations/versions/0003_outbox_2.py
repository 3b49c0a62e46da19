"""Raise the outbox to version 2."""

import subprocess
import sys

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    command = [sys.executable, "-m", "relay", "migrate", "--sql", "--from", "1", "--to", "2"]
    sql = subprocess.check_output(command, encoding="utf-8")
    op.execute(sa.DDL(sql.replace("%", "%%")))
