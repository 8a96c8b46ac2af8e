"""Shows a run's progress: as a live dashboard in a terminal or a notebook, and as plain lines on stderr elsewhere."""

import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.text import Text

from warptune.cli.terminal.layout import columns, crop, styled, wrap
from warptune.cli.terminal.output import has_cursor_control, warn
from warptune.cli.terminal.text import printable
from warptune.cli.views import notebook, summary
from warptune.orchestrator.model.results import TuneResult
from warptune.orchestrator.monitoring.progress import GeometryProgress, Observer, Progress, RankProgress
from warptune.tasks.core.display import in_notebook
from warptune.tasks.core.formatting import clock, count, microseconds, number, ratio, speedup
from warptune.tasks.core.records import RunState

if TYPE_CHECKING:
    from warptune.orchestrator.run import TuningRun

_FIRST_PAUSE_S = 5.0
_LONGEST_PAUSE_S = 60.0

_FULL, _EMPTY = "\N{FULL BLOCK}", "\N{LIGHT SHADE}"
_MAX_BAR_WIDTH = 40
_NOTABLE_SILENCE_S = 10.0
_MOST_REASON_LINES = 3
_STYLES = {"silent": "yellow", "restarting": "yellow", "gone": "red"}  # of the ranks in trouble


def execute_in_view(run: "TuningRun") -> TuneResult:
    """Executes a run and shows its progress, for the commands and for `progress=True`."""
    if in_notebook():
        return NotebookDashboard().execute(run)
    with observe() as observer:
        run.add_observer(observer)
        return run.execute()


@contextmanager
def observe() -> Iterator[Observer]:
    if not (_is_terminal(sys.stderr) and has_cursor_control()):
        yield PlainLines()
        return
    console = Console(file=sys.stderr, force_terminal=True, markup=False, emoji=False, highlight=False)
    # No refresh thread: it would draw on the cores that are timing kernels.
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=_is_terminal(sys.stdout))
    try:
        yield LiveDashboard(live)
    finally:
        with suppress(OSError):
            live.stop()


def _is_terminal(stream: object) -> bool:
    return bool(getattr(stream, "isatty", bool)())


