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
from warptune.orchestrator.cluster.membership import Membership
from warptune.orchestrator.cluster.nodes import Node, describe_node
from warptune.orchestrator.cluster.pending_calls import PendingCalls
from warptune.orchestrator.cluster.placement import CpuNeeds, NodeLayout, place_ranks
from warptune.orchestrator.cluster.rank_pool import RankPool
from warptune.orchestrator.cluster.shares import Request, Share
from warptune.orchestrator.cluster.spec_bundle import SpecBundle
from warptune.orchestrator.cluster.workers.binaries import Binaries
from warptune.orchestrator.cluster.workers.datasets import Datasets
from warptune.orchestrator.cluster.workers.model_jobs import ModelJobs
from warptune.orchestrator.cluster.workers.pool import PREPARING, Worker, WorkerPool
from warptune.orchestrator.model.options import DEFAULT_TIMEOUT_S, Options
from warptune.orchestrator.model.problem import Problem
from warptune.orchestrator.scheduling import commands
from warptune.orchestrator.scheduling.scheduler import Scheduler
from warptune.tasks.compilers.cache import BinaryCache
from warptune.tasks.core.devices import Device, Kind
from warptune.tasks.core.errors import ClusterError
from warptune.tasks.core.platform import HOST, platform_of
from warptune.tasks.core.records import Final, Record, Trial
from warptune.tasks.runner.messages import RunnerSettings
from warptune.tasks.spec.dataset import Dataset

