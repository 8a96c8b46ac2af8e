"""Who takes part in a geometry's final, whether one is needed, and the record that it leaves."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from warptune.orchestrator.scheduling.state import SearchState, Task
from warptune.orchestrator.search.protocol import Candidate
from warptune.tasks.core.records import Contestant, Final, Status
from warptune.tasks.runner.audit import UNSEEN_MARGIN
from warptune.tasks.runner.finals import pick_winner, relative_noise, speedup
from warptune.tasks.runner.messages import CHARGED, Outcome
from warptune.tasks.spec.solvers import Python, Solver

_LEADERS_WHEN_PRESSED, _FEWEST_LEADERS = 2, 3
_CALLS_PER_LEADER = 20  # about what a final's rounds, restores and checks cost for each


def finalists(state: SearchState, is_pressed: bool = False, runners_up: bool = True) -> list[Candidate]:
    """The previous winners, the defaults, the leaders, and the best baseline and tuned config, however far behind."""
    working = sorted(state.working())
    if not working:
        return []
    platform = state.device_op.device.platform
    most, margin = platform.finalists, platform.finalist_margin
    works = {candidate for _, candidate in working}
    required = [candidate for candidate in (*state.finals.incumbents, *state.problem.defaults) if candidate in works]
    if state.device_op.is_retiming and not state.has_overturned:
        return _distinct(state, required)
    close = [candidate for score, candidate in working if score <= margin * working[0][0]]
    leader_s = _CALLS_PER_LEADER * (state.results[close[0]].time_us or 1.0) / 1e6
    most = min(most, max(_FEWEST_LEADERS, int(state.plan.effort.cheap_s / leader_s)))
    leaders = _distinct(state, close)[: _LEADERS_WHEN_PRESSED if is_pressed else most] if runners_up else close[:1]
    best_of_kind = {is_baseline(state.device_op.builds[c.solver].solver): c for _, c in reversed(working)}
    return _distinct(state, [*required, *leaders, *best_of_kind.values()])


def incumbent_jobs(state: SearchState, tasks: Iterable[Task]) -> tuple[int, ...]:
    """The jobs of a final that stay in a tie, as `decide` will have it."""
    return tuple(_incumbents(state, {state.results[task.candidate].executable: task.id for task in tasks}))


def is_exposed(state: SearchState, candidate: Candidate, outcome: Outcome) -> bool:
    """Whether a finalist owes its place to a time on inputs that it had seen, as one that a db recalls may be."""
    claimed_us = state.results[candidate].time_us or 0
    return outcome.detail.startswith(CHARGED) and (outcome.time_us or 0) > UNSEEN_MARGIN * claimed_us


def is_baseline(solver: Solver) -> bool:
    """Whether a solver is somebody else's code, for tuned kernels to be compared with."""
    return solver.name == "library" or (isinstance(solver, Python) and not solver.params)


def is_settled(state: SearchState, wanted: Sequence[Candidate]) -> bool:
    """Whether the db's one standing final has already compared all of `wanted`, as they are built today."""
    standing, builds = state.finals.standing, state.device_op.builds
    if len(standing) != 1 or (final := standing[0]) not in state.finals.usable or not state.problem.has_work_of(final):
        return False
    if state.plan.stops_itself and _mark(state) not in ("", final.search) and not state.has_tried_all:
        return False  # only a final can tell the next run that this search has ended
    if final.max_error != state.max_error:
        return False  # rules are published under the standing final's limit
    default = None if final.default is None else final.contestants[final.default]
    for candidate in state.problem.defaults[:1]:
        is_same_solver = default is not None and default.solver == builds[candidate.solver].name
        if default and is_same_solver and default.executable != state.results[candidate].executable:
            return False  # the spec has another default now
    if _had_these_results(state, final):  # runners-up that it left out, by an earlier release's limits, are no news
        wanted = finalists(state, runners_up=False)
    met = {one.executable for one in final.contestants if any(one.build == build.id for build in builds)}
    winner = final.contestants[final.winner]
    return state.device_op.candidate(winner.solver, winner.config) in wanted and _executables(state, wanted) <= met


def carried_over(state: SearchState, wanted: Sequence[Candidate]) -> Final | None:
    """The last final under today's builds, if it timed the very binaries of `wanted`, as after a comment's edit."""
    if not state.finals.usable or len(state.finals.standing) > 1:
        return None
    last = state.finals.usable[-1]
    met = {one.executable: one for one in last.contestants if state.admits(one.error)}
    if not _executables(state, wanted) <= met.keys():
        return None
    timed = {candidate: met[state.results[candidate].executable] for candidate in wanted}
    final = decide(state, timed)
    if final.contestants[final.winner].executable != last.contestants[last.winner].executable:
        return None  # only a winner is sure to have been audited
    return replace(
        final,
        rank=last.rank,
        host=last.host,
        reference_fault=last.reference_fault,
        throttle=last.throttle,
    )


