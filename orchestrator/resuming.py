"""Gives a problem what the db already knows of it."""

import math
from collections.abc import Collection, Sequence

from warptune.orchestrator.problem import Problem, Result
from warptune.orchestrator.search.protocol import Candidate
from warptune.storage.history import PastTrial
from warptune.tasks.records import Final, Run, RunState, Status


def unfinished_retunes(runs: Sequence[Run], operation: str) -> set[str]:
    """The latest runs of `operation`, as far back as each was a --retune that did not finish."""
    finished = {run.run for run in runs if run.state == RunState.FINISHED}
    chain = set()
    for run in reversed(runs):
        if any(record.name == operation for record in run.operations):
            if run.run in finished or not run.options.get("retune"):
                break
            chain.add(run.run)
    return chain


def recall_trials(
    problem: Problem, past: Sequence[PastTrial], timeout_s: float, only_runs: Collection[str] | None
) -> None:
    """`past` is oldest first. With `only_runs`, other runs' trials count only if they were wrong."""
    target = problem.target
    builds = {build.name: (position, build) for position, build in enumerate(target.builds)}
    latest: dict[Candidate, PastTrial] = {}
    stale: list[PastTrial] = []
    for trial in past:
        position, build = builds.get(trial.solver, (0, None))
        config = build.space.index_of_key(trial.config) if build and build.id == trial.build else None
        if config is not None and trial.status == Status.WRONG_RESULT:
            problem.barred.add(Candidate(position, config))
        if only_runs is not None and trial.run not in only_runs:
            continue
        if trial.status == Status.TIMEOUT and (trial.timeout_s or 0) < timeout_s:
            continue
        if config is None:
            stale.append(trial)
        else:
            latest[Candidate(position, config)] = trial

    # A solver of which nothing compiled is tried again: what it lacked, such as a library, may be there now.
    compiling = {trial.solver for trial in latest.values() if trial.status != Status.COMPILE_ERROR}
    stale += [latest.pop(candidate) for candidate, trial in list(latest.items()) if trial.solver not in compiling]
    for candidate, trial in latest.items():
        if problem.is_valid(candidate):
            usable = trial.status == Status.OK and trial.time_us is not None and 0 < trial.time_us < math.inf
            problem.accept(candidate, Result(trial.status, trial.time_us if usable else None, trial.executable))
    problem.refused_before = {(trial.solver, trial.config) for trial in stale if trial.status == Status.COMPILE_ERROR}
    wrong = [trial for trial in stale if trial.status == Status.WRONG_RESULT]  # last, so that they stick
    problem.known = {trial.executable: trial for trial in (*stale, *latest.values(), *wrong) if trial.executable}


def recall_finals(
    problem: Problem, standing: Sequence[Final], last: Final | None, only_runs: Collection[str] | None
) -> None:
    """A stale winner is an incumbent too: after an edit, its config is the first to try."""
    problem.standing = standing
    problem.finals = [final for final in (*standing, last) if final and (only_runs is None or final.run in only_runs)]
    winners = (final.contestants[final.winner] for final in standing or filter(None, [last]))
    candidates = (problem.target.candidate(winner.solver, winner.config) for winner in winners)
    problem.incumbents = [
        candidate
        for candidate in dict.fromkeys(candidates)
        if candidate and problem.is_valid(candidate) and (standing or candidate.solver < problem.target.chosen)
    ]
