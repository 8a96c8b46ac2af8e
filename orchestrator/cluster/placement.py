"""Divides a node's GPUs and cores between ranks and compilers."""

import itertools
from dataclasses import dataclass

from warptune.tasks.core.devices import GpuSlot, Kind
from warptune.tasks.core.platform import HOST, platform_of

Cores = tuple[tuple[int, ...], ...]  # the CPUs of each physical core

_FEWEST_TO_SPLIT = 4  # with fewer cores, a threaded kernel needs them all


@dataclass(frozen=True, slots=True, kw_only=True)
class Placement:
    """Where a rank runs."""

    kind: Kind
    gpu: str = ""  # as its platform's visibility variable names it
    cpus: tuple[int, ...] = ()  # empty: not pinned
    neighbours: int = 1  # ranks of its kind on the node
    shares_cores: bool = False  # with compilers
    lends_cores: bool = False  # to compilers, between its batches
    openmp: bool = False


@dataclass(frozen=True, slots=True)
class NodeLayout:
    """Where one node's ranks and compilers run."""

    placements: tuple[Placement, ...]
    compilers: int
    compiler_cpus: tuple[int, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class CpuNeeds:
    """What a run's CPU solvers want of a rank."""

    threads: bool = False  # some use OpenMP
    compiles: bool = True
    cores: int | None = None  # the user's choice
    widest: int = 1  # the most ranks that one trial takes


def place_ranks(cores: Cores, gpus: tuple[GpuSlot, ...], cpu_ranks: int, needs: CpuNeeds) -> NodeLayout:
    """Lays out a node. CPU ranks take one thread each of the last cores, since interrupts favour the first."""
    hosted = [(kind, gpu) for kind, gpu in gpus if platform_of(kind).uses_host_cores(gpu)]
    gpus, pinned = tuple(one for one in gpus if one not in hosted), [*hosted, *[(HOST, "")] * cpu_ranks]
    # A device on the host runs work-groups on all the cores that it gets, and compilers always keep one.
    wanted = len(cores) - max(1, len(cores) // _FEWEST_TO_SPLIT) if hosted else _wanted_cores(len(cores), needs)
    each = needs.cores or max(1, wanted // max(1, len(pinned)))
    each = min(each, len(cores))
    spare = cores[: max(0, len(cores) - each * len(pinned))]
    order = itertools.cycle(reversed(cores))
    placements = [Placement(kind=kind, gpu=gpu, neighbours=len(gpus)) for kind, gpu in gpus]
    lends = bool(spare) and needs.compiles and needs.widest == 1
    for kind, gpu in pinned:
        cpus = tuple(sorted(core[0] for core in itertools.islice(order, each)))
        placements.append(
            Placement(
                kind=kind,
                gpu=gpu,
                cpus=cpus,
                neighbours=len(pinned),
                shares_cores=not spare,
                lends_cores=lends,
                openmp=needs.threads,
            )
        )
    compiler_cpus = tuple(cpu for core in spare or cores for cpu in core)
    compilers = max(1, len(compiler_cpus) - len(gpus))
    compilers += min(compilers, each * len(pinned)) * lends  # with no core lent, a compile takes at most twice as long
    return NodeLayout(tuple(placements), compilers, compiler_cpus)


def cpu_ranks_for(needs: CpuNeeds, cores: int, placed: int, nodes_left: int) -> int:
    """A node's CPU ranks without --ranks: a whole gang if it fits, and at least this node's share of one."""
    return max(min(needs.widest, cores), -(-(needs.widest - placed) // max(1, nodes_left)))


def _wanted_cores(cores: int, needs: CpuNeeds) -> int:
    if not needs.compiles:
        return cores  # Python solvers may use threads of their own
    if needs.threads:
        return cores if cores < _FEWEST_TO_SPLIT else cores - cores // _FEWEST_TO_SPLIT
    return 1
