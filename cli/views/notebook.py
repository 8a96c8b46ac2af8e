"""The dashboard in a notebook: one output that is replaced in place, which needs no widgets."""

import math
import time
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from warptune.cli.terminal.layout import styled, wrap
from warptune.tasks.core.display import as_html

WIDTH, HEIGHT = 110, 30
_EVERY_S = 1.0  # a browser on this machine draws on the cores that are timing kernels
_BLOCK_CSS = "font-family:monospace;line-height:1.35;white-space:pre;overflow-x:auto;margin:0 0 1em"
_CSS = {  # mid-tones, which can be read in light and dark themes
    "bold": "font-weight:bold",
    "dim": "opacity:0.7",
    "green": "color:#2e9147",
    "yellow": "color:#b07d00",
    "red": "color:#e0443e",
}


class CellOutput:
    """Lines of text under the running cell, below the run's notes."""

    def __init__(self) -> None:
        self._ipython: Any = import_module("IPython.display")
        self._handle: Any = None
        self._notes: list[str] = []
        self._drawn_at = -math.inf

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._drawn_at >= _EVERY_S

    def add_note(self, text: str) -> None:
        self._notes += (line for part in f"note: {text}".expandtabs().split("\n") for line in wrap(part, WIDTH))

    def draw(self, lines: Sequence[str]) -> None:
        lines = [*(styled(note, "yellow") for note in self._notes), *lines]
        spans = (f'<span style="{_CSS.get(getattr(line, "style", ""), "")}">{as_html(line)}</span>' for line in lines)
        html = f'<pre style="{_BLOCK_CSS}">' + "\n".join(spans) + "</pre>"
        output = {"text/plain": "\n".join(lines), "text/html": html}
        if self._handle is None:
            self._handle = self._ipython.display(output, raw=True, display_id=True)
        else:
            self._handle.update(output, raw=True)
        self._drawn_at = time.monotonic()
