"""Runs a Python solver's `build`. Its result, pickled, is the config's binary."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from warptune.tasks.compilers.jobs import Compiled, CompileJob
from warptune.tasks.core.devices import parse_device
from warptune.tasks.core.errors import SpecError, describe_exception
from warptune.tasks.core.values import Values, from_key
from warptune.tasks.spec.operation import Operation


@dataclass(frozen=True, slots=True)
class PythonBuilder:
    """Compiles the jobs of these operations' Python solvers. No failure is cached, since any may be the machine's."""

    operations: Mapping[str, Operation]
    dumps: Callable[[object], bytes] = pickle.dumps

    def compile(self, job: CompileJob) -> Compiled:
        (operation, name), given = job.entries, dict(job.macros)
        solver = next(solver for solver in self.operations[operation].solvers if solver.name == name)
        g, c = (Values(from_key(given[part])) for part in ("geometry", "config"))
        try:
            built = solver.ask("build", parse_device(given["device"]), g, c)
        except (SpecError, MemoryError) as error:
            return Compiled(None, job.shortened(str(error) or "build ran out of memory"), repeatable=False)
        try:
            return Compiled(self.dumps(built) + job.key().encode())  # so that no two configs share one object
        except Exception as error:
            fix = "Return bytes or other plain data, and load them in call."
            why = describe_exception(error)
            return Compiled(
                None, job.shortened(f"the result of build cannot be pickled: {why}. {fix}"), repeatable=False
            )
