"""The two streams: results on stdout, and everything else on stderr.

A remark on stderr begins with `note:`, `warning:`, `failed:` (for exit status 1) or `error:` (for 2).
"""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from enum import IntEnum

from warptune.cli.terminal.layout import Styled
from warptune.cli.terminal.text import printable
from warptune.tasks.core.errors import WarptuneError

PIPED_WIDTH = 80


class Exit(IntEnum):
    """The exit statuses of every command."""

    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    INTERRUPTED = 130


class PipeClosed(Exception):
    """The reader of stdout has closed its end, as `head` does."""


def warn(text: str) -> None:
    """Writes to stderr. Losing it, as under `2>&1 | head`, must not end a run."""
    try:
        print("\n".join(map(printable, text.expandtabs().split("\n"))), file=sys.stderr, flush=True)
    except OSError:
        _discard(2)


def warn_of(messages: Iterable[str], label: str = "warning") -> None:
    for message in messages:
        warn(f"{label}: {message}")


def _discard(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_WRONLY)
    if null != descriptor:
        os.dup2(null, descriptor)
        os.close(null)


def _as_json(value: object, indent: int | None = None) -> str:
    try:
        return json.dumps(value, indent=indent, allow_nan=False)
    except ValueError:  # JSON has no NaN or infinity
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent)


class Output:
    """Takes stdout for itself. From then on, what a spec, a library or a child process prints goes to stderr.

    It never gives stdout back, since C libraries flush their buffers when the process exits.
    """

    def __init__(self, as_json: bool = False) -> None:
        self.as_json = as_json
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            if stream is None:  # started with it closed
                _discard(descriptor)
        encoding = sys.stdout.encoding if sys.stdout else None
        self._stream = open(os.dup(1), "w", encoding=encoding, errors="backslashreplace")  # noqa: SIM115
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        self.is_terminal = self._stream.isatty()
        self.width = (self.is_terminal and os.get_terminal_size(self._stream.fileno()).columns) or PIPED_WIDTH

    def result(self, document: object, lines: Iterable[str]) -> None:
        """Writes a command's result: the document under `--json`, and otherwise the lines."""
        self.document(document) if self.as_json else self.lines(lines)

    def lines(self, lines: Iterable[str]) -> None:
        self._write(f"{self._render(line)}\n" for line in lines)

    def document(self, document: object) -> None:
        self._write([_as_json(document, indent=2), "\n"])

    def array(self, items: Iterable[object]) -> None:
        """One JSON document, written an item a line as they come."""

        def pieces() -> Iterator[str]:
            opening = "[\n"
            for item in items:
                yield opening + _as_json(item)
                opening = ",\n"
            yield "[]\n" if opening == "[\n" else "\n]\n"

        self._write(pieces())

    def _render(self, line: str) -> str:
        if (
            not (isinstance(line, Styled) and self.is_terminal)
            or os.environ.get("NO_COLOR")
            or not has_cursor_control()
        ):
            return printable(line)
        from rich.style import Style

        return Style.parse(line.style).render(line)

    def _write(self, pieces: Iterable[str]) -> None:
        for piece in pieces:
            try:
                self._stream.write(piece)
            except OSError as error:
                self._fail(error)
        try:
            self._stream.flush()
        except OSError as error:
            self._fail(error)

    def _fail(self, error: OSError) -> None:
        _discard(self._stream.fileno())  # or the exit would try to write the buffer again
        if isinstance(error, BrokenPipeError):
            raise PipeClosed from None
        raise WarptuneError(f"cannot write to stdout: {error.strerror}.") from None


def has_cursor_control() -> bool:
    return os.environ.get("TERM", "").lower() not in ("dumb", "unknown")
