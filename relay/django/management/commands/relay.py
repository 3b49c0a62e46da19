import os
from argparse import REMAINDER
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import connections

from relay.cli import main
from relay.django.database import database_url, share_database_url
from relay.django.deploying import WORKER_APP
from relay.errors import RelayError
from relay.shadowing import refuse_another_pool


class Command(BaseCommand):
    help = "Run a relay command, such as run or status, on this project's database and handlers."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--database", choices=tuple(connections), help="The alias that holds the outbox.")
        parser.add_argument("arguments", nargs=REMAINDER, metavar="COMMAND ...")

    def handle(self, *_: Any, arguments: list[str], database: str | None, **options: Any) -> None:
        try:
            refuse_another_pool()
            if database:
                os.environ["RELAY_DATABASE_URL"] = database_url(database)
            share_database_url()
        except RelayError as error:
            raise CommandError(str(error)) from None
        os.environ.setdefault("RELAY_APP", WORKER_APP)
        try:
            main(arguments, prog_name="manage.py relay")
        except SystemExit as ending:
            if ending.code:  # success returns, for those who use call_command
                raise