class PlainLines:
    """An observer that prints a line for each phase, and between them ever more rarely, to keep logs short."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._phase = ""
        self._due_s = 0.0

    def note(self, text: str) -> None:
        warn(f"{_now()} note: {text}")

    def progress(self, progress: Progress) -> None:
        if progress.phase != self._phase or progress.elapsed_s >= self._due_s:
            self._phase = progress.phase
            self._due_s = progress.elapsed_s + min(_LONGEST_PAUSE_S, max(_FIRST_PAUSE_S, progress.elapsed_s / 10))
            warn(f"{_now()} {self._prefix}{one_line(progress)}")


def _now() -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S")


class LiveDashboard:
    """An observer that redraws the dashboard in a terminal."""

    def __init__(self, live: Live) -> None:
        self._live = live
        self._lines: list[str] = []

    def note(self, text: str) -> None:
        warn(f"note: {text}")  # while it is live, Rich prints stderr above the dashboard

    @property
    def size(self) -> tuple[int, int]:
        """The width and height that it may fill."""
        width, height = self._live.console.size
        return width, height - 1

    def progress(self, progress: Progress) -> None:
        self.draw(screen(progress, *self.size))

    def draw(self, lines: list[str]) -> None:
        if lines == self._lines:
            return
        self._lines = lines
        text = Text("\n", no_wrap=True, overflow="crop").join(Text(line, getattr(line, "style", "")) for line in lines)
        with suppress(OSError):  # a closed terminal must not cost the run
            if not self._live.is_started:
                self._live.start()
                self._live.console.show_cursor()  # or it would stay hidden after Ctrl-Z or kill -9
            self._live.update(text, refresh=True)


class NotebookDashboard:
    """An observer that redraws the dashboard under a notebook's cell. Its last frame stays, as the run's record."""

    def __init__(self) -> None:
        self._output = notebook.CellOutput()
        self._latest = Progress(phase="starting", elapsed_s=0.0)

    def execute(self, run: "TuningRun") -> TuneResult:
        run.add_observer(self)
        try:
            result = run.execute()
        except BaseException as error:
            state = RunState.INTERRUPTED if isinstance(error, KeyboardInterrupt) else RunState.FAILED
            self._output.draw(self._last_frame(state) or [styled(state, "bold")])
            raise
        ending = summary.plan(result, notebook.WIDTH) if result.plan else [styled(summary.counts(result), "bold")]
        self._output.draw([*self._last_frame(result.state), *ending])
        return result

    def note(self, text: str) -> None:
        self._output.add_note(text)

    def progress(self, progress: Progress) -> None:
        is_new_phase, self._latest = progress.phase != self._latest.phase, progress
        if self._output.is_due or is_new_phase:
            self._output.draw(screen(progress, notebook.WIDTH, notebook.HEIGHT))

    def _last_frame(self, state: str) -> list[str]:
        """Nothing for a run that never measured."""
        if self._latest.phase in ("starting", "compiling"):
            return []
        return [*screen(replace(self._latest, phase=state, left_s=None), notebook.WIDTH, notebook.HEIGHT), ""]


def screen(progress: Progress, width: int, height: int) -> list[str]:
    """Draws at most `height` lines of at most `width` cells, at a cost that does not grow with the run."""
    lines = _head(progress, width)
    room = height - len(lines)
    # Each table also takes a blank line and a header. Ranks get a third of the room, or what geometries leave.
    rank_room = min(len(progress.ranks) + 2, max(room // 3 + 1, room - len(progress.geometries) - 3))
    if progress.ranks and rank_room >= 3:
        lines += ["", *_ranks(progress.ranks, width, rank_room - 2)]
    if progress.geometries and progress.phase != "starting" and height - len(lines) >= 4:
        lines += ["", *_geometries(progress, width, height - len(lines) - 2)]
    return [styled(crop(line, width), getattr(line, "style", "")) for line in lines[:height]]


def one_line(progress: Progress) -> str:
    if progress.phase == "starting":  # its plan is still growing
        return f"[{clock(progress.elapsed_s)}] {', '.join(['starting', *_cluster(progress)])}"
    parts = [_done(progress)] if progress.planned else []
    if progress.phase == "compiling":
        parts.append(f"{number(progress.compiles_per_s)}/s")
    elif progress.planned:
        parts += [f"{number(progress.trials_per_s)}/s", _geometries_done(progress), f"{progress.compiled:,} compiled"]
    if progress.failures:
        parts.append(f"{sum(progress.failures.values()):,} failed")
    parts += _cluster(progress)
    if progress.left_s is not None:
        parts.append(f"{clock(progress.left_s)} left")
    return f"[{clock(progress.elapsed_s)}] {progress.phase}{': ' if parts else ''}{', '.join(parts)}"


def _cluster(progress: Progress) -> list[str]:
    """The nodes in use, the ranks in trouble, and what the run waits for."""
    states = Counter(map(_rank_state, progress.ranks))
    return [
        *([f"{progress.nodes_in_use:,} of {count(progress.nodes, 'node')} in use"] if progress.nodes else []),
        *(f"{count(states[state], 'rank')} {state}" for state in ("silent", "gone") if states[state]),
        *([f"waiting for {progress.waiting_for}"] if progress.waiting_for else []),
    ]


def _rank_state(rank: RankProgress) -> str:
    if rank.left:
        return "gone"
    if rank.silent_s >= _NOTABLE_SILENCE_S:
        return "silent"
    return rank.activity if rank.activity in ("idle", "restarting", "released") else "working"


def _cluster_lines(progress: Progress, width: int) -> list[str]:
    """Lines that stay in view, since the notes that said the same scroll away."""
    is_whole = progress.nodes_in_use >= progress.nodes and not progress.waiting_for
    is_well = is_whole and not any(_rank_state(rank) in ("silent", "gone") for rank in progress.ranks)
    parts = _cluster(progress)
    texts = [f"cluster    {', '.join(parts)}"] if parts else []
    gone = next((rank for rank in reversed(progress.ranks) if rank.left), None)
    texts += [f"rank {gone.rank} on {gone.host} {gone.activity}"] if gone else []
    lines = (line for text in texts for line in islice(wrap(text, width), _MOST_REASON_LINES))
    return [styled(line, "" if is_well else "yellow") for line in lines]


def _done(progress: Progress) -> str:
    return f"{progress.done:,}/{progress.planned:,} {'binaries' if progress.phase == 'compiling' else 'trials'}"


def _geometries_done(progress: Progress) -> str:
    return f"{progress.geometries_done:,}/{progress.geometries_total:,} geometries"


def _head(progress: Progress, width: int) -> list[str]:
    times = clock(progress.elapsed_s) + ("" if progress.left_s is None else f", {clock(progress.left_s)} left")
    if progress.phase == "starting" or not progress.planned:
        return [styled(f"{progress.phase}  {times}", "bold"), *_cluster_lines(progress, width)]
    share = min(1.0, progress.done / progress.planned)
    figures = f"{int(share * 100):3}%  {_done(progress)}  {times}"
    bar = _bar(share, min(_MAX_BAR_WIDTH, width - len(figures) - len(progress.phase) - 3))
    lines: list[str] = [styled(f"{progress.phase}  {bar} {figures}", "bold")]
    if progress.phase != "compiling":
        present = sum(_rank_state(rank) not in ("gone", "released") for rank in progress.ranks)
        lines.append(
            f"benchmark  {number(progress.trials_per_s)}/s on {count(present, 'rank')}, "
            f"{progress.measured:,} measured, {progress.reused:,} reused"
        )
    lines.append(
        f"compile    {number(progress.compiles_per_s)}/s on {count(progress.compilers, 'compiler')}, "
        f"{progress.compiled:,} built, {progress.cached:,} cached"
    )
    return lines + _failures(progress, width) + _cluster_lines(progress, width)


def _bar(share: float, width: int) -> str:
    full, empty = (_FULL, _EMPTY) if printable(_FULL + _EMPTY) == _FULL + _EMPTY else ("#", ".")
    filled = int(share * max(0, width))
    return full * filled + empty * (width - filled)


def _failures(progress: Progress, width: int) -> list[str]:
    lines = ["failures  "]
    for status, amount in Counter(progress.failures).most_common():
        part = f" {amount:,} {status},"
        if len(lines[-1]) + len(part) > width:
            lines.append(" " * len("failures  "))
        lines[-1] += part
    lines[-1] = lines[-1].removesuffix(",")
    return [styled(line, "yellow") for line in lines] if progress.failures else ["failures   none"]


def _ranks(ranks: Sequence[RankProgress], width: int, room: int) -> list[str]:
    shown = sorted(ranks, key=lambda rank: rank.rank)
    if len(ranks) > room:  # those in trouble come first
        shown = sorted(shown, key=lambda rank: _rank_state(rank) not in _STYLES)[: room - 1]
    places = [name for name in ("host", "device") if len({getattr(rank, name) for rank in ranks}) > 1]
    rows = [
        [
            str(rank.rank),
            *(crop(getattr(rank, name), width // 6) for name in places),
            f"{rank.trials:,}",
            f"{rank.busy:.0%}",
            crop(f"silent for {clock(rank.silent_s)}: " * (_rank_state(rank) == "silent") + rank.activity, width),
        ]
        for rank in shown
    ]
    running = "running" if "device" in places else f"running on {ranks[0].device}"
    header, *lines = columns([">rank", *places, ">trials", ">busy", running], rows)
    lines = [styled(line, _STYLES.get(_rank_state(rank), "")) for line, rank in zip(lines, shown, strict=True)]
    return [styled(header, "dim"), *lines, *([_all_ranks(ranks)] if len(ranks) > room else [])]


def _all_ranks(ranks: Sequence[RankProgress]) -> str:
    states = Counter(map(_rank_state, ranks))
    listed = ", ".join(f"{amount:,} {state}" for state, amount in states.most_common())
    mean = sum(rank.busy for rank in ranks) / len(ranks)
    return f"all {len(ranks):,}: {listed}; {mean:.0%} busy, least {min(rank.busy for rank in ranks):.0%}"


def _geometries(progress: Progress, width: int, room: int) -> list[str]:
    shown = progress.geometries
    if len(shown) > room or len(shown) < progress.geometries_total:
        shown = shown[: room - 1]
    operations, devices = {line.operation for line in shown}, {line.device for line in shown}
    has_points = any(line.points for line in shown)
    rows = [
        [
            crop(f"{line.operation} {line.geometry}" if len(operations) > 1 else line.geometry, width * 2 // 5),
            *([crop(line.device, width // 6)] if len(devices) > 1 else []),
            _state(line),
            microseconds(line.best_us),
            *([_gigapoints_per_s(line)] if has_points else []),
            ratio(speedup(line.default_us, line.best_us)),
            crop(line.best, width),
        ]
        for line in shown
    ]
    headers = ["geometry", *(["device"] if len(devices) > 1 else []), ">trials", ">best"]
    headers += [*([">GPts/s"] if has_points else []), ">speed-up", "config"]
    header, *lines = columns(headers, rows)
    colours = {"done": "green", "failed": "red"}
    lines = [styled(text, colours.get(line.state, "")) for text, line in zip(lines, shown, strict=True)]
    hidden = max(len(progress.geometries), progress.geometries_total) - len(shown)
    more = [f"and {hidden:,} more; {_geometries_done(progress)} done"] if hidden else []
    return [styled(header, "dim"), *lines, *more]


def _gigapoints_per_s(line: GeometryProgress) -> str:
    return number(line.points / line.best_us / 1e3 if line.points and line.best_us else None)


def _state(line: GeometryProgress) -> str:
    return f"{line.done:,}/{line.planned:,}" if line.state == "searching" else line.state
