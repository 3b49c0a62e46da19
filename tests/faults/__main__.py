import shutil
import signal
import sys
import tempfile
from pathlib import Path

import click

from tests.faults.checker import Checker
from tests.faults.report import report
from tests.faults.run import KINDS, run


@click.command(context_settings={"show_default": True})
@click.option("--seed", default=1, help="Fixes the faults and their order. Timing still varies.")
@click.option("--messages", default=50_000, type=click.IntRange(1), help="How many to commit, at least.")
@click.option("--faults", default=50, type=click.IntRange(0))
@click.option("--hosts", default=3, type=click.IntRange(2, 8), help="Each has two workers.")
@click.option("--duration", default=60.0, type=click.FloatRange(1), help="Seconds to spread them over.")
@click.option("--slack", default=1.0, help="Seconds added to each bound on time, for a busy machine.")
@click.option("--only", multiple=True, type=click.Choice(KINDS), help="A kind of fault. May be repeated.")
@click.option("--keep", type=click.Path(path_type=Path), help="A new folder in which to keep the evidence.")
def main(slack, keep, **options):
    """Relay messages through faults, and judge each promise. Exits 1 if one was broken."""
    if keep and keep.exists():
        raise click.UsageError(f"{keep} exists. Give --keep a new folder.")
    folder = keep.resolve() if keep else Path(tempfile.mkdtemp(prefix="relay-faults-"))
    folder.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the hosts are ended too
    run(folder, slack=slack, progress=lambda text: click.echo(text, err=True), **options)
    checker = Checker(folder, slack)
    click.echo(report(checker))
    if keep or not checker.passed:
        click.echo(f"\nThe evidence is in {folder}")
    else:
        shutil.rmtree(folder)
    sys.exit(not checker.passed)


main()
