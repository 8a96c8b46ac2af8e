"""How much of a shared cluster a run takes: what its ranks and their compilers need of what is free."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from warptune.orchestrator.cluster.placement import CpuNeeds, cpu_ranks_for
from warptune.orchestrator.cluster.session.head import Demand, NodeView
from warptune.orchestrator.model.options import Options
from warptune.tasks.core.devices import Kind
from warptune.tasks.core.host import physical_cores
from warptune.tasks.core.platform import HOST, platform_of

_COMPILERS_PER_CPU_RANK = 3
_CPUS_PER_GPU_RANK = 8  # if the GPUs' own nodes have fewer, nodes without GPUs make up for it


class Share(NamedTuple):
    """What a run reserves of one node, at one time."""

    node: NodeView
    cpus: int
    gpus: int = 0
    cpu_ranks: int = 0
    other_ranks: int = 0  # at most, on devices that Ray does not count

    @property
    def ranks(self) -> int:
        return self.gpus + self.cpu_ranks + self.other_ranks


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """What a run asks of a cluster."""

    gpus: bool = False  # it measures on the devices that Ray counts as GPUs
    others: bool = False  # on accelerators that Ray does not count
    host: bool = False  # on CPUs
    most: int | None = None  # ranks
    fewest: int = 1
    needs: CpuNeeds
    threads_per_core: int = 1

    @classmethod
    def of(cls, options: Options, kinds: Sequence[Kind], needs: CpuNeeds) -> Self:
        accelerators = [platform_of(kind) for kind in kinds if kind != HOST]
        return cls(
            gpus=any(one.is_ray_gpu for one in accelerators),
            others=any(not one.is_ray_gpu for one in accelerators),
            host=HOST in kinds,
            most=options.ranks,
            fewest=options.min_ranks if kinds else 1,
            needs=needs,
            threads_per_core=len(physical_cores()[0]),  # the nodes are taken to be like this machine
        )

    def shares(self, nodes: Sequence[NodeView], held: Sequence[Share]) -> list[Share]:
        """What to reserve next, of these usable nodes. Nothing, unless that brings the run to its fewest ranks.

        Otherwise two runs could each hold a part of what both wait for.
        """
        taken = list(held)
        ours = {share.node.id for share in held}
        candidates = sorted(nodes, key=lambda node: (-node.free_gpus * self.gpus, node.id in ours, -node.free_cpus))
        for position, node in enumerate(candidates):
            rest = [other for other in candidates[position:] if other.cpus and other.id not in ours]
            if share := self._share(node, taken, rest):
                taken.append(share)
        if self.measures and sum(share.ranks for share in taken) < self.fewest:
            return []
        return taken[len(held) :]

    def demand(self, held: Sequence[Share], unusable: frozenset[str]) -> Demand | None:
        """What to ask of the autoscaler, on top of what is held."""
        ranks = sum(share.ranks for share in held) if self.measures else len(held)
        needed, wanted = max(0, self.fewest - ranks), max(self.fewest, self.most or 0 if self.measures else 0) - ranks
        if wanted <= 0:
            return None
        apart = not self.gpus and (self.most is None or self.others or not self._rank_cpus)
        return Demand(
            cpus=0 if self.gpus else 1 if apart else self._rank_cpus,
            gpus=int(self.gpus),
            needed=needed,
            further=min(wanted - needed, 1) if apart else wanted - needed,
            apart=apart,
            not_on=unusable | {share.node.id for share in held if apart},
        )

    @property
    def measures(self) -> bool:
        return self.gpus or self.others or self.host

    @property
    def _rank_cpus(self) -> int:
        """The CPUs of one CPU rank; 0 if its solvers may use all of a node's."""
        is_greedy = self.needs.threads or not self.needs.compiles
        return (self.needs.cores or int(not is_greedy)) * self.threads_per_core

    def _share(self, node: NodeView, taken: Sequence[Share], rest: Sequence[NodeView]) -> Share | None:
        """One node's share. `rest` are the nodes that the run may still get, from this one on."""
        here = [share for share in taken if share.node.id == node.id]
        # The head's figures lag behind our own reservations.
        cpus = min(node.free_cpus, node.cpus - sum(share.cpus for share in here))
        gpus = min(node.free_gpus, node.gpus - sum(share.gpus for share in here)) * self.gpus
        if not gpus and (cpus <= 0 or (self.gpus and node.gpus)):
            return None  # a GPU node's CPUs are left to the jobs that have its GPUs
        placed, cores = sum(share.cpu_ranks for share in taken), max(1, cpus // self.threads_per_core)
        gang = cpu_ranks_for(self.needs, cores, placed, len(rest)) if self.host and not here else 0
        if self.most is None or not self.measures:
            return None if here and not gpus else Share(node, cpus, gpus, gang, self.others * self.fewest)
        left = self.most - sum(share.ranks for share in taken)
        if gpus and left > 0:
            gpus = min(gpus, left)
            return Share(node, cpus if gang else min(cpus, -(-node.cpus * gpus // node.gpus)), gpus, gang)
        if self.others and left > 0 and not here:
            return Share(node, cpus, other_ranks=left, cpu_ranks=gang)
        if self.host and left > 0 and (self._rank_cpus or not here):
            return self._cpu_share(node, cpus, left, placed, rest, is_first=not here)
        lacking = _CPUS_PER_GPU_RANK * sum(share.gpus for share in taken) - sum(share.cpus for share in taken)
        return Share(node, min(cpus, lacking)) if lacking > 0 and self.needs.compiles and not (gpus or here) else None

    def _cpu_share(
        self, node: NodeView, cpus: int, left: int, placed: int, rest: Sequence[NodeView], is_first: bool
    ) -> Share | None:
        """Spreads ranks over the free nodes. Only a gang's ranks share cores, since it cannot run otherwise."""
        fitting = cpus // (self._rank_cpus or self.threads_per_core) or int(is_first and cpus == node.cpus)
        spread = -(-left // max(1, sum(other.free_cpus > 0 for other in rest)))
        gang = -(-(self.needs.widest - placed) // max(1, len(rest))) if self.needs.widest > 1 else 0
        if (ranks := min(left, max(min(spread, fitting), gang))) <= 0:
            return None
        each = self._rank_cpus + (_COMPILERS_PER_CPU_RANK if self.needs.compiles else 1)
        return Share(node, min(cpus, ranks * each) if self._rank_cpus else cpus, cpu_ranks=ranks)