def withdrawal(state: SearchState) -> Final | None:
    """A final that supersedes and selects nothing, for a geometry on which nothing works or is allowed any more."""
    if not any(final.contestants[final.winner].time_us for final in state.finals.standing):
        return None
    first = state.finals.standing[0]
    void = replace(first.contestants[first.winner], time_us=0.0, samples_us=(), executable="")
    ids = tuple(final.id for final in state.finals.standing)
    return replace(first, contestants=(void,), winner=0, default=None, supersedes=ids, search="", rank=None, host="")


def decide(state: SearchState, timed: Mapping[Candidate, Outcome | Contestant]) -> Final:
    """The record of a final, from its contestants' paired samples."""
    device_op, scores = state.device_op, [own.samples_uj or own.samples_us for own in timed.values()]
    places = {state.results[candidate].executable: place for place, candidate in enumerate(timed)}
    default = _numbers(state, state.problem.defaults[:1], places)
    winner = pick_winner(scores, _incumbents(state, places))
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
                executable=state.results[candidate].executable,
                time_us=statistics.median(best.samples_us) * gain.ratio,  # so that drift between rounds cancels
                samples_us=own.samples_us,
                energy_uj=statistics.median(best.samples_uj) * lead.ratio if best.samples_uj else None,
                samples_uj=own.samples_uj,
                error=own.error,
                error_eps=own.error_eps,
                speedup=gain.ratio,
                speedup_low=gain.low,
                speedup_high=gain.high,
                tied=place != winner and lead.is_tie,
            )
        )
    reasons = {reason for own in timed.values() if isinstance(own, Outcome) for reason in own.throttle.split(",")}
    weight, valid_configs = _scope(state)
    return Final(
        operation=device_op.operation.name,
        device=device_op.device.id,
        geometry=state.problem.key,
        cache=device_op.record.cache,
        objective=device_op.record.objective,
        contestants=tuple(contestants),
        winner=winner,
        default=default[0] if default else None,
        noise=relative_noise(scores[winner]),
        flops=state.problem.work.flops,
        bytes=state.problem.work.bytes,
        points=state.problem.work.points,
        reference_fault=best.reference_fault if isinstance(best, Outcome) else "",
        max_error=state.max_error,
        throttle=",".join(sorted(reasons - {""})),
        search=_mark(state),
        weight=weight,
        valid_configs=valid_configs,
        supersedes=tuple(final.id for final in state.finals.standing),
    )


def _had_these_results(state: SearchState, final: Final) -> bool:
    """Whether this run has measured nothing, and the final's mark names the same builds and number of trials."""
    theirs, ours = (mark.partition(".")[2] for mark in (final.search, _mark(state)))
    return bool(ours) and ours == theirs and state.results.keys() <= state.past.results.keys()


def _scope(state: SearchState) -> tuple[float, int]:
    """A final's `weight` and `valid_configs`. `bench` reads no shapes, and keeps those of the standing final."""
    device_op = state.device_op
    if device_op.is_retiming:
        return next(((final.weight, final.valid_configs) for final in state.finals.standing), (1.0, 0))
    is_whole = state.problem.part.parts == 1 and device_op.chosen == len(device_op.builds)
    return state.problem.weight, state.valid_configs if is_whole else 0


def _mark(state: SearchState) -> str:
    """The value of `Final.search`: what was searched, and in how many trials. Empty if it is not complete."""
    if any(r.status == Status.OUT_OF_MEMORY and c not in state.past.too_large for c, r in state.results.items()):
        return ""
    if state.device_op.is_retiming:
        return next((final.search for final in state.finals.standing), "")
    tried = {candidate.solver for candidate in state.results}
    compiled = {c.solver for c, result in state.results.items() if result.status != Status.COMPILE_ERROR}
    is_complete = state.problem.search_mark and not state.cut_short and compiled == tried
    return f"{state.problem.search_mark}:{state.spent}" if is_complete else ""


def _incumbents(state: SearchState, numbers: Mapping[str, int]) -> list[int]:
    return _numbers(state, [*state.finals.incumbents, *state.problem.defaults[:1]], numbers)


def _numbers(state: SearchState, candidates: Sequence[Candidate], numbers: Mapping[str, int]) -> list[int]:
    """What `numbers` has for the candidates' executables, in their order."""
    executables = (state.results[candidate].executable for candidate in candidates if candidate in state.results)
    return [numbers[executable] for executable in executables if executable in numbers]


def _executables(state: SearchState, candidates: Sequence[Candidate]) -> set[str]:
    return {state.results[candidate].executable for candidate in candidates}


def _distinct(state: SearchState, candidates: Sequence[Candidate]) -> list[Candidate]:
    """The first candidate of each executable."""
    first: dict[str, Candidate] = {}
    for candidate in candidates:
        first.setdefault(state.results[candidate].executable, candidate)
    return list(first.values())
