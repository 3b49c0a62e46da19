import os

import psycopg
from alembic import context
from sqlalchemy import create_engine

engine = create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(os.environ["DATABASE_URL"]))
with engine.begin() as connection:
    context.configure(connection=connection)
    context.run_migrations()
