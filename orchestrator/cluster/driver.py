"""Carries out the scheduler's commands on Ray, and turns Ray's answers into its events."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import assert_never

import ray

from warptune.orchestrator.cluster.actors import NodeContext
from warptune.orchestrator.cluster.nodes import Node, NodeWatcher, describe_node
from warptune.orchestrator.cluster.pending_calls import PendingCalls
from warptune.orchestrator.cluster.placement import CpuNeeds, cpu_ranks_for, place_ranks
from warptune.orchestrator.cluster.rank_pool import RankPool
from warptune.orchestrator.cluster.spec_bundle import SpecBundle
from warptune.orchestrator.cluster.supplies import Binaries, Datasets, ModelJobs
from warptune.orchestrator.cluster.worker_pool import PREPARING, Worker, WorkerPool
from warptune.orchestrator.model.options import DEFAULT_TIMEOUT_S, Options, parse_duration
from warptune.orchestrator.model.problem import Problem
from warptune.orchestrator.scheduling import commands
from warptune.orchestrator.scheduling.scheduler import Scheduler
from warptune.tasks.compilers.cache import BinaryCache
from warptune.tasks.core.devices import Device, Kind
from warptune.tasks.core.errors import SetupError
from warptune.tasks.core.platform import HOST, platform_of
from warptune.tasks.core.records import Final, Record, Trial
from warptune.tasks.runner.messages import RunnerSettings
from warptune.tasks.spec.dataset import Dataset

_TICK_S = 0.1
_MODELLING_TICK_S = 0.003  # a thread cannot wake Ray's wait
_RANKS_PER_MODEL_WORKER = 4
_NODE_WAIT = "60s"  # on a cluster, for a first node, or for one to take the place of the last


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """What the driver is to run."""

    options: Options
    scheduler: Scheduler
    bundle: SpecBundle
    kinds: Sequence[Kind]  # of ranks; none for --compile-only
    toolchains: dict[str, str]  # that nodes must have, by compiler
    needs: CpuNeeds
    cache: BinaryCache
    datasets: dict[Problem, Dataset]  # made by the preflight
    store: Callable[[Record], object]
    on_device: Callable[[Device], None]  # called before the scheduler hears of a rank


class Driver:
    """The scheduler's shell on Ray: it owns the ranks, the worker pool and the calls to them."""

    def __init__(self, assignment: Assignment, embedded: Path | None) -> None:
        """Takes as `embedded` the folder of an embedded Ray, whose one node is all ours."""
        self._assignment, self._scheduler, options = assignment, assignment.scheduler, assignment.options
        self._note = self._scheduler.ledger.note
        self._calls = PendingCalls()
        self.pool = WorkerPool(self._calls, self._note)
        patience = max(1.0, options.timeout_s / DEFAULT_TIMEOUT_S)
        self.binaries = Binaries(self.pool, assignment.cache, self._scheduler.ledger, patience, options.retune)
        self._datasets = Datasets(self.pool, self._scheduler, assignment.datasets, patience)
        settings = RunnerSettings.of(options)
        self._rank_pool = RankPool(
            self._calls, self._scheduler, settings, self.binaries, self._datasets, assignment.on_device
        )
        self._model_jobs = ModelJobs(self.pool, self._scheduler)
        self._host_bytes = 0
        self._node_wait_s = parse_duration(os.environ.get("WARPTUNE_NODE_WAIT") or _NODE_WAIT, "WARPTUNE_NODE_WAIT")
        self._stuck_since: dict[str, float] = {}
        self._watcher: NodeWatcher | None = None
        compilers = list(assignment.toolchains)
        if embedded:
            self._node_count = 1
            self._use(describe_node(embedded, compilers, assignment.kinds))
        else:
            self._node_count = sum(bool(node["Alive"] and node["Resources"].get("CPU")) for node in ray.nodes())
            self._watcher = NodeWatcher(self._calls, compilers, assignment.kinds, self._use, self._note)

    @property
    def is_finished(self) -> bool:
        """Whether all is done. On a cluster, a rank that is still starting may bring a new model of device."""
        expects_devices = self._watcher is not None and (self._is_gathering or not self._scheduler.ranks)
        return self._scheduler.is_finished and not expects_devices

    def turn(self) -> None:
        """Does what is due, and waits a moment for answers."""
        while due := self._scheduler.step(time.monotonic()):
            for command in due:
                self._execute(command)
        if self.is_finished:
            return
        ranks, started = self._scheduler.ranks.values(), time.monotonic()
        starved = sum(not rank.batches for rank in ranks) / len(ranks) if ranks and self.binaries.is_busy else 0
        self.serve()
        self._scheduler.ledger.compile_wait_s += starved * (time.monotonic() - started)

    def serve(self) -> None:
        if self._watcher:
            self._watcher.poll(time.monotonic())
        self._calls.expire()
        self.pool.tend()
        self._scheduler.on_capacity(self.pool.count(PREPARING), self._host_bytes, self._is_gathering)
        if error := self.binaries.cache.write_error:
            self._note(
                f"cannot cache binaries in {self.binaries.cache.folder}: {error.strerror}. Set WARPTUNE_CACHE_DIR."
            )
        self._calls.wait(_MODELLING_TICK_S if self._model_jobs.is_busy else _TICK_S)
        self._model_jobs.collect()
        self._require_progress()

    def save_results(self) -> None:
        """Stores what has come in since the last turn, and starts nothing."""
        for command in self._scheduler.drain():
            if isinstance(command, Trial | Final | commands.CopyTrial | commands.ProgramTrial):
                self._execute(command)

    def close(self) -> None:
        self.binaries.close()
        self._model_jobs.close()
        if self._watcher:  # an embedded Ray goes as a whole
            self._rank_pool.close()
            self.pool.close()
            self._watcher.close()

    @property
    def _is_gathering(self) -> bool:
        return self._rank_pool.is_starting or (self._watcher is not None and self._watcher.is_placing)

    def _execute(self, command: commands.SchedulerCommand) -> None:
        match command:
            case Trial() | Final():
                self._assignment.store(command)
            case commands.ProgramTrial(trial, sections):
                row = str(self._assignment.store(trial))
                for section in sections:
                    self._assignment.store(replace(section, trial=row))
            case commands.Dispatch(rank, batch, gang):
                self._rank_pool.dispatch(rank, batch, gang)
            case commands.Compile(build, defines, config):
                self.binaries.request(build.compile_job(defines, config), partial(self._scheduler.on_compiled, command))
            case commands.CopyTrial(history, row, changes):
                self._assignment.store(replace(history.trial(row), **changes))
            case commands.Prepare(problem, seed):
                self._datasets.prepare(problem, seed)
            case commands.Forget(problem):
                self._datasets.forget(problem)
            case commands.FitModel(plan, job):
                self._model_jobs.start(plan, job)
            case commands.Retire(rank):
                self._rank_pool.retire(rank)
            case _:
                assert_never(command)

    def _use(self, node: Node) -> None:
        assignment = self._assignment
        for compiler, wanted in assignment.toolchains.items():
            if self._watcher and node.toolchains[compiler] != wanted:
                return self._watcher.leave_out(
                    node.id, node.host, f"the driver compiles with {wanted}; there: {node.toolchains[compiler]}"
                )
        # Half of a footprint is on the host, but there are two datasets; a fifth of the store is left for slack.
        self._host_bytes = int(0.8 * ray.cluster_resources().get("object_store_memory", 0))
        limit = assignment.options.ranks
        free = None if limit is None else max(0, limit - len(self._rank_pool))
        gpus = node.gpus[:free]
        cpu_ranks = 0
        if HOST in assignment.kinds:
            by_itself = cpu_ranks_for(assignment.needs, len(node.cores), len(self._rank_pool), self._node_count)
            cpu_ranks = by_itself if free is None or gpus else -(-free // max(1, self._node_count))
            self._node_count -= 1
        if cpu_ranks > len(node.cores):
            self._note(
                f"{cpu_ranks} ranks share the {len(node.cores)} cores of {node.host}, so their timings are noisy."
            )
        layout = place_ranks(node.cores, gpus, cpu_ranks, assignment.needs)
        context = NodeContext(node.id, node.host, assignment.bundle, node.scratch)
        if not self._watcher:
            from warptune.orchestrator.cluster.session.embedded import confine_new_workers  # joining needs none of it

            confine_new_workers(layout.compiler_cpus)
        for place in layout.placements:
            self._rank_pool.add(context, place)
        capabilities = node.compiles_for | {PREPARING}
        shares_cores = any(placement.shares_cores for placement in layout.placements)
        for _ in range(layout.compilers):
            self.pool.add(Worker(context, capabilities, layout.compiler_cpus, shares_cores))
        self._model_jobs.allow_workers(len(self._rank_pool) // _RANKS_PER_MODEL_WORKER, context, layout.compiler_cpus)
        self._scheduler.on_capacity(self.pool.count(PREPARING), self._host_bytes, True)

    def _require_progress(self) -> None:
        """Ends the run with a message, and not with a hang, if there is work that nobody is left to do."""
        if self._is_stuck("compilers", self.pool.lacks_capability()):
            raise SetupError(f"no compile actor is left. {self.pool.last_loss or self._nothing_free()}")
        if self._is_stuck("ranks", bool(self._assignment.kinds) and not self._rank_pool):
            raise SetupError(f"no rank is left to measure on. {self._rank_pool.last_loss or self._nothing_free()}")
        for device, window in self._scheduler.windows.items():
            if self._is_stuck(device, bool(window) and not window.ranks and bool(self._rank_pool)):
                reason = f"no rank with this device is left. {self._rank_pool.last_loss}"
                self._scheduler.give_up(device, reason.strip())

    def _is_stuck(self, what: str, lacking: bool) -> bool:
        if not lacking or self._is_gathering:
            self._stuck_since.pop(what, None)
            return False
        waited_s = time.monotonic() - self._stuck_since.setdefault(what, time.monotonic())
        return self._watcher is None or waited_s > self._node_wait_s

    def _nothing_free(self) -> str:
        wanted = platform_of(next(iter(self._assignment.kinds), HOST)).name
        return f"No usable node has had a free {wanted} for {self._node_wait_s:g} s. Add one, or end other jobs."
