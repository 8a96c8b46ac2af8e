"""What each rank of the newest runs did and when, and a list of the runs."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.ticker import FuncFormatter, MaxNLocator

from warptune.orchestrator.monitoring.liveness import DEAD, UNSURE
from warptune.orchestrator.monitoring.run_list import RunReport
from warptune.reporting.facts import MOST_TIMELINES, ReportData
from warptune.reporting.markup import MISSING, Html, folded, join, left_out, legible, note, percent, row, table, tag
from warptune.reporting.plotting import (
    BLUE,
    FAINT,
    GREY,
    INK,
    ORANGE,
    SKY,
    WIDTH,
    Symbol,
    chart,
    new_axes,
    svg,
    time_unit,
)
from warptune.storage.queries.timelines import ActivitySpan, RunTimeline
from warptune.tasks.core.formatting import clock, count

_COLOURS = {"load": SKY, "search": BLUE, "final": ORANGE, "restart": INK}
_MEANINGS = {"load": "loading inputs", "final": "finals", "restart": "crash or hang, and restart"}
_STATES = {DEAD: "no end recorded", UNSURE: "may be running", "started": "not ended yet"}
_WIDE = 860
_MOST_RANKS, _MOST_SPACED_RANKS = 512, 32
_MOST_RUNS = 50


def runs(facts: ReportData) -> Iterator[Html]:
    reports = {report.run: report for report in facts.runs}
    if not facts.timelines:
        yield note("No run has a time line. Imports and runs that measured nothing have none.")
    else:
        yield note(
            "Within each hundredth of a run, a rank's short turns at one activity are drawn as one. "
            "An idle rank is starting, or waiting for compilers, inputs or the search."
        )
    if len(facts.timelines) == MOST_TIMELINES and facts.timelines[-1].run != facts.runs[-1].run:
        yield tag("p.cut", f"Left out: the time lines of runs before these {MOST_TIMELINES}. Read them as DB@SNAPSHOT.")
    for timeline in facts.timelines:
        yield _card(timeline, reports[timeline.run])
    if facts.runs:
        listed = left_out(_MOST_RUNS, len(facts.runs), "run", advice="warptune show --runs lists them all.")
        rows = _table(facts.runs[:_MOST_RUNS])
        yield tag("article.long", tag("h3", count(len(facts.runs), "run")), listed, rows)


def _card(timeline: RunTimeline, report: RunReport) -> Html:
    last_s = max(span.start_s + span.seconds for spans in timeline.spans.values() for span in spans)
    end_s = max(last_s, report.seconds or 0)
    seconds = {rank: _by_activity(spans) for rank, spans in timeline.spans.items()}
    total, whole = sum(seconds.values(), Counter[str]()), end_s * len(seconds)
    legend = [
        (Symbol(_COLOURS.get(name, GREY)), f"{_MEANINGS.get(name, name)} {percent(spent, whole)}")
        for name, spent in total.most_common(len(_COLOURS) + 2)
    ]
    legend.append((Symbol(FAINT), f"idle {percent(max(0.0, whole - total.total()), whole)}"))
    shown = dict(list(timeline.spans.items())[:_MOST_RANKS])
    drawings = join(
        tag(f"div.{kind}", _drawing(shown, end_s, width, f"{timeline.run}-{kind}"))
        for kind, width in (("wide", _WIDE), ("narrow", WIDTH))
    )
    headers = [">Rank", "Host", *(f">{name.capitalize()}" for name in _COLOURS)]
    rows = [
        row(
            headers, str(rank), legible(timeline.hosts[rank], 64), *(percent(seconds[rank][n], end_s) for n in _COLOURS)
        )
        for rank in shown
    ]
    return tag(
        "article",
        tag("h3", _operations(report), " ", tag("small", f"{_started(report)}, {_state(report)}")),
        chart(f"Time line of {count(len(seconds), 'rank')}", drawings, legend, kind="timeline"),
        left_out(len(shown), len(seconds), "rank"),
        folded("Each rank's share of the run", table(headers, rows)),
    )


def _by_activity(spans: Sequence[ActivitySpan]) -> Counter[str]:
    seconds: Counter[str] = Counter()
    for span in spans:
        seconds[span.activity] += span.seconds  # type: ignore[assignment]
    return seconds


def _drawing(ranks: Mapping[int, Sequence[ActivitySpan]], end_s: float, width: int, name: str) -> Html:
    axes = new_axes(max(min(22 * len(ranks), 260), len(ranks), 30), left=46, right=18, width=width)
    image = np.stack([_pixels(spans, end_s, width) for spans in ranks.values()])
    axes.imshow(image, extent=(0, end_s, len(ranks) - 0.5, -0.5), aspect="auto", interpolation="none")
    if len(ranks) <= _MOST_SPACED_RANKS:
        axes.hlines(np.arange(len(ranks) + 1) - 0.5, 0, end_s, color="white", linewidth=min(4, 40 / len(ranks)))
    step = -(-len(ranks) // 8)
    axes.set_yticks(range(0, len(ranks), step), list(map(str, ranks))[::step])
    axes.spines["left"].set_visible(False)
    unit_s, unit = time_unit(end_s)
    ticks = MaxNLocator(width // 70, steps=[1, 2, 5, 10]).tick_values(0, end_s / unit_s)
    axes.set_xticks([tick * unit_s for tick in ticks if tick * unit_s <= end_s])
    axes.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: f"{seconds / unit_s:g}"))
    axes.set(xlim=(0, end_s), xlabel=f"{unit} since the run started", ylabel="rank")
    return svg(axes, name)


def _pixels(spans: Sequence[ActivitySpan], end_s: float, width: int) -> np.ndarray:
    """Rasterises a time line: a pixel shows the activity at its middle, and every restart gets one."""
    line = np.full((width, 3), to_rgb(FAINT))
    for start_s, seconds, activity in sorted(spans, key=lambda span: span.activity == "restart"):
        first, stop = round(start_s / end_s * width), round((start_s + seconds) / end_s * width)
        if first < (stop := max(stop, first + (activity == "restart"))):
            line[min(first, width - 1) : stop] = to_rgb(_COLOURS.get(activity, GREY))
    return line


def _table(reports: Sequence[RunReport]) -> Html:
    headers = ["Started", "Operations", "State", ">Time", ">Measured", ">Reused", "Host"]
    rows = (
        row(
            headers,
            _started(report),
            _operations(report),
            _state(report),
            MISSING if report.seconds is None else clock(report.seconds),
            *(MISSING if (amount := report.counts[name]) is None else f"{amount:,}" for name in ("measured", "reused")),
            report.host,
        )
        for report in reports
    )
    return table(headers, rows)


def _operations(report: RunReport) -> str:
    return legible(", ".join(report.operations), 100)


def _started(report: RunReport) -> str:
    """When a run started, as text. Another tool's file has no date."""
    return f"{report.started:%Y-%m-%d %H:%M} UTC" if report.started and report.started_us else "imported"


def _state(report: RunReport) -> str:
    return legible(_STATES.get(report.state, report.state), 40)
