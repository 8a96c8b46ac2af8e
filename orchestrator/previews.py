"""What a run would measure and compile, for --dry-run and --compile-only."""

from collections import Counter
from collections.abc import Iterator, Sequence

from warptune.orchestrator.problem import Problem, Target
from warptune.orchestrator.results import PlanLine
from warptune.orchestrator.search.protocol import Candidate
from warptune.tasks.compilers.jobs import CompileJob
from warptune.tasks.errors import OptionError

MOST_LISTED = 1_000_000


def plan_lines(targets: Sequence[Target]) -> Iterator[PlanLine]:
    for target in targets:
        trials: Counter[int] = Counter()
        for problem in target.problems:
            trials.update(candidate.solver for candidate in _remaining(problem, "--dry-run"))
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
    requests = {
        (target.builds[solver], problem.defines[solver], config): None
        for target in targets
        for problem in target.problems
        for solver, config in _remaining(problem, "--compile-only")
        if target.builds[solver].is_compiled
    }
    return [build.compile_job(defines, config) for build, defines, config in requests]


def _remaining(problem: Problem, flag: str) -> list[Candidate]:
    """Asks the strategy for all that it has, which spends it."""
    if problem.planned > MOST_LISTED:
        raise OptionError(
            f"{flag} lists up to {MOST_LISTED:,} configs; {problem.text} has {problem.planned:,}. Give a --budget."
        )
    while (
        not problem.exhausted and (room := (problem.budget or MOST_LISTED) - problem.spent - len(problem.pending)) > 0
    ):
        if not (candidates := problem.target.strategy.ask(problem, room)):
            break
        problem.propose(candidates)
    remaining = list(problem.pending)
    problem.end()
    return remaining
