"""What a run would measure and compile, for --dry-run and --compile-only."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

from warptune.orchestrator.model.problem import DeviceOperation, Problem
from warptune.orchestrator.model.results import PlanLine
from warptune.orchestrator.scheduling.commands import Compile
from warptune.orchestrator.scheduling.stages import nothing_works
from warptune.orchestrator.scheduling.state import Phase, SearchPlan, SearchState
from warptune.orchestrator.search.protocol import Candidate, Strategy
from warptune.orchestrator.search.sampling import Exhaustive, Random
from warptune.tasks.builder.builds import Build
from warptune.tasks.core.errors import OptionError
from warptune.tasks.spec.space import space_of

MOST_LISTED = 10_000_000
_MOST_ASKED = 50_000  # calls of a solver's `valid`


def plan_lines(plans: Sequence[SearchPlan]) -> Iterator[PlanLine]:
    """What each solver would do. A model's picks cannot be known ahead, so they count as so many random ones."""
    for plan in plans:
        device_op, trials = plan.device_op, Counter[int]()
        strategy = plan.strategy if plan.ignores_results else Random(plan.search)
        for state in plan.states:
            most = state.problem.budget if plan.ignores_results else state.planned
            trials.update(candidate.solver for candidate in _remaining(state, strategy, most, "--dry-run"))
        line = partial(PlanLine, operation=device_op.record.name, device=device_op.record.device)
        for position, build in enumerate(device_op.builds[: device_op.chosen]):
            yield line(
                solver=build.name,
                space=build.space.count,
                geometries=sum(position in problem.solvers for problem in device_op.problems),
                trials=trials[position],
                skipped=_skipped(device_op, build),
                invalid=_invalid(build, [problem for problem in device_op.problems if position in problem.solvers]),
            )
        for solver in device_op.operation.solvers:
            if all(solver is not build.solver for build in device_op.builds[: device_op.chosen]):
                needed = next((platform.noun for platform in solver.platforms()), "another platform")
                reason = "--solver leaves it out" if solver.runs_on(device_op.device.kind) else f"it needs {needed}"
                skipped = {reason: len(device_op.problems)}
                yield line(solver=solver.name, space=space_of(solver).count, geometries=0, trials=0, skipped=skipped)


def _skipped(device_op: DeviceOperation, build: Build) -> dict[str, int]:
    reasons = Counter(build.solver.refusal(device_op.device, problem.g) for problem in device_op.problems)
    return {reason: number for reason, number in reasons.most_common() if reason}


def _invalid(build: Build, problems: Sequence[Problem]) -> dict[str, float]:
    """The share of a solver's configs that `valid` refuses, by reason. From a sample, where there are many."""
    if build.solver.valid is None or not problems:
        return {}
    problems = problems if build.constraint.reads_geometry else problems[:1]
    configs = list(islice(build.space.shuffled("reasons"), max(1, _MOST_ASKED // len(problems))))
    reasons = Counter(
        build.solver.refusal(build.device, problem.g, build.space.values(config))
        for problem in problems
        for config in configs
    )
    return {reason: number / reasons.total() for reason, number in reasons.most_common() if reason}


def compile_requests(state: SearchState) -> list[Compile]:
    """The binaries that a problem still needs. A model may pick any valid config, so it needs them all."""
    problem, device_op, plan = state.problem, state.device_op, state.plan
    strategy = plan.strategy if plan.ignores_results else Exhaustive(plan.search)
    most = problem.budget if plan.ignores_results else None
    return [
        Compile(device_op.builds[solver], problem.defines[solver], config)
        for solver, config in _remaining(state, strategy, most, "--compile-only")
        if device_op.builds[solver].is_compiled
    ]


def _remaining(state: SearchState, strategy: Strategy, most: int | None, flag: str) -> list[Candidate]:
    """The candidates that a run would still measure. Ends the problem."""
    problem = state.problem
    listed = sum(problem.device_op.builds[solver].space.count for solver in problem.solvers)
    if min(listed, most or listed) > MOST_LISTED:
        raise OptionError(
            f"{flag} lists up to {MOST_LISTED:,} configs, and {problem.text} has {listed:,}. "
            "Give --strategy random and a --budget."
        )
    while state.phase == Phase.SEARCHING and (room := (most or listed) - state.spent - len(state.pending)) > 0:
        if not (candidates := strategy.ask(state.view, room)):
            break
        state.propose(candidates)
    remaining = list(state.pending)
    if not state.has_ended:
        state.end(None if remaining or state.results or state.finals.standing else nothing_works(state))
    return remaining
