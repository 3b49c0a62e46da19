"""Runs the relay beside its peers."""

import json
import os
import platform
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import click
import psycopg

from benchmarks.suite import chart, peers, report, trial
from benchmarks.suite.children import TrialError
from benchmarks.suite.contender import Contender
from benchmarks.suite.ours import Relay, Released
from benchmarks.suite.scenarios import GROUPS, SCENARIOS, Scenario
from relay.embedded import EmbeddedPostgres
from relay.errors import RelayError

T = TypeVar("T")
FILE = click.Path(path_type=Path, dir_okay=False, writable=True)
FOLDER = click.Path(path_type=Path, file_okay=False, resolve_path=True)
# With a small min_wal_size, the trial after a quiet one would have to make its log files afresh.
SERVER = {"shared_buffers": "512MB", "min_wal_size": "1GB", "fsync": "on", "synchronous_commit": "on"}
# Parts that need more than a scenario have a file of their own here. They are found, so none is left out.
SCRIPTS = [f"script-{path.stem}" for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))]
EPILOG = "\n\n".join(f"{name}: {', '.join(s.name for s in group)}" for name, group in GROUPS.items())
EPILOG += f"\n\nscripts: {', '.join(SCRIPTS)}"


@click.command(epilog=EPILOG, context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.option("--scenarios", default="main", help="Names or groups (see below) with commas between, or all.")
@click.option("--peers", "peer_names", default="all", help="Names with commas between, all or none.")
@click.option(
    "--messages", type=click.IntRange(100), default=100_000, help="A backlog. Others scale with it."
)
@click.option("--snapshot-seconds", type=click.IntRange(1), default=600, help="How long it is held.")
@click.option("--release", type=int, metavar="VERSION", help="Also run the release of this schema version.")
@click.option("--repeats", type=click.IntRange(1), default=3)
@click.option("--peers-folder", type=FOLDER, default=Path.home() / ".cache/outbox-relay/peers",
              envvar="BENCHMARK_PEERS", help="Where the peers are, or are to be installed.")  # fmt: skip
@click.option("--postgres", type=FOLDER, help="A PostgreSQL's bin folder. [default: the embedded one]")
@click.option("--database-url", help="A server to use in its place, as a superuser.")
@click.option(
    "--webhook-url", help="A receiver in place of nginx. Our webhooks' arrival is then not checked."
)
@click.option("--patience", type=click.FloatRange(1), default=180, help="Seconds until a trial is given up.")
@click.option("--json", "json_file", type=FILE, help="Also write every figure here.")
@click.option("--chart", "chart_file", type=FILE, help="Also draw the comparisons here, as SVG.")
def main(**options: Any) -> None:
    """Measure the relay at its defaults beside each peer at its best settings, taking turns."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that what was started is stopped
    named: dict[str, Any] = {name: [scenario] for name, scenario in SCENARIOS.items()} | GROUPS
    named |= {name: [name] for name in SCRIPTS} | {"scripts": SCRIPTS, "all": [*SCENARIOS.values(), *SCRIPTS]}
    wanted = _choose(options["scenarios"], named)
    scenarios = [scenario for scenario in wanted if isinstance(scenario, Scenario)]
    failures = [
        f"{name} exited with an error" for name in wanted if name in SCRIPTS and not _run_script(name)
    ]
    if not scenarios:
        sys.exit("\n".join(failures) or 0)
    named_peers = {peer.name: [peer] for peer in peers.PEERS} | {"all": peers.PEERS, "none": []}
    chosen = _choose(options["peer_names"], named_peers)
    others: list[Contender] = [replace(peer, folder=options["peers_folder"]) for peer in chosen]
    if others:
        peers.install(options["peers_folder"])
    if options["release"]:
        others.append(Released(options["release"]))
    turns = _turns(scenarios, others, options)

    trials: dict[str, dict[str, list[trial.Figures]]] = {}
    with ExitStack() as stack:
        servers = _servers(stack, options)
        machine = _machine(servers.database_url)
        for _ in range(options["repeats"]):
            for scenario, contender in turns:
                label = f"{scenario.name}, {contender.name}"
                try:
                    figures = trial.run(servers, contender, scenario)
                except (TrialError, psycopg.Error) as error:
                    failures.append(f"{label}: {error}")
                    click.echo(f"FAILED {failures[-1]}", err=True)
                    continue
                trials.setdefault(scenario.name, {}).setdefault(contender.name, []).append(figures)
                headline = [f"{name} {report.number(value)}" for name, value in list(figures.items())[1:3]]
                click.echo(f"{label}: {', '.join(headline)}", err=True)
                _save(options, report.summarize(trials), machine, failures)  # a long run may be cut short

    summary = report.summarize(trials)
    click.echo("\n".join(["", report.text(summary), machine, *(f"FAILED {line}" for line in failures)]))
    _save(options, summary, machine, failures)
    sys.exit(1 if failures else 0)


def _run_script(name: str) -> bool:
    click.echo(f"\n{name}")
    return subprocess.call([sys.executable, "-m", f"benchmarks.{name.removeprefix('script-')}"]) == 0


def _save(options: Mapping[str, Any], summary: report.Summary, machine: str, failures: list[str]) -> None:
    if options["json_file"]:
        everything = {"machine": machine, "scenarios": summary, "failures": failures}
        options["json_file"].write_text(json.dumps(everything, indent=1) + "\n")
    if options["chart_file"]:
        options["chart_file"].write_text(chart.svg(summary, machine), encoding="utf-8")


def _choose(names: str, choices: Mapping[str, Iterable[T]]) -> list[T]:
    chosen: list[T] = []
    for name in map(str.strip, names.split(",")):
        if name not in choices:
            raise click.UsageError(f"{name!r} is not one of {', '.join(choices)}.")
        chosen += [choice for choice in choices[name] if choice not in chosen]
    return chosen


def _turns(
    scenarios: list[Scenario], others: list[Contender], options: Mapping[str, Any]
) -> list[tuple[Scenario, Contender]]:
    """Who runs what in one round. A scenario brings along those that it is compared with."""
    ours = Relay()
    wanted: dict[tuple[str, str], Contender] = {}
    for scenario in scenarios:
        wanted |= {(name, ours.name): ours for name in (*scenario.plain, scenario.name)}
        wanted |= {(scenario.against or scenario.name, other.name): other for other in others}
    scale = options["messages"] / 100_000
    sized = {name: scenario.sized(scale, options["snapshot_seconds"]) for name, scenario in SCENARIOS.items()}
    turns = [(who.takes(sized[name]), who) for (name, _), who in wanted.items()]
    return [(scenario, contender) for scenario, contender in turns if scenario]


def _servers(stack: ExitStack, options: Mapping[str, Any]) -> trial.Servers:
    url, postmaster = options["database_url"], None
    if not url:
        try:
            server = stack.enter_context(EmbeddedPostgres(binaries=options["postgres"], settings=SERVER))
        except RelayError as error:
            raise click.ClickException(str(error)) from None
        url, postmaster = server.url, int((server.directory / "data/postmaster.pid").read_text().split()[0])
        _warm_up(url, rows=min(5 * options["messages"], 500_000))
    return trial.Servers(url, postmaster, options["webhook_url"], options["patience"])


def _warm_up(database_url: str, rows: int) -> None:
    """Or whoever goes first pays for the server's new log files and untouched memory."""
    with psycopg.connect(database_url, autocommit=True) as db:
        db.execute("CREATE TABLE warm (filler text)")
        db.execute("INSERT INTO warm SELECT repeat('x', 1000) FROM generate_series(1, %s)", [rows])
        db.execute("DROP TABLE warm")
        db.execute("CHECKPOINT")


def _machine(database_url: str) -> str:
    with psycopg.connect(database_url) as db:
        postgres = (db.info.parameter_status("server_version") or "").split()[0]
    cores = len(os.sched_getaffinity(0))
    return f"{cores} {platform.machine()} cores, Python {platform.python_version()}, PostgreSQL {postgres}."


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
