"""Runs `show --runs`."""

from collections.abc import Iterator, Sequence

from warptune.cli.layout import Row, table
from warptune.cli.output import Output, warn, warn_of
from warptune.cli.text import MISSING, clock
from warptune.orchestrator.census import RunReport, census, rank_lines
from warptune.orchestrator.lookout import DEAD_AFTER_S, Lookout, Sighting
from warptune.storage.perfdb import PerfDb


def show_runs(name: str, *, as_json: bool) -> None:
    output, db = Output(), PerfDb.open(name)
    lookout = Lookout(db.path)
    reports = census(db, [] if db.snapshot else lookout.settle(say_waiting))
    if as_json:
        ranks = rank_lines(db)
        output.array(report.to_json() | {"ranks": ranks.get(report.run or "", [])} for report in reports)
    elif reports:
        output.lines(lines(reports, output.width))
    else:
        warn(f"note: {name} has no runs.")
    warn_of([*lookout.damaged.values(), *db.problems])


def lines(reports: Sequence[RunReport], width: int) -> Iterator[str]:
    headers = ["started", "state", ">time", ">measured", ">reused", ">compiled"]
    return table(headers, list(map(_row, reports)), width)


def say_waiting(sighting: Sighting) -> None:
    warn(f"note: the run on {sighting.status.host} is silent. Waiting up to {DEAD_AFTER_S:g} s for a sign of life.")


def _row(report: RunReport) -> Row:
    started = report.started
    cells = [
        f"{started.astimezone():%Y-%m-%d %H:%M:%S}" if started and 1 < started.year < 9999 else MISSING,
        report.state,
        MISSING if report.seconds is None else clock(report.seconds),
        *(MISSING if amount is None else f"{amount:,}" for amount in report.counts.values()),
    ]
    name = f"snapshot {report.snapshot}" if report.snapshot else f"run {report.run}" if report.run else ""
    what = f"{', '.join(report.operations)} on {report.host}".strip()
    return Row(cells, [f"{what}; {name}" if name else what, *(report.live.error.splitlines() if report.live else ())])