_TICK_S = 0.1
_MODELLING_TICK_S = 0.003  # a thread cannot wake Ray's wait
_RANKS_PER_MODEL_WORKER = 4
_TRAVELLING = ("WARPTUNE_SHARED_DIR",)  # or a change would need Ray restarted on every node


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
        self._datasets = Datasets(self.pool, self._scheduler, self.binaries, assignment.datasets, patience)
        settings = RunnerSettings.of(options)
        self._rank_pool = RankPool(
            self._calls, self._scheduler, settings, self.binaries, self._datasets, assignment.on_device
        )
        self._model_jobs = ModelJobs(self.pool, self._scheduler)
        self._store_bytes = 0
        self._lacking_since: dict[str, float] = {}
        self._given_up: ClusterError | None = None  # raised once the other devices' work is done
        self._cluster: Membership | None = None
        if embedded:
            self._use_this_machine(embedded)
            return
        request = Request.of(options, assignment.kinds, assignment.needs)
        pools, toolchains = (self._rank_pool, self.pool), assignment.toolchains
        self._cluster = Membership(
            self._calls, self._scheduler, pools, options, request, toolchains, assignment.kinds, self._use_share
        )

    @property
    def is_finished(self) -> bool:
        """Whether all is done. On a cluster, a rank that is still starting may bring a new model of device."""
        expects_devices = self._cluster is not None and (self._is_gathering or not self._scheduler.ranks)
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
        if self._cluster:
            self._cluster.poll()
        self._calls.expire()
        self.pool.tend()
        self._report_capacity()
        if error := self.binaries.cache.write_error:
            self._note(
                f"cannot cache binaries in {self.binaries.cache.folder}: {error.strerror}. Set WARPTUNE_CACHE_DIR."
            )
        self._calls.wait(_MODELLING_TICK_S if self._model_jobs.is_busy else _TICK_S)
        self._model_jobs.collect()
        self._require_progress()

    def require_all_devices_done(self) -> None:
        if self._given_up:
            raise self._given_up

    def save_results(self) -> None:
        """Stores what has come in since the last turn, and starts nothing."""
        for command in self._scheduler.drain():
            if isinstance(command, Trial | Final | commands.CopyTrial | commands.ProgramTrial):
                self._execute(command)

    def close(self) -> None:
        self.binaries.close()
        self._model_jobs.close()
        if self._cluster:  # an embedded Ray goes as a whole
            self._cluster.close()

    @property
    def _is_gathering(self) -> bool:
        return self._rank_pool.is_starting or (self._cluster is not None and self._cluster.is_placing)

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

    def _use_this_machine(self, folder: Path) -> None:
        from warptune.orchestrator.cluster.session.embedded import confine_new_workers  # joining needs none of it

        assignment, limit = self._assignment, self._assignment.options.ranks
        node = describe_node(folder, list(assignment.toolchains), assignment.kinds)
        self._store_bytes = int(ray.cluster_resources().get("object_store_memory", 0))
        gpus, cpu_ranks = node.gpus[:limit], 0
        if HOST in assignment.kinds:
            cpu_ranks = assignment.needs.widest if limit is None or gpus else limit
        layout = place_ranks(node.cores, gpus, cpu_ranks, assignment.needs)
        confine_new_workers(layout.compiler_cpus)
        self._start(node, NodeContext(node.id, node.host, assignment.bundle, node.scratch), layout)

    def _use_share(self, node: Node, share: Share) -> NodeContext:
        gpus = node.gpus[: None if self._assignment.options.ranks is None else share.gpus + share.other_ranks]
        travelling = tuple((name, os.environ[name]) for name in _TRAVELLING if name in os.environ)
        context = NodeContext(node.id, node.host, self._assignment.bundle, node.scratch, True, travelling)
        self._start(node, context, place_ranks(node.cores, gpus, share.cpu_ranks, self._assignment.needs))
        return context

    def _start(self, node: Node, context: NodeContext, layout: NodeLayout) -> None:
        if (cpu_ranks := sum(place.kind == HOST for place in layout.placements)) > len(node.cores):
            self._note(
                f"{cpu_ranks} ranks share the {len(node.cores)} cores of {node.host}, so their timings are noisy."
            )
        for place in layout.placements:
            self._rank_pool.add(context, place)
        capabilities = node.compiles_for | {PREPARING}
        shares_cores = any(placement.shares_cores for placement in layout.placements)
        for _ in range(layout.compilers):
            self.pool.add(Worker(context, capabilities, layout.compiler_cpus, shares_cores))
        self._model_jobs.allow_workers(len(self._rank_pool) // _RANKS_PER_MODEL_WORKER, context, layout.compiler_cpus)
        self._report_capacity()

    def _report_capacity(self) -> None:
        # Half of a footprint is on the host, but there are two datasets; a fifth of the store is left for slack.
        host_bytes = int(0.8 * (self._cluster.store_bytes if self._cluster else self._store_bytes))
        awaits_gang = self._lacks_gang and not self._has_waited("gang")
        self._scheduler.on_capacity(self.pool.count(PREPARING), host_bytes, self._is_gathering or awaits_gang)

    @property
    def _lacks_gang(self) -> bool:
        """Whether the widest trial takes more ranks than the run has, and --ranks allows as many."""
        widest, most = self._assignment.needs.widest, self._assignment.options.ranks
        return HOST in self._assignment.kinds and max(1, self._scheduler.rank_count) < widest <= (most or widest)

    def _require_progress(self) -> None:
        """Says what the run waits for, and ends it with a message if nobody turns up to do its work."""
        scheduler, ranks = self._scheduler, self._rank_pool
        lacks = {
            "ranks": bool(self._assignment.kinds) and scheduler.is_short_of_ranks and not self.is_finished,
            "compilers": self.pool.lacks_capability(),
            "gang": self._lacks_gang,
            **{device: bool(window) and not window.ranks for device, window in scheduler.windows.items() if ranks},
        }
        now = time.monotonic()
        self._lacking_since = {what: self._lacking_since.get(what, now) for what, lacking in lacks.items() if lacking}
        self._announce(next((what for what in self._lacking_since if not self._has_waited(what)), None))
        for what in list(filter(self._has_waited, self._lacking_since)):
            if what == "ranks" and scheduler.rank_count:
                fewest = scheduler.min_ranks
                raise self._failure(
                    f"--min-ranks is {fewest}, and the run has {scheduler.rank_count}.", ranks.last_loss
                )
            if what == "ranks":
                raise self._failure(
                    "no rank is left to measure on." if ranks.placed or not self._cluster else "", ranks.last_loss
                )
            if what == "compilers":
                raise self._failure(
                    "no process is left to compile in." if self.pool.last_loss else "", self.pool.last_loss
                )
            if what != "gang":
                scheduler.give_up(what, f"no rank with this device is left. {ranks.last_loss}".strip())
                self._given_up = self._failure(f"no rank is left for {what}.", ranks.last_loss)

    def _has_waited(self, what: str) -> bool:
        if what not in self._lacking_since or self._is_gathering:
            return False
        now, deadline = time.monotonic(), self._scheduler.deadline
        is_late = deadline is not None and now > deadline
        return self._cluster is None or is_late or now - self._lacking_since[what] >= self._cluster.wait_s

    def _announce(self, lack: str | None) -> None:
        ledger = self._scheduler.ledger
        if self._cluster is None or lack is None or self._is_gathering:
            ledger.waiting_for = ""
            return
        fewest = self._assignment.needs.widest if lack == "gang" else self._scheduler.min_ranks
        wanted = f"{fewest} ranks" if fewest > 1 else f"a free {self._device_name}"
        was_waiting, ledger.waiting_for = bool(ledger.waiting_for), f"{wanted}: {self._cluster.obstacles()}"
        if not was_waiting:
            self._note(f"waiting for {ledger.waiting_for}. --wait limits how long.")

    def _failure(self, what: str, loss: str) -> ClusterError:
        sentences = [what, loss and f"{loss.removesuffix('.')}."]
        if cluster := self._cluster:
            sentences = sentences if what else [f"no usable node has had a free {self._device_name}."]
            waited_s = time.monotonic() - min(self._lacking_since.values())
            sentences.append(f"After {waited_s:.0f} s, {cluster.obstacles()}.")
            sentences.append("Add a node, or give a longer --wait." if cluster.may_recover else "Mend or add a node.")
        elif self._scheduler.rank_count and not loss:
            sentences.append("Lower it, or on the CPU give --ranks.")
        return ClusterError(" ".join(filter(None, sentences)), retryable=bool(cluster and cluster.may_recover))

    @property
    def _device_name(self) -> str:
        return platform_of(next(iter(self._assignment.kinds), HOST)).name
