"""What the charts have in common: matplotlib, drawn to SVG whose text is the browser's to set."""

import contextlib
import io
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from warptune.reporting.markup import Html, legible, tag
from warptune.tasks.core.values import digest

# Okabe and Ito's, which people with any common colour blindness can tell apart. Shapes say the same again.
BLUE, ORANGE, GREEN, PINK, RED, SKY = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9"
GREY, FAINT, INK = "#8a929b", "#e6e9ed", "#1d2530"

WIDTH = 400  # a phone shows this a little smaller, and half a laptop's page a little larger
_LINE_CHARACTERS = 60
_DIM = "#566170"
_POINTS_PER_INCH = 72
_MOST_VECTOR_MARKS = 400
_MOST_TICKS = 7
_GLYPHS = {"o": "●○", "s": "■□", "^": "▲△", "D": "◆◇", "v": "▼▽", "P": "✚✚", "X": "✖✖", "_": "━┅"}
_STYLE = {
    "svg.fonttype": "none",
    "path.simplify": False,  # it would drop dots that are drawn as one path
    "text.parse_math": False,
    "font.size": 12,
    "text.color": INK,
    "axes.edgecolor": GREY,
    "axes.labelcolor": INK,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": FAINT,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
# The page's own style sets the font. Matched inside tags only: in text, `<` and `>` are escaped.
_TAG = re.compile(r"<(?:g|text|svg|image) [^>]*>")
_UNWANTED = re.compile(r" id=\"[^\"]*\"|font-family: [^;\"]*;? ?")


class Symbol(NamedTuple):
    """A series' colour and marker."""

    colour: str
    shape: str = "s"
    hollow: bool = False


MARKS = tuple(map(Symbol, (BLUE, ORANGE, GREEN, PINK, RED, SKY), "os^DvP"))
OTHER = Symbol(GREY, "X")


@contextlib.contextmanager
def house_style() -> Iterator[None]:
    """Draws in our own style, whatever the user's matplotlibrc, and without warnings of missing letters."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+|Matplotlib currently does not support")
        yield


def new_axes(
    height: int, *, left: int = 56, right: int = 14, bottom: int = 42, top: int = 8, width: int = WIDTH
) -> Axes:
    """Makes a plot `height` high. Margins are fixed, since a layout engine doubles the time to draw."""
    total = height + bottom + top
    figure = Figure(figsize=(width / _POINTS_PER_INCH, total / _POINTS_PER_INCH))
    return figure.add_axes((left / width, bottom / total, 1 - (left + right) / width, height / total))


def labelled_rows(labels: Sequence[str]) -> Axes:
    """Makes a chart whose row `n` is at y = `n`, under its label, which so has the whole width."""
    texts = list(map(_wrapped, labels))
    pitch = 48 if any("\n" in text for text in texts) else 34
    axes = new_axes(pitch * len(labels), left=14)
    axes.set_ylim(len(labels) - 1 + 10 / pitch, -1 + 10 / pitch)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    at, behind = axes.get_yaxis_transform(), {"facecolor": "white", "edgecolor": "none", "pad": 0}
    for place, text in enumerate(texts):
        axes.text(0, place - 9 / pitch, text, transform=at, color=_DIM, linespacing=1.05, bbox=behind)
    return axes


def plot_marks(axes: Axes, xs: Sequence[float], ys: Sequence[float], mark: Symbol, among: int) -> Line2D:
    """Plots points. If the whole chart has many (`among`), they are drawn smaller, and as an image."""
    crowded = among > _MOST_VECTOR_MARKS
    return axes.plot(
        xs,
        ys,
        linestyle="none",
        marker=mark.shape,
        markersize=(2.5 if among > 5 * _MOST_VECTOR_MARKS else 4) if crowded else 7,
        markerfacecolor="none" if mark.hollow else mark.colour,
        markeredgecolor=mark.colour if mark.hollow or crowded else "white",
        markeredgewidth=(0.6 if crowded else 1.3) if mark.hollow else 0 if crowded else 0.4,
        rasterized=crowded,
    )[0]


def log_axis(axis: Axis, values: Iterable[float], label: Callable[[float], str]) -> tuple[float, float]:
    """Sets up a logarithmic axis with room for `values`, and gives its limits."""
    low, high = min(known := list(values)), max(known)
    margin = max(1.08, (high / low) ** 0.06)
    low, high = low / margin, high * margin
    axis.axes.set(**{f"{axis.axis_name}scale": "log", f"{axis.axis_name}lim": (low, high)})  # type: ignore[attr-defined]
    ticks = _round_numbers(low, high)
    axis.set_ticks(ticks, list(map(label, ticks)))
    axis.set_minor_locator(NullLocator())
    axis.grid(True)
    return low, high


def brief(value: float) -> str:
    """A number, short enough for a tick's label."""
    for scale, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if scale <= value < 1000 * scale:
            return f"{value / scale:.3g}{prefix}"
    return f"{value:.3g}"


def time_unit(seconds: float) -> tuple[int, str]:
    """The unit for an axis that ends at `seconds`: its length in seconds, and its name."""
    return (3600, "hours") if seconds > 3 * 3600 else (60, "minutes") if seconds > 180 else (1, "seconds")


def svg(axes: Axes, name: str) -> Html:
    """Renders a figure as inline SVG. `name` is unique in the page, so that the ids of clips and marks are too."""
    buffer = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": digest(name)}):
        axes.figure.savefig(buffer, format="svg", dpi=2 * _POINTS_PER_INCH, metadata=_NO_METADATA)  # type: ignore[union-attr]
    text = buffer.getvalue()
    return Html(_TAG.sub(lambda found: _UNWANTED.sub("", found[0]), text[text.index("<svg") :]))


def chart(title: str, drawing: Html, legend: Iterable[tuple[Symbol, str]] = (), *notes: str, kind: str) -> Html:
    """A chart with its legend, which is HTML, so that it wraps."""
    keys = [
        tag("li", tag("b", _GLYPHS[mark.shape][mark.hollow], style=f"color:{mark.colour}"), legible(text, 120))
        for mark, text in legend
    ]
    picture = tag("div.plot", drawing, role="img", aria_label=title)
    return tag("figure", tag("figcaption", title), tag("ul.legend", *keys), picture, *notes, data_chart=kind)


def _wrapped(label: str) -> str:
    """Wraps a label to at most two lines, after a comma or a space if there is one."""
    text = legible(label, 2 * _LINE_CHARACTERS)
    if len(text) <= _LINE_CHARACTERS:
        return text
    cut = max(text.rfind(mark, _LINE_CHARACTERS // 2, _LINE_CHARACTERS) for mark in ", ") + 1 or _LINE_CHARACTERS
    return f"{text[:cut]}\n{legible(text[cut:], _LINE_CHARACTERS)}"


def _round_numbers(low: float, high: float) -> list[float]:
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in (
        (1, 1.05, 1.1, 1.2, 1.3, 1.5, 2, 3, 5, 7, 8, 9, 9.5),
        (1, 1.2, 1.5, 2, 3, 5, 8),
        (1, 2, 5),
        (1, 3),
        (1,),
    ):
        ticks = [step * 10.0**decade for decade in decades for step in steps if low <= step * 10.0**decade <= high]
        gaps = [math.log(b / a) / math.log(high / low) for a, b in pairwise(ticks)]
        if len(ticks) <= _MOST_TICKS and min(gaps, default=1) > 0.11:
            return ticks or [math.sqrt(low * high)]
    return ticks[:: math.ceil(len(ticks) / _MOST_TICKS)]
