"""A checker's findings, as text."""

from collections import Counter


def report(checker):
    run, counts = checker.run, checker.counts
    kinds = Counter(fault["kind"] for fault in checker.faults)
    lines = [
        f"Seed {run['seed']}: {run['hosts']} hosts, PostgreSQL {run['postgres']}, {run['seconds']:.0f} s",
        f"Messages: {counts['committed']:,} committed, {counts['rolled back']:,} rolled back; "
        f"{counts['in doubt']:,} commits had no reply",
        f"Faults: {kinds.total():,} ({_listed(kinds)})",
        f"Deliveries: {counts['deliveries']:,}; lost {counts['lost']:,}; "
        f"out of order {counts['out of order']:,}; dead letters {counts['dead']:,}",
        f"Parts of groups: {counts['offered']:,} delivered, {counts['expired']:,} expired, "
        f"{counts['cancelled']:,} cancelled; exactly-once effects: {len(run['effects']):,}",
        f"Repeats: {counts['repeats']:,} (by the nearest fault: {_listed(checker.repeats) or 'none'})",
        *(f"Left out: {kind}, since {reason}" for kind, reason in run["left_out"].items()),
        "",
        f"{'Seconds until':<58}{'count':>9}{'median':>8}{'p99':>8}{'most':>8}",
    ]
    for what, seconds in sorted(checker.seconds.items()):
        if seconds := sorted(seconds):
            figures = "".join(
                f"{seconds[int(share * (len(seconds) - 0.5))]:8.2f}" for share in (0.5, 0.99, 1)
            )
            lines.append(f"{what:<58}{len(seconds):>9,}{figures}")
    lines.append("")
    for number, (promise, breaches) in enumerate(checker.broken.items(), 1):
        lines.append(f"{number}. {promise}: " + (f"BROKEN {len(breaches):,} times" if breaches else "kept"))
        lines += [f"     {breach}" for breach in breaches[:5]]
    return "\n".join(lines)


def _listed(counter):
    return ", ".join(f"{kind} {count:,}" for kind, count in counter.most_common())
