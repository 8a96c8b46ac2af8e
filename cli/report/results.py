"""The section with a card for each operation and device: its charts, and a table of its geometries."""

from collections.abc import Iterator, Sequence

from warptune.cli.report.facts import ReportData, Subject
from warptune.cli.report.markup import MISSING, Html, folded, left_out, legible, note, row, table, tag, times
from warptune.cli.report.speedups import speedup_chart
from warptune.cli.report.winners import winner_chart
from warptune.cli.terminal.text import choice, count, microseconds, number
from warptune.cli.views.entries import remarks
from warptune.storage.queries.standings import Standing
from warptune.tasks.core.records import CacheMode

MOST_CARDS = 16


def results(facts: ReportData, room: float) -> Iterator[Html]:
    """The section on speed-ups and winners. The tables get what the charts leave of `room` bytes."""
    shown = facts.subjects[:MOST_CARDS]
    if not shown:
        yield note("No config is selected, so there is nothing to compare.")
        return
    yield note(
        "Each speed-up compares configs that were timed in alternation, on one rank, in one final. Means are geometric."
    )
    advice = "Those with the most geometries are drawn; choose others with --operation and --device."
    yield left_out(len(shown), len(facts.subjects), "operation", advice=advice)
    charts = [_charts(subject, facts.library, anchor(place)) for place, subject in enumerate(shown)]
    room -= sum(len(chart.encode()) for pair in charts for chart in pair)
    geometries = sum(len(subject.standings) for subject in shown)
    for place, subject in enumerate(shown):
        share = 0.2 / len(shown) + 0.8 * len(subject.standings) / geometries
        yield _card(subject, charts[place], _table(subject, facts.library, room * share), anchor(place))


def anchor(place: int) -> str:
    return f"result-{place + 1}"


def _charts(subject: Subject, library: str, name: str) -> tuple[Html, Html]:
    return speedup_chart(subject, library, f"{name}-speedup"), winner_chart(subject, f"{name}-winners")


def _card(subject: Subject, charts: tuple[Html, Html], rows: Sequence[Html], name: str) -> Html:
    size = count(len(subject.standings), "geometry")
    shared = f", all with {legible(subject.shared, 300)}" if subject.varying and subject.shared else ""
    return tag(
        "article",
        tag("h3", legible(subject.operation, 120), " ", tag("small", "on ", legible(subject.device, 120))),
        note(size + shared, "." if charts[0] else ". No default or library was timed beside the winners."),
        tag("div.pair", *charts),
        folded("The selected config of each geometry", *rows) if len(subject.standings) > 1 else tag("div", *rows),
        id=name,
    )


def _table(subject: Subject, library: str, room: float) -> Sequence[Html]:
    headers = ["Geometry", ">Time", ">Over default", f">Over {legible(library, 40)}", ">GFLOP/s", ">GB/s", "Selected"]
    rows = []
    for standing in subject.standings:
        rows.append(row(headers, subject.label(standing), *_cells(standing, library)))
        if (room := room - len(rows[-1].encode())) < 0:
            break
    advice = "Narrow them with --where, or list them all with warptune show."
    return left_out(len(rows), len(subject.standings), "geometry", advice), table(headers, rows)


def _cells(standing: Standing, library: str) -> list[str]:
    entry = standing.entry
    cold = ["cold caches"] if entry.cache == CacheMode.COLD else []
    return [
        microseconds(entry.time_us).replace("us", "\N{MICRO SIGN}s"),
        times(standing.over_default),
        times(standing.over(library)),
        *(number(rate) if rate else MISSING for rate in (standing.gflops, standing.gbytes_per_s)),
        "; ".join([legible(choice(entry.solver, entry.config), 180), *remarks(entry), *cold]),
    ]
