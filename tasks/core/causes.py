"""What trials that fail alike have in common."""

import re

from warptune.tasks.core.records import Status

_ERROR = re.compile(r"\berror\b|undefined")
_NUMBER = re.compile(r"0x[0-9a-f]+|[0-9]+")
_LONGEST = 300


def cause_of(status: str, detail: str) -> str:
    """The part of a trial's detail that says what went wrong."""
    lines = detail.strip().splitlines() or [""]
    if status == Status.WRONG_RESULT:
        return lines[0].partition(": ")[0][:_LONGEST]
    errors = (line for line in lines if status == Status.COMPILE_ERROR and _ERROR.search(line))
    return next(errors, lines[0]).strip()[:_LONGEST]


def without_numbers(cause: str) -> str:
    """Causes that differ only in a size, an index or an address are one."""
    return _NUMBER.sub("", cause)
