"""How many ranks a run's widest trial takes."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from warptune.orchestrator.problem import DeviceOperation
from warptune.orchestrator.search.protocol import Candidate
from warptune.tasks.errors import SpecError
from warptune.tasks.programs.command import Command

_MOST_CALLS = 100_000  # of a solver's `ranks`; past that, a sample of each geometry's configs


def widest_cpu_trial(device_ops: Sequence[DeviceOperation]) -> int:
    widths = (width for device_op in device_ops if device_op.device.kind == "cpu" for width in _widths(device_op))
    return max(widths, default=1)


def _widths(device_op: DeviceOperation) -> Iterator[int]:
    """Solvers that were not chosen count too: one may have a win to defend."""
    for position, build in enumerate(device_op.builds):
        solver = build.solver
        if not isinstance(solver, Command) or solver.ranks is None:
            continue
        for problem in device_op.problems:
            sample = itertools.islice(build.space.shuffled("widths"), _MOST_CALLS // len(device_op.problems))
            configs = itertools.chain([build.default], sample) if position < device_op.chosen else ()
            defenders = (one.config for one in problem.incumbents if one.solver == position)
            for config in itertools.chain(configs, defenders):
                with contextlib.suppress(SpecError):  # the trial will report it
                    if problem.is_valid(Candidate(position, config)):
                        yield solver.width(problem.g, build.space.values(config))
                        if not callable(solver.ranks):
                            break
