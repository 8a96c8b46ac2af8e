"""The speed-up of each geometry over the default config and over the library."""

import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes

from warptune.cli.report.facts import Subject
from warptune.cli.report.markup import Html, note, times
from warptune.cli.report.plotting import (
    BLUE,
    FAINT,
    INK,
    ORANGE,
    Mark,
    brief,
    chart,
    labelled_rows,
    log_axis,
    new_axes,
    plot_marks,
    svg,
)
from warptune.cli.terminal.text import count

_MOST_ROWS = 16


class _Series(NamedTuple):
    name: str
    mark: Mark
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
        _Series("selected over default", Mark(BLUE, "o"), [one.over_default for one in standings]),
        _Series(f"best other solver over {library}", Mark(ORANGE, "D"), [s.others_over(library) for s in standings]),
    )
    if not (series := [one for one in both if one.known]):
        return Html()
    notes = [f"Below {_tick(1)}, {library} is the faster."] if min(both[1].known, default=1) < 1 else []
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
    low, high = log_axis(axes.xaxis, [1, *(speedup for one in series for speedup in one.known)], _tick)
    axes.hlines(range(len(subject.standings)), low, high, color=FAINT, linewidth=1)
    axes.axvline(1, color=INK, linewidth=0.9)
    for one in reversed(series):
        places = [place for place, speedup in enumerate(one.speedups) if speedup]
        plot_marks(axes, one.known, places, one.mark, len(places))
    axes.set_xlabel("speed-up (further right is faster)")
    return axes


def _curves(series: Sequence[_Series]) -> Axes:
    axes = new_axes(220)
    log_axis(axes.yaxis, [1, *(speedup for one in series for speedup in one.known)], _tick)
    axes.axhline(1, color=INK, linewidth=0.9)
    for one in reversed(series):
        ordered = sorted(one.known)
        shares = [100 * (place + 0.5) / len(ordered) for place in range(len(ordered))]
        plot_marks(axes, shares, ordered, one.mark, len(ordered))
    axes.set(xlim=(-2, 102), xlabel="geometries, each series sorted by its speed-up", ylabel="speed-up")
    axes.set_xticks(range(0, 101, 25), [f"{share}%" for share in range(0, 101, 25)])
    return axes


def _tick(speedup: float) -> str:
    return f"{brief(speedup)}\N{MULTIPLICATION SIGN}"
