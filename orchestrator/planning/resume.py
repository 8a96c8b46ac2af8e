"""Recalls what the db already knows: a problem's own trials and finals, and hints that may steer its search."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from warptune.orchestrator.model.problem import DeviceOperation, Problem
from warptune.orchestrator.model.recalled import RecalledFinals, RecalledTrials
from warptune.orchestrator.scheduling.state import SearchState
from warptune.orchestrator.search.protocol import Candidate, Hint
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.formats.kernel_tuner.reader import KERNEL_TUNER
from warptune.storage.queries.history import History, PastTrial
from warptune.storage.queries.selection import Contest, Selection, Verdict, current_operations, last_finals
from warptune.tasks.core.devices import parse_device
from warptune.tasks.core.records import OperationRecord, Run, RunState, Status
from warptune.tasks.core.values import Scalar, distance, from_key

_RUNS_WITHOUT_MEMORY = 3  # in a row, after which a config is not tried again

_MOST_HINTS = 100_000
_MOST_DEVICES = 3


def unfinished_retunes(runs: Sequence[Run], operation: str) -> set[str]:
    """The latest runs of `operation`, as far back as each was a --retune that did not finish."""
    finished = {run.run for run in runs if run.state in (RunState.FINISHED, RunState.PARTIAL)}
    chain = set()
    for run in reversed(runs):
        if any(record.name == operation for record in run.operations):
            if run.run in finished or not run.options.get("retune"):
                break
            chain.add(run.run)
    return chain


def recall_trials(
    state: SearchState, past: Sequence[PastTrial], timeout_s: float, only_runs: Collection[str] | None
) -> RecalledTrials:
    """Sorts out a problem's trials, given oldest first. Outside `only_runs`, only wrong results count."""
    problem, device_op = state.problem, state.device_op
    builds = {build.name: (position, build) for position, build in enumerate(device_op.builds)}
    latest: dict[Candidate, PastTrial] = {}
    stale: list[PastTrial] = []
    barred: dict[Candidate, str] = {}  # with their executables
    short_runs: defaultdict[Candidate, set[str]] = defaultdict(set)  # in which it lacked memory, since it last had some
    # Under --max-error, such a run's results say too little: an inexact leader may even have cut the others short.
    unmeasured = {trial.run for trial in past if trial.status == Status.OK and trial.error is None}
    for trial in past:
        position, build = builds.get(trial.solver, (0, None))
        config = build.space.index_of_key(trial.config) if build and build.id == trial.build else None
        if config is not None and trial.status == Status.WRONG_RESULT:
            barred[Candidate(position, config)] = trial.executable
        if only_runs is not None and trial.run not in only_runs:
            continue
        if device_op.max_error is not None and trial.run in unmeasured and trial.status in (Status.OK, Status.TOO_SLOW):
            continue
        if trial.status == Status.TIMEOUT and (trial.timeout_s or 0) < timeout_s:
            continue
        if config is not None:
            latest[candidate := Candidate(position, config)] = trial
            if trial.status == Status.OUT_OF_MEMORY:
                short_runs[candidate].add(trial.run)
            elif short_runs:
                short_runs.pop(candidate, None)
        elif trial.status != Status.OUT_OF_MEMORY:
            stale.append(trial)

    lacked_memory = {
        candidate: len(runs)
        for candidate, runs in short_runs.items()
        if (candidate.solver < device_op.chosen or candidate in state.finals.incumbents) and problem.is_valid(candidate)
    }
    retries = [candidate for candidate, runs in lacked_memory.items() if runs < _RUNS_WITHOUT_MEMORY]
    for candidate in retries:
        del latest[candidate]
    # A solver of which nothing compiled is tried again: what it lacked, such as a library, may be there now.
    compiling = {trial.solver for trial in latest.values() if trial.status != Status.COMPILE_ERROR}
    stale += [latest.pop(candidate) for candidate, trial in list(latest.items()) if trial.solver not in compiling]
    wrong = [trial for trial in stale if trial.status == Status.WRONG_RESULT]  # last, so that they stick
    return RecalledTrials(
        results={candidate: _checked(trial) for candidate, trial in latest.items() if problem.is_valid(candidate)},
        by_executable={trial.executable: trial for trial in (*stale, *latest.values(), *wrong) if trial.executable},
        barred=barred,
        barred_executables=set(barred.values()) - {""},
        refused={(trial.solver, trial.config) for trial in stale if trial.status == Status.COMPILE_ERROR},
        before_edit=_tried_before_edit(state, stale),
        retries=retries,
        too_large=lacked_memory.keys() - retries,
    )


def _checked(trial: PastTrial) -> PastTrial:
    is_usable = trial.status == Status.OK and trial.score is not None and 0 < trial.score < math.inf
    return trial if is_usable else trial._replace(time_us=None)


def _tried_before_edit(state: SearchState, stale: Sequence[PastTrial]) -> list[Candidate]:
    problem, device_op, finals = state.problem, state.device_op, state.finals.usable
    same_search = problem.search_mark.partition(".")[0] + "."
    if state.plan.ignores_results or not (
        problem.search_mark and any(f.search.startswith(same_search) for f in finals)
    ):
        return []
    before = {one.solver: one.build for one in stale} | {one.solver: one.build for one in finals[-1].contestants}
    candidates = (device_op.candidate(one.solver, one.config) for one in stale if one.build == before[one.solver])
    return [c for c in candidates if c and c.solver < device_op.chosen and problem.is_valid(c)]


