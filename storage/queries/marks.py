"""Marks on selected entries: reasons to doubt a time or a result. They are worked out from stored rows alone."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache

from warptune.storage.db.finals import Contest, ContestantSummary, FinalSummary
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.queries import timelines
from warptune.tasks.core.devices import parse_device
from warptune.tasks.core.records import SHARED_CORE, SHARED_WITH_COMPILERS, Entry, Mark
from warptune.tasks.core.values import as_text

_MOST_SHOWN = 1e15
_ADVICE = {
    Mark.IMPOSSIBLE_RATE: (
        "a rate beyond what the hardware could do. Either the kernel skips work, or the operation's `work` counts too "
        "much. `publish` holds such entries back without --force."
    ),
    Mark.SHARED_CORE: (
        "times from a core that was shared, so the winner may not be the fastest. When the machine is quiet, tune "
        "again with --retune. `taskset` keeps it off busy cores, and fewer --cores leave some to compilers."
    ),
    Mark.THROTTLED: (
        "times from a device that stayed throttled. Unless it runs so in use too, tune again with --retune, "
        "and --cooldown if it was hot."
    ),
    Mark.INEXACT: (
        "a winner that is far less exact than the default, as when it rounds through a narrower type. It is within "
        "the tolerance; `warptune tune --max-error` refuses such configs."
    ),
    Mark.BAD_REFERENCE: (
        "a reference that overflows or has no finite value, so a kernel that computes nothing may have won."
    ),
}
BY_AGREEMENT = {Mark.AGREEMENT.value: "checked against other configs, with no reference"}
_FAR_LESS_EXACT = 32  # times. Another order of summation seldom costs 10, and float16 for float32 costs thousands


class Marker:
    """Gives the entries of one perf-db their marks."""

    def __init__(self, db: PerfDb) -> None:
        self._db = db

    def marks(self, contest: Contest, final: FinalSummary, time_us: float) -> dict[str, str]:
        """The marks of a contestant with this time, each with its explanation."""
        marks = {}
        if excess := self.excess(contest.subject, final, time_us):
            marks[Mark.IMPOSSIBLE_RATE.value] = excess
        for reason in final.throttle.split(",") if final.throttle else ():
            mark = Mark.SHARED_CORE if reason in (SHARED_CORE, SHARED_WITH_COMPILERS) else Mark.THROTTLED
            marks[mark.value] = f"{marks[mark]}, {reason}" if mark in marks else reason
        return marks

    def excess(self, subject: tuple[str, str], final: FinalSummary, time_us: float) -> str:
        """Says which rate is impossible, if the final's work was done in this time. Empty if none is."""
        if not (ceilings := _ceilings(subject[1])):
            return ""
        for work, ceiling, unit in (final.bytes, ceilings[1], "GB/s"), (final.flops, ceilings[0], "GFLOP/s"):
            rate = work / time_us / 1e3
            if rate > ceiling and work < math.inf and rate > (ceiling := ceiling * self._gangs.get(subject, 1)):
                figure = f"{rate:,.0f}" if rate < _MOST_SHOWN else f"over {_MOST_SHOWN:.0e}"
                return f"{figure} {unit}, where the hardware allows at most {ceiling:,.0f}"
        return ""

    @cached_property
    def _gangs(self) -> dict[tuple[str, str], int]:
        """The most devices that an outside program took at once, by operation and device. Each has a section."""
        by_run: defaultdict[str, int] = defaultdict(lambda: 1)
        for section in timelines.totals(self._db):
            if section.trial:
                by_run[section.run] = max(by_run[section.run], section.rank + 1)
        runs = sorted(self._db.runs(), key=lambda run: by_run[run.run])
        return {(one.name, one.device): by_run[run.run] for run in runs for one in run.operations}


@lru_cache(1024)
def _ceilings(device_id: str) -> tuple[float, float] | None:
    """The GFLOP/s and GB/s of a whole device."""
    device = parse_device(device_id)
    each = device.platform.ceilings(device.arch) if device.id == device_id and device.units else None
    return each and (device.units * each[0], device.units * each[1])


def result_marks(final: FinalSummary, choice: ContestantSummary, rivals: Iterable[ContestantSummary]) -> dict[str, str]:
    """The marks of a contestant's result, beside that of the most exact of `rivals`."""
    marks = {Mark.BAD_REFERENCE.value: final.reference_fault} if final.reference_fault else {}
    known = [(one.error_eps, one.error) for one in rivals if one.error_eps is not None and one.error is not None]
    if known and (choice.error_eps or 0) > _FAR_LESS_EXACT * max(1, min(known)[0]):
        marks[Mark.INEXACT.value] = f"its error is {choice.error:.1e}, where {min(known)[1]:.1e} is possible"
    return marks


def is_impossible(entry: Entry) -> bool:
    return Mark.IMPOSSIBLE_RATE in entry.marks


def named(entry: Entry) -> str:
    """An entry and its marks, in a line that stands alone."""
    config = f"{entry.solver} {as_text(entry.config)}".rstrip()
    return f"{entry.operation} {as_text(entry.geometry)} on {entry.device}: {'; '.join([config, *entry.mark_texts])}"


def mark_notes(entries: Iterable[Entry], marks: Iterable[Mark] = _ADVICE) -> Iterator[str]:
    """One note for each mark that the entries have, which says what to do and names the first of them."""
    marked = [entry for entry in entries if entry.marks]
    for mark in marks:
        if own := [entry for entry in marked if mark in entry.marks]:
            amount, which = ("1 entry has", "It is") if len(own) == 1 else (f"{len(own):,} entries have", "One is")
            first = f"{own[0].operation} {as_text(own[0].geometry)}: {own[0].marks[mark]}"
            yield f"{amount} {_ADVICE[mark]} {which} {first}."
