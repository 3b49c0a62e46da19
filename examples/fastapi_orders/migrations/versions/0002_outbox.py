"""Add the outbox."""

import subprocess
import sys

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    command = [sys.executable, "-m", "relay", "migrate", "--sql", "--from", "0", "--to", "1"]
    sql = subprocess.check_output(command, encoding="utf-8")
    op.execute(sa.DDL(sql.replace("%", "%%")))