class EarlierFinals:
    """The db's finals of one operation on one device."""

    def __init__(self, db: PerfDb | None, record: OperationRecord) -> None:
        self._record = record
        self._selection = Selection(db, [record]) if db else None
        self._last = last_finals(db) if db else {}

    def has_any(self, problem: Problem) -> bool:
        return self._contest(problem) in self._last

    def other_objectives(self) -> set[str]:
        held = self._selection.objectives if self._selection else {}
        return held.get((self._record.name, self._record.device), set()) - {self._record.objective}

    def recall(self, problem: Problem, only_runs: Collection[str] | None) -> RecalledFinals:
        """A problem's finals. If one closed this very search, its trials need not even be read."""
        if self._selection is None or not self.has_any(problem):
            return RecalledFinals()
        device_op = problem.device_op
        verdicts = [one for one in self._selection.verdicts(self._contest(problem)) if _can_meet(device_op, one)]
        standing = [verdict.final.record() for verdict in verdicts]
        finals = [*standing, self._last[self._contest(problem)].record()]
        usable = [final for final in finals if only_runs is None or final.run in only_runs]
        # A stale winner is an incumbent too: after an edit, its config is the first to try.
        winners = [final.contestants[final.winner] for final in standing or finals]
        holders = [(one.solver, one.config) for one in winners]
        holders += [(one.choice.solver, one.choice.config) for one in verdicts if one.choice]  # where a winner fell
        incumbents = [
            candidate
            for candidate in dict.fromkeys(itertools.starmap(device_op.candidate, holders))
            if candidate and problem.is_valid(candidate) and (standing or candidate.solver < device_op.chosen)
        ]
        if len(standing) == 1 and verdicts[0].upheld and standing[0] in usable and incumbents:
            mark, _, trials = standing[0].search.partition(":")
            if problem.is_closed_by(mark) and trials.isdigit() and problem.has_work_of(standing[0]):
                return RecalledFinals(standing, incumbents, usable, closed_after=int(trials))
        return RecalledFinals(standing, incumbents, usable)

    def _contest(self, problem: Problem) -> Contest:
        return Contest(self._record.name, self._record.device, problem.key, self._record.cache, self._record.objective)


def _can_meet(device_op: DeviceOperation, verdict: Verdict) -> bool:
    """Whether a win can be defended here. If its solver cannot be built, it is neither superseded nor withdrawn."""
    holder = (verdict.choice or verdict.winner).solver
    is_offered = any(one.name == holder and one.runs_on(device_op.device.kind) for one in device_op.operation.solvers)
    return verdict.final.checked and (holder in device_op.record.builds or not is_offered)


def hints_for(device_op: DeviceOperation, db: PerfDb, own: History | None, recalled: Collection[str]) -> list[Hint]:
    """Hints from the db, less the current trials of the geometries that are `recalled` from its `own` history.

    They come from other geometries, builds and devices, and from Kernel Tuner's caches.
    """
    record, hints = device_op.record, list[Hint]()
    others = [
        other
        for (name, device), other in current_operations(db).items()
        if name == record.name and device != record.device and not parse_device(device).platform.is_emulated
    ]
    others = [other for other in others if other.builds.keys() & record.builds.keys()][:_MOST_DEVICES]
    for source in (record, *others):
        history = own if source is record else None
        history = history or History(db, source.name, source.device, source.cache, record.objective)
        for key in _nearest_first(device_op, history):
            hints += _of_geometry(device_op, history, key, "" if source is record else source.device, key in recalled)
            if len(hints) >= _MOST_HINTS:
                return hints
    return [*hints, *itertools.islice(_from_caches(device_op, db), _MOST_HINTS - len(hints))]


def _from_caches(device_op: DeviceOperation, db: PerfDb) -> Iterator[Hint]:
    """Hints from Kernel Tuner's caches. They name no solver, so a result counts for each that has its config."""
    record = device_op.record
    for (name, device), source in current_operations(db).items():
        if name == record.name and KERNEL_TUNER in source.builds and device_op.problems:
            history = History(db, name, device, source.cache, record.objective)
            for key in history.geometries():
                geometry = _as_geometry(device_op, str(from_key(key).get("problem_size")))
                for trial, solver in itertools.product(history.past(key), range(device_op.chosen)):
                    config = device_op.builds[solver].space.index_of_key(trial.config)
                    if trial.solver == KERNEL_TUNER and config is not None:
                        yield Hint(geometry, Candidate(solver, config), trial.score, f"{device}{KERNEL_TUNER}")


def _as_geometry(device_op: DeviceOperation, problem_size: str) -> dict[str, Scalar]:
    """The geometry of a cache: its sizes fill the whole-number fields that have no default."""
    names = [name for name, field in device_op.record.fields.items() if field.type is int and field.default is None]
    sizes = zip(names, problem_size.split("x"), strict=False)
    given = {name: int(size) for name, size in sizes if re.fullmatch("[0-9]{1,18}", size)}
    return {**device_op.problems[0].geometry, **given}


def _of_geometry(
    device_op: DeviceOperation, history: History, key: str, other_device: str, is_ours: bool
) -> Iterator[Hint]:
    geometry = from_key(key)
    for trial in reversed(history.past(key)):  # the newest of a config is the one that counts
        candidate = device_op.candidate(trial.solver, trial.config)
        if candidate and candidate.solver < device_op.chosen:
            is_current = not other_device and trial.build == device_op.builds[candidate.solver].id
            if not (is_current and is_ours):
                yield Hint(geometry, candidate, trial.score, "" if is_current else f"{other_device}{trial.build}")


def _nearest_first(device_op: DeviceOperation, history: History) -> list[str]:
    """The history's geometries by distance from a sample of the run's, for when there are too many hints."""
    ours = [problem.geometry for problem in device_op.problems[:: max(1, len(device_op.problems) // 16)]]

    def nearest(key: str) -> float:
        theirs = from_key(key)
        return min((distance(one, theirs) for one in ours), default=0.0)

    return sorted(history.geometries(), key=nearest)
