"""The section with a card for each operation and device: its speed-ups, a map of its winners, and a table."""

import statistics
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from warptune.reporting.facts import ReportData, Subject
from warptune.reporting.markup import MISSING, Html, folded, left_out, legible, note, row, table, tag, times
from warptune.reporting.plotting import (
    BLUE,
    FAINT,
    INK,
    MARKS,
    ORANGE,
    OTHER,
    Symbol,
    brief,
    chart,
    labelled_rows,
    log_axis,
    new_axes,
    plot_marks,
    svg,
)
from warptune.storage.queries.standings import Standing
from warptune.tasks.core.formatting import choice, count, microseconds, number, remarks
from warptune.tasks.core.records import CacheMode
from warptune.tasks.core.values import Scalar

MOST_CARDS = 16

_MOST_ROWS = 16

_MOST_FIELDS = 24  # whose pairs are tried
_BINS = 6
_MOST_STEPS = 64
_MOST_TICKS = 7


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


class _Series(NamedTuple):
    name: str
    mark: Symbol
    speedups: Sequence[float | None]  # one for each geometry

    @property
    def known(self) -> list[float]:
        return [speedup for speedup in self.speedups if speedup]


def mean(speedups: Iterable[float | None]) -> float | None:
    known = [speedup for speedup in speedups if speedup]
    return statistics.geometric_mean(known) if known else None


def speedup_chart(subject: Subject, library: str, name: str) -> Html:
    """The chart of speed-ups, which is empty if nothing was timed beside the winners."""
    standings = subject.standings
    both = (
        _Series("selected over default", Symbol(BLUE, "o"), [one.over_default for one in standings]),
        _Series(f"best other solver over {library}", Symbol(ORANGE, "D"), [s.others_over(library) for s in standings]),
    )
    if not (series := [one for one in both if one.known]):
        return Html()
    notes = [f"Below {_speedup_tick(1)}, {library} is the faster."] if min(both[1].known, default=1) < 1 else []
    notes += [
        f"{count(missing, 'geometry has', 'geometries have')} no figure for “{one.name}”: the final did not time both."
        for one in series
        if (missing := len(standings) - len(one.known))
    ]
    axes = _rows(subject, series) if len(standings) <= _MOST_ROWS else _curves(series)
    legend = [(one.mark, f"{one.name}: mean {times(mean(one.speedups))}") for one in series]
    return chart("Speed-up per geometry", svg(axes, name), legend, note(" ".join(notes)), kind="speedup")


def _rows(subject: Subject, series: Sequence[_Series]) -> Axes:
    axes = labelled_rows([subject.label(one) for one in subject.standings])
    low, high = log_axis(axes.xaxis, [1, *(speedup for one in series for speedup in one.known)], _speedup_tick)
    axes.hlines(range(len(subject.standings)), low, high, color=FAINT, linewidth=1)
    axes.axvline(1, color=INK, linewidth=0.9)
    for one in reversed(series):
        places = [place for place, speedup in enumerate(one.speedups) if speedup]
        plot_marks(axes, one.known, places, one.mark, len(places))
    axes.set_xlabel("speed-up (further right is faster)")
    return axes


def _curves(series: Sequence[_Series]) -> Axes:
    axes = new_axes(220)
    log_axis(axes.yaxis, [1, *(speedup for one in series for speedup in one.known)], _speedup_tick)
    axes.axhline(1, color=INK, linewidth=0.9)
    for one in reversed(series):
        ordered = sorted(one.known)
        shares = [100 * (place + 0.5) / len(ordered) for place in range(len(ordered))]
        plot_marks(axes, shares, ordered, one.mark, len(ordered))
    axes.set(xlim=(-2, 102), xlabel="geometries, each series sorted by its speed-up", ylabel="speed-up")
    axes.set_xticks(range(0, 101, 25), [f"{share}%" for share in range(0, 101, 25)])
    return axes


def _speedup_tick(speedup: float) -> str:
    return f"{brief(speedup)}\N{MULTIPLICATION SIGN}"


