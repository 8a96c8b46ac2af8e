"""Which solver wins where: a map over the two fields that best tell the winners apart."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from matplotlib.axis import Axis

from warptune.cli.report.facts import Subject
from warptune.cli.report.markup import Html, legible, note
from warptune.cli.report.plotting import MARKS, OTHER, brief, chart, new_axes, plot_marks, svg
from warptune.cli.terminal.text import choice, count
from warptune.tasks.core.values import Scalar

_MOST_FIELDS = 24  # whose pairs are tried
_BINS = 6
_MOST_STEPS = 64
_MOST_TICKS = 7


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
    """The map of which solver wins where. If one wins everywhere, its configs are told apart instead."""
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
    axis.set_ticks(places, [legible(_tick(scale.values[place]), most) for place in places])
    axis.set_label_text(legible(scale.name, 32))
    axis.grid(True)


def _tick(value: Scalar) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, str) or (isinstance(value, int) and abs(value) < 100_000) else brief(value)
