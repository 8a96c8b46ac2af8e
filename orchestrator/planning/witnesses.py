"""Picks and compiles the configs whose agreement stands in for a reference. `tasks/runner/agreement.py` calls them."""

import math
from collections.abc import Callable
from functools import partial

from warptune.orchestrator.model.problem import Problem
from warptune.tasks.builder.compile import compile_once, kernels_in, launch_refusal
from warptune.tasks.compilers.jobs import Compiled, CompileJob
from warptune.tasks.core.errors import SpecError
from warptune.tasks.core.records import Status, cause_of
from warptune.tasks.core.values import Value, as_key, as_text, grouped
from warptune.tasks.spec.dataset import Witness
from warptune.tasks.spec.solvers import Launch
from warptune.tasks.triton import compat

_WANTED = 5

CompileCall = Callable[[CompileJob, Callable[[Compiled], None]], None]  # may call back at once, or later


class WitnessSearch:
    """Compiles a geometry's witnesses, and others in place of those that do not compile or fit the device."""

    def __init__(
        self,
        problem: Problem,
        compile_job: CompileCall,
        on_found: Callable[[tuple[Witness, ...]], None],
        on_failure: Callable[[str], None],
    ) -> None:
        self._problem, self._compile, self._on_found, self._on_failure = problem, compile_job, on_found, on_failure
        operation, builds = problem.device_op.operation, problem.device_op.builds
        self._build = next(build for build in builds if build.solver is operation.solvers[0])
        self._trusted = self._build.space.index(operation.trusted_config(problem.g))
        self._order = self._most_unlike_first()
        self._left = list(self._order)
        self._found: dict[int, Witness] = {}
        self._faults: list[str] = []
        self._awaited = 0

    def start(self) -> None:
        """Asks for as many as are lacking, or ends the search."""
        lacking = _WANTED - len(self._found)
        batch, self._left = self._left[:lacking], self._left[lacking:]
        if not batch:
            return self._end()
        self._awaited = len(batch)
        for config in batch:
            try:
                job = self._build.compile_job(self._build.defines(self._problem.g), config)
                launches = self._build.launches(self._problem.g, config)
            except SpecError as error:
                self._answered(config, None, str(error))
            else:
                self._compile(job, partial(self._on_compiled, config, job, launches))

    def _on_compiled(self, config: int, job: CompileJob, launches: tuple[Launch, ...], compiled: Compiled) -> None:
        if compiled.binary is None:
            return self._answered(config, None, cause_of(Status.COMPILE_ERROR, compiled.log))
        if why := launch_refusal(self._build.device, kernels_in(job, compiled.binary), launches):
            return self._answered(config, None, why)
        code = b"".join(content for _, content in job.tree.files)
        names = list(self._problem.device_op.operation.known_specs(self._problem.g) or ())
        fills = [slot.position for launch in launches[:-1] for slot in getattr(launch, "slots", ())]
        witness = Witness(
            config=as_text(self._build.space.config(config)),
            blocks=as_key(_blocks(self._build.space.config(config))),
            binary=compiled.binary,
            launches=launches,
            is_trusted=config == self._trusted,
            filled=tuple(names[position] for position in fills if position is not None),
            traits=tuple(trait for trait in ("dot", "atomic") if f".{trait}".encode() in code),
        )
        self._answered(config, witness, "")

    def _answered(self, config: int, witness: Witness | None, fault: str) -> None:
        if witness:
            self._found[config] = witness
        else:
            self._faults.append(f"{as_text(self._build.space.config(config))}: {fault}")
        self._awaited -= 1
        if not self._awaited:
            self.start()

    def _end(self) -> None:
        if not self._found:
            return self._on_failure(" ".join(["none of its configs can be launched.", *self._faults[:1]]))
        found = (self._found[config] for config in self._order if config in self._found)
        alike = grouped(found, lambda one: (one.binary, repr(one.launches)))  # the same work has one vote
        self._on_found(tuple(same[0] for same in alike.values()))

    def _most_unlike_first(self) -> list[int]:
        """The trusted config, the smallest and the largest blocks, and then ever finer steps between those.

        Configs that differ only in the compiler's options come last: they share most faults.
        """
        space, g = self._build.space, self._problem.g
        allowed = [config for config in space.indices() if self._build.constraint.allows(g, config)]
        allowed.sort(key=lambda config: config != self._trusted)
        groups = list(grouped(allowed, lambda config: as_key(_blocks(space.config(config)))).values())
        others = sorted(groups[1:], key=lambda group: _size(space.config(group[0])))
        last = len(others) - 1
        places = sorted(range(len(others)), key=lambda place: (place not in (0, last), -(place & -place)))
        groups = groups[:1] + [others[place] for place in places]
        return [group[0] for group in groups] + [config for group in groups for config in group[:0:-1]]


def compile_witnesses(problem: Problem) -> tuple[Witness, ...]:
    """A geometry's witnesses, compiled in this process."""
    found: list[Witness] = []

    def fail(why: str) -> None:
        raise SpecError(f"{problem.text}: {why}")

    WitnessSearch(problem, lambda job, then: then(compile_once(job)), found.extend, fail).start()
    return tuple(found)


def _blocks(config: dict[str, Value]) -> dict[str, Value]:
    return {name: value for name, value in config.items() if name not in compat.compiler_options()}


def _size(config: dict[str, Value]) -> int:
    return math.prod(value for value in _blocks(config).values() if type(value) is int and value > 0)
