import os
from argparse import REMAINDER
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from relay.cli import main
from relay.django.database import share_database_url
from relay.errors import RelayError


class Command(BaseCommand):
    help = "Run a relay command, such as run or status, on this project's database and handlers."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("arguments", nargs=REMAINDER, metavar="COMMAND ...")

    def handle(self, *_: Any, arguments: list[str], **options: Any) -> None:
        try:
            share_database_url()
        except RelayError as error:
            raise CommandError(str(error)) from None
        os.environ.setdefault("RELAY_APP", "relay.django.worker:app")
        try:
            main(arguments, prog_name="manage.py relay")
        except SystemExit as ending:
            if ending.code:  # success returns, for those who use call_command
                raise