class _Scale(NamedTuple):
    """A field's values in order, which suits sizes that double, sizes that do not, and names alike."""

    name: str
    values: Sequence[Scalar]  # ascending, one for each step
    places: np.ndarray  # of each geometry among `values`

    @classmethod
    def of(cls, name: str, given: Sequence[Scalar]) -> "_Scale":
        """Makes a scale. A few values get a step each; of many, each gets room for its geometries."""
        distinct = sorted(set(given))
        values = distinct if len(distinct) <= _MOST_STEPS else sorted(given)
        middles = {one: (bisect_left(values, one) + bisect_right(values, one) - 1) // 2 for one in distinct}
        return cls(name, values, np.array([middles[one] for one in given]))

    @property
    def bins(self) -> np.ndarray:
        return np.asarray(self.places * min(_BINS, len(self.values)) // len(self.values))


def winner_chart(subject: Subject, name: str) -> Html:
    """Maps which solver wins where, over the two most telling fields. If one wins everywhere, it maps its configs."""
    entries = [one.entry for one in subject.standings]
    solvers = {entry.solver for entry in entries}
    winners = [entry.solver if len(solvers) > 1 else choice(entry.solver, entry.config) for entry in entries]
    wins = Counter(winners).most_common()
    numbers = {winner: min(place, len(MARKS)) for place, (winner, _) in enumerate(wins)}
    kinds = np.array([numbers[winner] for winner in winners])
    legend = [(mark, f"{legible(one, 100)}: {won:,}") for mark, (one, won) in zip(MARKS, wins, strict=False)]
    if rest := wins[len(MARKS) :]:
        legend.append((OTHER, f"{count(len(rest), 'other')}: {sum(won for _, won in rest):,}"))
    scales = _telling_scales(subject, kinds)
    if not scales:
        return Html()
    across, up = scales if len(scales) == 2 else (scales[0], None)
    axes = new_axes(220 if up else 26 * len(legend), left=72 if up else 14)
    xs = across.places + (_dodges(across, up, kinds) if up else 0)
    ys = up.places if up else -kinds
    for kind, (mark, _) in enumerate(legend):
        plot_marks(axes, xs[kinds == kind].tolist(), ys[kinds == kind].tolist(), mark, len(kinds))
    axes.set_xlim(_limits(len(across.values)))
    _label(axes.xaxis, across)
    if up:
        axes.set_ylim(_limits(len(up.values)))
        _label(axes.yaxis, up)
    else:
        axes.set(ylim=(0.4 - len(legend), 0.6), yticks=[])
        axes.spines["left"].set_visible(False)
    hidden = [field for field in subject.varying if field not in (scale.name for scale in scales)]
    remark = f"Not on an axis: {', '.join(hidden)}. Winners that share a spot stand side by side." if hidden else ""
    title = f"Which {'config' if len(solvers) < len(wins) else 'solver'} wins where"
    return chart(title, svg(axes, name), legend, note(remark), kind="winners")


def _telling_scales(subject: Subject, kinds: np.ndarray) -> Sequence[_Scale]:
    """The fields that best separate the winners, the one with more values first."""
    geometries = [one.entry.geometry for one in subject.standings]
    scales = [_Scale.of(name, [one[name] for one in geometries]) for name in subject.varying[:_MOST_FIELDS]]

    def merit(pair: Sequence[_Scale]) -> tuple[int, int]:
        """How many geometries have the usual winner of their region, and then how many spots there are."""
        cells = (pair[0].bins * _BINS + pair[1].bins) * (len(MARKS) + 1) + kinds
        tally = np.bincount(cells, minlength=_BINS**2 * (len(MARKS) + 1)).reshape(_BINS**2, -1)
        return int(tally.max(axis=1).sum()), len(pair[0].values) * len(pair[1].values)

    best = max(combinations(scales, 2), key=merit, default=scales)
    return sorted(best, key=lambda scale: -len(scale.values))


def _dodges(across: _Scale, up: _Scale, kinds: np.ndarray) -> np.ndarray:
    """Moves different winners on one spot apart."""
    _, spots = np.unique(across.places * len(up.values) + up.places, return_inverse=True)
    present = np.zeros((spots.max() + 1, len(MARKS) + 1), int)
    present[spots, kinds] = 1
    order, sharing = present.cumsum(axis=1)[spots, kinds], present.sum(axis=1)[spots]
    offsets: np.ndarray = (order - (sharing + 1) / 2) * np.minimum(0.028 * len(across.values), 0.9 / sharing)
    return offsets


def _limits(steps: int) -> tuple[float, float]:
    margin = max(0.5, 0.03 * steps)
    return -margin, steps - 1 + margin


def _label(axis: Axis, scale: _Scale) -> None:
    places = range(0, len(scale.values), -(-len(scale.values) // _MOST_TICKS))
    most = 48 // len(places) + 1 if axis.axis_name == "x" else 8  # type: ignore[attr-defined]
    axis.set_ticks(places, [legible(_value_tick(scale.values[place]), most) for place in places])
    axis.set_label_text(legible(scale.name, 32))
    axis.grid(True)


def _value_tick(value: Scalar) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, str) or (isinstance(value, int) and abs(value) < 100_000) else brief(value)
