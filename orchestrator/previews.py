"""What a run would measure and compile, for --dry-run and --compile-only."""

from collections import Counter
from collections.abc import Iterator, Sequence

from warptune.orchestrator.commands import Compile
from warptune.orchestrator.problem import Problem, Target
from warptune.orchestrator.results import PlanLine
from warptune.orchestrator.search.blind import Exhaustive, Random
from warptune.orchestrator.search.protocol import Candidate, Strategy
from warptune.tasks.compilers.jobs import CompileJob
from warptune.tasks.errors import OptionError

MOST_LISTED = 10_000_000


def plan_lines(targets: Sequence[Target]) -> Iterator[PlanLine]:
    """A model's picks cannot be known ahead, so they count as so many random ones."""
    for target in targets:
        trials: Counter[int] = Counter()
        strategy = target.strategy if target.is_blind else Random(target.search)
        for problem in target.problems:
            most = problem.budget if target.is_blind else problem.planned
            trials.update(candidate.solver for candidate in _remaining(problem, strategy, most, "--dry-run"))
        for position, build in enumerate(target.builds[: target.chosen]):
            yield PlanLine(
                operation=target.record.name,
                device=target.record.device,
                solver=build.name,
                space=build.space.size,
                geometries=sum(position in problem.solvers for problem in target.problems),
                trials=trials[position],
            )


def compile_jobs(targets: Sequence[Target]) -> list[CompileJob]:
    """A model may pick any valid config, so for one all are compiled."""
    requests: dict[Compile, None] = {}
    for target in targets:
        strategy = target.strategy if target.is_blind else Exhaustive(target.search)
        for problem in target.problems:
            for solver, config in _remaining(
                problem, strategy, problem.budget if target.is_blind else None, "--compile-only"
            ):
                if target.builds[solver].is_compiled:
                    requests[Compile(target.builds[solver], problem.defines[solver], config)] = None
    return [build.compile_job(defines, config) for build, defines, config in requests]


def _remaining(problem: Problem, strategy: Strategy, most: int | None, flag: str) -> list[Candidate]:
    """Ends the problem."""
    listed = sum(problem.target.builds[solver].space.size for solver in problem.solvers)
    if min(listed, most or listed) > MOST_LISTED:
        raise OptionError(
            f"{flag} lists up to {MOST_LISTED:,} configs, and {problem.text} has {listed:,}. "
            "Give --strategy random and a --budget."
        )
    while not problem.exhausted and (room := (most or listed) - problem.spent - len(problem.pending)) > 0:
        if not (candidates := strategy.ask(problem, room)):
            break
        problem.propose(candidates)
    remaining = list(problem.pending)
    problem.end()
    return remaining
