"""Who takes part in a geometry's final, whether one is needed, and the record that it leaves."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

from warptune.orchestrator.problem import Problem
from warptune.orchestrator.search.protocol import Candidate
from warptune.tasks.messages import Outcome
from warptune.tasks.records import Contestant, Final, Status
from warptune.tasks.solvers import Python, Solver
from warptune.tasks.verdict import pick_winner, relative_noise, speedup

# How many leaders, and how far behind the first they may be. A CPU's search times are noisier.
_LEADERS = {"cuda": (6, 1.1), "cpu": (8, 1.3)}
_LEADERS_WHEN_PRESSED = 2


def finalists(problem: Problem, is_pressed: bool = False) -> list[Candidate]:
    """The previous winners, the defaults, the leaders, and the best baseline and tuned config, however far behind."""
    working = sorted(problem.working())
    if not working:
        return []
    most, margin = _LEADERS[problem.device_op.device.kind]
    works = {candidate for _, candidate in working}
    required = [candidate for candidate in (*problem.incumbents, *problem.defaults) if candidate in works]
    if problem.device_op.is_retiming:
        return _distinct(problem, required)
    close = [candidate for score, candidate in working if score <= margin * working[0][0]]
    leaders = _distinct(problem, close)[: _LEADERS_WHEN_PRESSED if is_pressed else most]
    best_of_kind = {is_baseline(problem.device_op.builds[c.solver].solver): c for _, c in reversed(working)}
    return _distinct(problem, [*required, *leaders, *best_of_kind.values()])


def is_baseline(solver: Solver) -> bool:
    """Whether it is somebody else's code, for tuned kernels to be compared with."""
    return solver.name == "library" or (isinstance(solver, Python) and not solver.params)


def is_settled(problem: Problem, wanted: Sequence[Candidate]) -> bool:
    """Whether the db's one standing final has already compared all of `wanted`, as they are built today."""
    if len(problem.standing) != 1 or problem.standing[0] not in problem.finals:
        return False
    final, builds = problem.standing[0], problem.device_op.builds
    if problem.device_op.stops_itself and _mark(problem) not in ("", final.search):
        return False  # only a final can tell the next run that this search has ended
    default = None if final.default is None else final.contestants[final.default]
    for candidate in problem.defaults[:1]:
        is_same_solver = default is not None and default.solver == builds[candidate.solver].name
        if default and is_same_solver and default.executable != problem.results[candidate].executable:
            return False  # the spec has another default now
    met = {one.executable for one in final.contestants if any(one.build == build.id for build in builds)}
    winner = final.contestants[final.winner]
    return problem.device_op.candidate(winner.solver, winner.config) in wanted and _executables(problem, wanted) <= met


def carried_over(problem: Problem, wanted: Sequence[Candidate]) -> Final | None:
    """The last final under today's builds, if it timed the very binaries of `wanted`, as after a comment's edit."""
    if not problem.finals or len(problem.standing) > 1:
        return None
    last = problem.finals[-1]
    met = {one.executable: one for one in last.contestants}
    if not _executables(problem, wanted) <= met.keys():
        return None
    timed = {candidate: met[problem.results[candidate].executable] for candidate in wanted}
    return replace(decide(problem, timed), rank=last.rank, host=last.host)


def withdrawal(problem: Problem) -> Final | None:
    """For a geometry on which nothing works or is allowed any more: a final that supersedes, and selects nothing."""
    if not any(final.contestants[final.winner].time_us for final in problem.standing):
        return None
    first = problem.standing[0]
    void = replace(first.contestants[first.winner], time_us=0.0, samples_us=(), executable="")
    ids = tuple(final.id for final in problem.standing)
    return replace(first, contestants=(void,), winner=0, default=None, supersedes=ids, search="", rank=None, host="")


def decide(problem: Problem, timed: Mapping[Candidate, Outcome | Contestant]) -> Final:
    device_op, scores = problem.device_op, [own.samples_uj or own.samples_us for own in timed.values()]
    places = {problem.results[candidate].executable: place for place, candidate in enumerate(timed)}

    def place_of(candidates: Sequence[Candidate]) -> list[int]:
        executables = (
            problem.results[candidate].executable for candidate in candidates if candidate in problem.results
        )
        return [places[executable] for executable in executables if executable in places]

    default = place_of(problem.defaults[:1])
    winner = pick_winner(scores, [*place_of(problem.incumbents), *default])
    best = list(timed.values())[winner]
    contestants = []
    for place, (candidate, own) in enumerate(timed.items()):
        build, gain = device_op.builds[candidate.solver], speedup(best.samples_us, own.samples_us)
        lead = speedup(scores[winner], scores[place])
        contestants.append(
            Contestant(
                solver=build.name,
                build=build.id,
                config=build.space.key(candidate.config),
                executable=problem.results[candidate].executable,
                time_us=statistics.median(best.samples_us) * gain.ratio,  # so that drift between rounds cancels
                samples_us=own.samples_us,
                energy_uj=statistics.median(best.samples_uj) * lead.ratio if best.samples_uj else None,
                samples_uj=own.samples_uj,
                speedup=gain.ratio,
                speedup_low=gain.low,
                speedup_high=gain.high,
                tied=place != winner and lead.is_tie,
            )
        )
    return Final(
        operation=device_op.operation.name,
        device=device_op.device.id,
        geometry=problem.key,
        cache=device_op.record.cache,
        objective=device_op.record.objective,
        contestants=tuple(contestants),
        winner=winner,
        default=default[0] if default else None,
        noise=relative_noise(scores[winner]),
        flops=problem.work.flops,
        bytes=problem.work.bytes,
        points=problem.work.points,
        search=_mark(problem),
        supersedes=tuple(final.id for final in problem.standing),
    )


def _mark(problem: Problem) -> str:
    """For `Final.search`: what was searched, and in how many trials. Empty if the next run should look again."""
    if any(r.status == Status.OUT_OF_MEMORY and problem.is_worth_retrying(c) for c, r in problem.results.items()):
        return ""
    if problem.device_op.is_retiming:
        return next((final.search for final in problem.standing), "")
    tried = {candidate.solver for candidate in problem.results}
    compiled = {
        candidate.solver for candidate, result in problem.results.items() if result.status != Status.COMPILE_ERROR
    }
    is_complete = problem.search_mark and not problem.cut_short and compiled == tried
    return f"{problem.search_mark}:{problem.spent}" if is_complete else ""


def _executables(problem: Problem, candidates: Sequence[Candidate]) -> set[str]:
    return {problem.results[candidate].executable for candidate in candidates}


def _distinct(problem: Problem, candidates: Sequence[Candidate]) -> list[Candidate]:
    """The first of each executable."""
    first: dict[str, Candidate] = {}
    for candidate in candidates:
        first.setdefault(problem.results[candidate].executable, candidate)
    return list(first.values())
