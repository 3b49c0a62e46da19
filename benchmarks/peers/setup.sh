#!/usr/bin/env bash
# Installs the pinned peers into DIR. Needs uv, npm and Python 3.12 or later (oban's floor);
# PYTHON picks the interpreter.
set -euo pipefail
mkdir -p "${1:?usage: setup.sh DIR}"
cd "$1"

uv venv --quiet --no-project --allow-existing --python "${PYTHON:-3.13}" venv
uv pip install --quiet --python venv/bin/python \
  pgqueuer==1.6.0 awa-pg==0.6.9 oban==0.7.0 procrastinate==3.10.0 \
  orjson==3.13.0 asyncpg==0.32.0 uvloop==0.24.0 aiohttp==3.14.5 'psycopg[binary]==3.3.11' psycopg-pool==3.3.4

# Both Node peers need Node 22 or later, so a pinned Node is installed beside them.
[ -f package.json ] || echo '{"private": true}' > package.json
npm install --loglevel=error --no-audit --no-fund --no-package-lock --save-exact \
  node@24.24.0 graphile-worker@0.18.0 pg-boss@12.40.0 undici@8.14.1 pg@8.23.1
