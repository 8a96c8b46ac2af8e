"""Shows a run's progress on stderr: live in a terminal, and as plain lines elsewhere."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.live import Live
from rich.text import Text

from warptune.cli.terminal.output import has_cursor_control, warn
from warptune.cli.views import dashboard
from warptune.orchestrator.monitoring.progress import Observer, Progress

_FIRST_PAUSE_S = 5.0
_LONGEST_PAUSE_S = 60.0


@contextmanager
def observe() -> Iterator[Observer]:
    if not (os.isatty(2) and has_cursor_control()):
        yield PlainLines()
        return
    console = Console(file=sys.stderr, force_terminal=True, markup=False, emoji=False, highlight=False)
    # No refresh thread: it would draw on the cores that are timing kernels.
    live = Live(console=console, auto_refresh=False, transient=True)
    try:
        yield LiveDashboard(live)
    finally:
        with suppress(OSError):
            live.stop()


class PlainLines:
    """An observer that prints a line for each phase, and between them ever more rarely, to keep logs short."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._phase = ""
        self._due_s = 0.0

    def note(self, text: str) -> None:
        warn(f"note: {text}")

    def progress(self, progress: Progress) -> None:
        if progress.phase != self._phase or progress.elapsed_s >= self._due_s:
            self._phase = progress.phase
            self._due_s = progress.elapsed_s + min(_LONGEST_PAUSE_S, max(_FIRST_PAUSE_S, progress.elapsed_s / 10))
            warn(self._prefix + dashboard.one_line(progress))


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
        self.draw(dashboard.screen(progress, *self.size))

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
