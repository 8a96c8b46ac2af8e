"""A run's own records in the perf-db, and the result that it returns."""

import contextlib
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version

from warptune.orchestrator.model.options import Options
from warptune.orchestrator.model.problem import DeviceOperation
from warptune.orchestrator.model.results import TuneResult, line_to_json
from warptune.orchestrator.output import summary
from warptune.orchestrator.output.timeline import Timeline
from warptune.orchestrator.scheduling.scheduler import Scheduler
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.writer import LONGEST_OUTAGE_S, RunWriter
from warptune.storage.queries.marks import mark_notes
from warptune.storage.queries.selection import current_operations
from warptune.tasks.core.devices import device_label
from warptune.tasks.core.errors import WarptuneError
from warptune.tasks.core.records import OperationRecord, Record, Run, RunState, Section, Trial
from warptune.tasks.spec.command import Command

_PHASES = {"setup": "set-up", "check": "check", "timing": "timing", "finals": "finals", "cooldown": "cooldown"}


class Recorder:
    """Stores a run's records: none until `begin`, so that a spec which fails its preflight makes no trial stale."""

    def __init__(
        self, db: PerfDb, options: Options, scheduler: Scheduler, started: float, on_begin: Callable[[str], None]
    ) -> None:
        self._on_begin = on_begin  # gets the run's id
        self.db, self._options, self._scheduler, self._started = db, options, scheduler, started
        self._writer: RunWriter | None = None
        self._copied = 0
        self._is_in_outage = False
        self._timeline = Timeline(scheduler.ranks, started)
        self.tuning_ended: float | None = None

    def begin(self, device_ops: Sequence[DeviceOperation]) -> None:
        """Stores the start of the run: once, or once for each model of device as it turns up."""
        if self._writer is None:
            self._writer = RunWriter(self.db)
            self._on_begin(self._writer.run_id)
        options = self._options.to_json()
        operations = tuple(device_op.record for device_op in device_ops)
        for note in _displaced(self.db, operations):
            self._scheduler.ledger.note(note)
        self.add(
            Run(
                state=RunState.STARTED,
                host=socket.gethostname(),
                version=version("warptune"),
                options={**options, "device_label": device_label()} if device_label() else options,
                operations=operations,
            )
        )

    def add(self, record: Record) -> str:
        assert self._writer is not None
        self._copied += isinstance(record, Trial) and record.copied
        return self._writer.add(record)

    def tick(self) -> None:
        """Stores the ranks' time lines as they grow, so that a killed run has them too."""
        for span in self._timeline.spans(time.monotonic()):
            self.add(span)
        self._note_outage()

    def is_awaiting_storage(self) -> bool:
        """Tries to save all that was added. True if object storage is out of reach, and may yet return."""
        if self._writer:
            self._writer.try_flush()
        self._note_outage()
        return self._is_in_outage

    def _note_outage(self) -> None:
        outage = self._writer.outage if self._writer else ""
        if outage and not self._is_in_outage:
            self._scheduler.ledger.note(f"results wait in memory for up to {LONGEST_OUTAGE_S / 60:g} minutes: {outage}")
        self._is_in_outage = bool(outage)

    def fail(self) -> TuneResult | None:
        """Saves what it can, and raises nothing that would hide why the run failed."""
        with contextlib.suppress(WarptuneError):
            return self.end(RunState.FAILED)
        return None

    def end(self, state: RunState) -> TuneResult:
        try:
            if self._writer:
                self._writer.flush()  # a disk that was full may have room again
            return self._end(state)
        except WarptuneError:
            if self._writer:  # or its threads would go on in the program that called `wt.tune`
                with contextlib.suppress(WarptuneError):
                    self._writer.close()
            raise

    def _end(self, state: RunState) -> TuneResult:
        scheduler, ledger, now = self._scheduler, self._scheduler.ledger, time.monotonic()
        if state == RunState.FINISHED and any(one.cut_short for one in scheduler.states.values()):
            state = RunState.PARTIAL
        ended = self.tuning_ended or now
        summaries = {rank: rank.summary(ended) for _, rank in sorted(scheduler.ranks.items())}
        ranks, ready = list(summaries.values()), min((rank.joined_at for rank in summaries), default=ended)
        totals = summary.global_line(ranks, ledger.measured, now - self._started, ready - self._started)
        snapshot = None
        if self._writer:
            for span in self._timeline.spans(ended, last=True):
                self.add(span)
            for rank, own in summaries.items():
                self.add(own)
                for name, seconds in rank.sections.items():
                    self.add(Section(rank=rank.number, name=name, seconds=seconds))
            counts = {"measured": ledger.measured, "reused": ledger.reused, "compiled": ledger.compiled}
            self.add(Run(state=state, host=socket.gethostname(), totals=line_to_json(totals) | counts))
            snapshot = self._writer.close()
        winners = tuple(summary.winners(self.db, scheduler.states))
        has_programs = any(isinstance(b.solver, Command) for plan in scheduler.plans for b in plan.device_op.builds)
        programs = tuple(summary.breakdowns(self.db, (winner.entry for winner in winners))) if has_programs else ()
        for message in (*self.db.damage, *mark_notes(winner.entry for winner in winners)):
            ledger.note(message)
        saved = time.monotonic()
        profile = {
            "start-up": totals.setup_s,
            **self._tuning_profile(ended - ready),
            "shutdown": now - ended,
            "storage": saved - now,
        }
        return TuneResult(
            state=state,
            db=str(self._options.db),
            snapshot=snapshot,
            measured=ledger.measured,
            reused=ledger.reused,
            copied=self._copied,
            compiled=ledger.compiled,
            cached=ledger.cached,
            winners=winners,
            programs=programs,
            unsolved=tuple(summary.unsolved(scheduler.states.values(), winners)),
            failures=ledger.failure_groups(),
            ranks=tuple(summary.rank_line(own, dict(rank.sections)) for rank, own in summaries.items()),
            totals=summary.global_line(ranks, ledger.measured, saved - self._started, totals.setup_s),
            profile=profile,
            notes=tuple(ledger.notes),
            retryable=state in (RunState.INTERRUPTED, RunState.PARTIAL),
        )

    def _tuning_profile(self, tuning_s: float) -> dict[str, float]:
        """The mean rank's seconds by phase. Compiling counts only where a rank waited for it."""
        ranks, ledger = self._scheduler.ranks.values(), self._scheduler.ledger
        totals: Counter[str] = Counter()
        for rank in ranks:
            totals.update(rank.sections)
        busy = {
            phase: totals[name] / max(1, len(ranks))
            for name, phase in _PHASES.items()
            if totals[name] or name != "cooldown"
        }
        idle_s = max(0.0, tuning_s - sum(busy.values()))
        cached_s = min(idle_s, ledger.cache_s)
        built_s = min(idle_s - cached_s, ledger.compile_wait_s)
        return {"compile (built)": built_s, "compile (cached)": cached_s, **busy, "idle": idle_s - built_s - cached_s}


def _displaced(db: PerfDb, records: Sequence[OperationRecord]) -> Iterator[str]:
    """Notes on stored solvers that this spec lacks, as when two specs give their operations one name."""
    known = current_operations(db)
    for record in records:
        before = known.get((record.name, record.device))
        if lost := before and [solver for solver in before.builds if solver not in record.solvers]:
            yield (
                f"{record.name}: the perf-db has results of {', '.join(lost)}, which this spec lacks. They are kept, "
                "but not selected until their own spec is tuned again. Two operations of one name need two perf-dbs."
            )
