"""What is to be tuned. What changes during a run is in `scheduling.state`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from functools import partial

from warptune.orchestrator.model.shards import WHOLE, Part
from warptune.orchestrator.search.effort import DEFAULT_EFFORT, EFFORTS
from warptune.orchestrator.search.protocol import Candidate
from warptune.orchestrator.search.sampling import valid_near
from warptune.storage.shapes import Shape
from warptune.tasks.builder.builds import Build, Macros
from warptune.tasks.core.devices import Device
from warptune.tasks.core.records import Final, OperationRecord
from warptune.tasks.core.values import Scalar, Values, as_key, as_text
from warptune.tasks.spec.operation import Operation, Work


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DeviceOperation:
    """One operation on one model of device, with a problem for each of its geometries."""

    operation: Operation
    device: Device
    builds: Sequence[Build]  # the chosen solvers, then those that are here only to defend an earlier win
    chosen: int  # how many are chosen
    record: OperationRecord
    search_mark: str  # a hash of what decides its search; empty if time does
    is_retiming: bool  # `bench`: no search, and a final whatever the db holds
    max_error: float | None = None
    budget: InitVar[int | None]
    shapes: InitVar[Iterable[tuple[int, Shape, Part]]]  # each with its problem's id and part
    problems: list["Problem"] = field(default_factory=list)

    def __post_init__(self, budget: int | None, shapes: Iterable[tuple[int, Shape, Part]]) -> None:
        self.problems.extend(_make_problem(self, number, *each, budget) for number, each in enumerate(shapes))

    def candidate(self, solver: str, config_key: str) -> Candidate | None:
        """The candidate that a stored solver and config stand for, or None if today's spec lacks either."""
        for position, build in enumerate(self.builds):
            if build.name == solver and (config := build.space.index_of_key(config_key)) is not None:
                return Candidate(position, config)
        return None

    def describe(self, candidate: Candidate) -> str:
        build = self.builds[candidate.solver]
        return f"{build.name} {as_text(build.space.config(candidate.config))}".strip()


@dataclass(frozen=True, eq=False, repr=False, slots=True, kw_only=True)
class Problem:
    """One geometry of a `DeviceOperation`."""

    device_op: DeviceOperation
    id: int  # unique in the run
    number: int  # its position in `device_op.problems`
    geometry: Mapping[str, Scalar]
    g: Values  # the geometry, as a spec's functions take it
    key: str  # the geometry, as the db stores it
    weight: float
    work: Work
    part: Part  # of its configs, when shards share this geometry
    budget: int | None  # for that part
    solvers: Sequence[int]  # the chosen ones that apply
    defines: Mapping[int, Macros]  # for every solver that applies
    defaults: Sequence[Candidate]  # those that are valid here
    substitutes: Sequence[Candidate]  # the nearest valid configs to the other defaults

    @property
    def text(self) -> str:
        fields = self.device_op.operation.fields
        given = {name: value for name, value in self.geometry.items() if value != fields[name].default}
        return as_text(given or self.geometry)

    @property
    def search_mark(self) -> str:
        """The hash of what decides its search, for this shard's part of the configs."""
        mark = self.device_op.search_mark
        return mark if self.part == WHOLE or not mark else f"{self.part.position}/{self.part.parts}-{mark}"

    def is_closed_by(self, mark: str) -> bool:
        """Whether a search that ended with this mark was this one, or the same with more effort."""
        (ours, our_effort), (theirs, their_effort) = _split_effort(self.search_mark), _split_effort(mark)
        return bool(mark) and ours == theirs and their_effort >= our_effort

    def has_work_of(self, final: Final) -> bool:
        """Whether a final's rates still hold. No build covers `work`, so that an edit of it costs no measurement."""
        return (final.flops, final.bytes, final.points) == (self.work.flops, self.work.bytes, self.work.points)

    def is_valid(self, candidate: Candidate) -> bool:
        solver, config = candidate
        return solver in self.defines and self.device_op.builds[solver].constraint.allows(self.g, config)


def effort_tag(effort: str) -> str:
    """An effort, as part of a search's mark. The default has none, like the marks from before there was a choice."""
    return "" if effort == DEFAULT_EFFORT else f"~{effort}"


def _split_effort(mark: str) -> tuple[str, int]:
    """A mark without its effort, and that effort's place in their rising order."""
    effort = next((effort for effort in EFFORTS if f"~{effort}." in mark), DEFAULT_EFFORT)
    return mark.replace(effort_tag(effort), ""), list(EFFORTS).index(effort)


def _make_problem(
    device_op: DeviceOperation, number: int, id: int, shape: Shape, part: Part, budget: int | None
) -> Problem:
    g, builds = Values(shape.geometry), device_op.builds
    work = device_op.operation.work_of(g)
    defines = {n: build.defines(g) for n, build in enumerate(builds) if not build.solver.refusal(device_op.device, g)}
    solvers = [solver for solver in defines if solver < device_op.chosen]
    defaults, substitutes = [], []
    for solver in solvers:
        build = builds[solver]
        given = dict.fromkeys(build.space.index(one) or 0 for one in build.solver.defaults_for(device_op.device, g))
        if valid := [Candidate(solver, one) for one in given if build.constraint.allows(g, one)]:
            defaults += valid
        elif (config := valid_near(build.space, build.default, partial(build.constraint.allows, g))) is not None:
            substitutes.append(Candidate(solver, config))
    return Problem(
        device_op=device_op,
        id=id,
        number=number,
        geometry=shape.geometry,
        g=g,
        key=as_key(shape.geometry),
        weight=float(shape.weight),
        work=work,
        part=part,
        budget=budget and max(1, part.of(budget)),
        solvers=solvers,
        defines=defines,
        defaults=defaults,
        substitutes=substitutes,
    )
