"""PgBouncer in transaction mode, with nothing set to suit the relay."""

import os

from psycopg.conninfo import conninfo_to_dict

from tests.support.brokers import HOST, Server
from tests.support.validators import validator


class Pooler(Server):
    def __init__(self, url, folder, size=2):
        user = ["-u", "nobody"] if os.geteuid() == 0 else []
        super().__init__(folder, [validator("pgbouncer"), *user, "pgbouncer.ini"])
        self.url = f"postgresql://anyone@{HOST}:{self.port}/pooled"
        target = " ".join(f"{name}={value}" for name, value in conninfo_to_dict(url).items())
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\npooled = {target}\n[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\n"
            f"unix_socket_dir =\nauth_type = any\npool_mode = transaction\ndefault_pool_size = {size}\n"
        )
