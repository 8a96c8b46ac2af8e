"""Carries out the scheduler's commands on Ray, and turns Ray's answers into its events."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import ray

from warptune.orchestrator.cluster.actors import Home
from warptune.orchestrator.cluster.fleet import Fleet
from warptune.orchestrator.cluster.launching import confine_new_workers
from warptune.orchestrator.cluster.nodes import Node, Scout, describe_node
from warptune.orchestrator.cluster.parcel import Parcel
from warptune.orchestrator.cluster.seating import Needs, cpu_ranks_for, seat
from warptune.orchestrator.cluster.supplies import Binaries, Datasets, compile_skill
from warptune.orchestrator.cluster.switchboard import Switchboard
from warptune.orchestrator.cluster.thoughts import Thoughts
from warptune.orchestrator.cluster.workers import PREPARING, THINKING, WorkerPool
from warptune.orchestrator.options import DEFAULT_TIMEOUT_S, Options, parse_duration
from warptune.orchestrator.problem import Problem
from warptune.orchestrator.scheduling.commands import (
    Command,
    Compile,
    CopyTrial,
    Dispatch,
    Forget,
    Prepare,
    ProgramTrial,
    Retire,
    Think,
)
from warptune.orchestrator.scheduling.scheduler import Scheduler
from warptune.tasks.builds import compile_target
from warptune.tasks.compilers.cache import BinaryCache
from warptune.tasks.dataset import Dataset
from warptune.tasks.devices import Device, Kind
from warptune.tasks.errors import SetupError
from warptune.tasks.messages import BenchSettings
from warptune.tasks.records import Final, Record, Trial

_TICK_S = 0.1
_THINKING_TICK_S = 0.003  # a thread cannot wake Ray's wait
_RANKS_PER_THINKER = 4
_NODE_WAIT = "60s"  # on a cluster, for a first node, or for one to take the place of the last


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """What the driver is to run."""

    options: Options
    scheduler: Scheduler
    parcel: Parcel
    kinds: Sequence[Kind]  # of ranks; none for --compile-only
    toolchains: dict[str, str]  # that nodes must have, by compiler
    needs: Needs
    cache: BinaryCache
    datasets: dict[Problem, Dataset]  # made by the preflight
    store: Callable[[Record], object]
    on_device: Callable[[Device], None]  # called before the scheduler hears of a rank


class Driver:
    def __init__(self, assignment: Assignment, embedded: Path | None) -> None:
        """`embedded`: the folder of an embedded Ray, whose one node is all ours."""
        self._assignment, self._scheduler, options = assignment, assignment.scheduler, assignment.options
        self._note = self._scheduler.ledger.note
        self._board = Switchboard()
        self.pool = WorkerPool(self._board, self._note)
        patience = max(1.0, options.timeout_s / DEFAULT_TIMEOUT_S)
        self.binaries = Binaries(self.pool, assignment.cache, patience, retry_refusals=options.retune)
        self._datasets = Datasets(self.pool, self._scheduler, assignment.datasets, patience)
        settings = BenchSettings(timeout_s=options.timeout_s, cold=options.cold, cooldown_s=options.cooldown_s)
        self._fleet = Fleet(
            self._board,
            self._scheduler,
            settings,
            self.binaries,
            self._datasets,
            lambda info: assignment.on_device(info.device),
        )
        self.compile_wait_s = 0.0  # that the mean rank was idle while compilers were busy
        self._thoughts = Thoughts(self.pool, self._scheduler)
        self._host_bytes = 0
        self._node_wait_s = parse_duration(os.environ.get("WARPTUNE_NODE_WAIT") or _NODE_WAIT, "WARPTUNE_NODE_WAIT")
        self._stuck_since: dict[str, float] = {}
        self._scout: Scout | None = None
        self._is_embedded = embedded is not None
        compilers, wants_gpus = list(assignment.toolchains), "cuda" in assignment.kinds
        if embedded:
            self._node_count = 1
            self._use(describe_node(embedded, compilers, wants_gpus))
        else:
            self._node_count = sum(bool(node["Alive"] and node["Resources"].get("CPU")) for node in ray.nodes())
            self._scout = Scout(self._board, compilers, wants_gpus, self._use, self._note)

    @property
    def is_finished(self) -> bool:
        """On a cluster, a rank that is still starting may bring a new kind of device."""
        expects_devices = self._scout is not None and (self._is_gathering or not self._scheduler.ranks)
        return self._scheduler.is_finished and not expects_devices

    def turn(self) -> None:
        """Does what is due, and waits a moment for answers."""
        while commands := self._scheduler.step(time.monotonic()):
            for command in commands:
                self._execute(command)
        if self.is_finished:
            return
        ranks, started = self._scheduler.ranks.values(), time.monotonic()
        starved = sum(not rank.flights for rank in ranks) / len(ranks) if ranks and self.binaries.is_busy else 0
        self.serve()
        self.compile_wait_s += starved * (time.monotonic() - started)

    def serve(self) -> None:
        if self._scout:
            self._scout.poll(time.monotonic())
        self.pool.tend()
        self._fleet.tend()
        self._scheduler.on_capacity(self.pool.count(PREPARING), self._host_bytes, self._is_gathering)
        if error := self.binaries.cache.write_error:
            self._note(
                f"cannot cache binaries in {self.binaries.cache.folder}: {error.strerror}. Set WARPTUNE_CACHE_DIR."
            )
        self._board.wait(_THINKING_TICK_S if self._thoughts.is_busy else _TICK_S)
        self._thoughts.collect()
        self._require_progress()

    def save_results(self) -> None:
        """Stores what has come in since the last turn, and starts nothing."""
        for command in self._scheduler.drain():
            if isinstance(command, Trial | Final | CopyTrial | ProgramTrial):
                self._execute(command)

    def close(self) -> None:
        self.binaries.close()
        self._thoughts.close()
        if self._scout:  # an embedded Ray goes as a whole
            self._fleet.close()
            self.pool.close()
            self._scout.close()

    @property
    def _is_gathering(self) -> bool:
        return self._fleet.is_starting or (self._scout is not None and self._scout.is_placing)

    def _execute(self, command: Command) -> None:
        match command:
            case Trial() | Final():
                self._assignment.store(command)
            case ProgramTrial(trial, sections):
                row = str(self._assignment.store(trial))
                for section in sections:
                    self._assignment.store(replace(section, trial=row))
            case Dispatch(rank, batch, gang):
                self._fleet.dispatch(rank, batch, gang)
            case Compile(build, defines, config):
                self.binaries.request(build.compile_job(defines, config), partial(self._scheduler.on_compiled, command))
            case CopyTrial(history, row, changes):
                self._assignment.store(replace(history.trial(row), **changes))
            case Prepare(problem, seed):
                self._datasets.prepare(problem, seed)
            case Forget(problem):
                self._datasets.forget(problem)
            case Think(target, job):
                self._thoughts.start(target, job)
            case Retire(rank):
                self._fleet.retire(rank)

    def _use(self, node: Node) -> None:
        assignment = self._assignment
        for compiler, wanted in assignment.toolchains.items():
            if self._scout and node.toolchains[compiler] != wanted:
                return self._scout.leave_out(
                    node.id, node.host, f"the driver compiles with {wanted}; there: {node.toolchains[compiler]}"
                )
        # Half of a footprint is on the host, but there are two datasets; a fifth of the store is left for slack.
        self._host_bytes = int(0.8 * ray.cluster_resources().get("object_store_memory", 0))
        limit = assignment.options.ranks
        free = None if limit is None else max(0, limit - len(self._fleet))
        gpus = node.gpus[:free]
        cpu_ranks = 0
        if "cpu" in assignment.kinds:
            by_itself = cpu_ranks_for(assignment.needs, len(node.cores), len(self._fleet), self._node_count)
            cpu_ranks = by_itself if free is None or gpus else -(-free // max(1, self._node_count))
            self._node_count -= 1
        if cpu_ranks > len(node.cores):
            self._note(
                f"{cpu_ranks} ranks share the {len(node.cores)} cores of {node.host}, so their timings are noisy."
            )
        seating, home = seat(node.cores, gpus, cpu_ranks, assignment.needs), Home(assignment.parcel, node.scratch)
        if self._is_embedded:
            confine_new_workers(seating.compiler_cpus)
        for place in seating.seats:
            self._fleet.add(node.id, node.host, home, place)
        skills = frozenset(compile_skill(kind, compile_target(node.cpu)) for kind in ("cpu", "cuda"))
        self.pool.add_node(node.id, node.host, home, seating, skills)
        is_blind = assignment.options.strategy in ("exhaustive", "random")
        while not is_blind and self.pool.count(THINKING) < len(self._fleet) // _RANKS_PER_THINKER:
            self.pool.add_thinker(node.id, node.host, home, seating.compiler_cpus)
        self._scheduler.on_capacity(self.pool.count(PREPARING), self._host_bytes, True)

    def _require_progress(self) -> None:
        """Work that nobody is left to do ends the run with a message, and not with a hang."""
        if self._is_stuck("compilers", self.pool.lacks_skill()):
            raise SetupError(f"no compile actor is left. {self.pool.last_loss or self._nothing_free()}")
        if self._is_stuck("ranks", bool(self._assignment.kinds) and not self._fleet):
            raise SetupError(f"no rank is left to measure on. {self._fleet.last_loss or self._nothing_free()}")
        for device, window in self._scheduler.windows.items():
            if self._is_stuck(device, bool(window) and not window.ranks and bool(self._fleet)):
                self._scheduler.give_up(device, f"no rank with this device is left. {self._fleet.last_loss}".strip())

    def _is_stuck(self, what: str, lacking: bool) -> bool:
        if not lacking or self._is_gathering:
            self._stuck_since.pop(what, None)
            return False
        waited_s = time.monotonic() - self._stuck_since.setdefault(what, time.monotonic())
        return self._scout is None or waited_s > self._node_wait_s

    def _nothing_free(self) -> str:
        wanted = "GPU" if "cuda" in self._assignment.kinds else "CPU"
        return f"No usable node has had a free {wanted} for {self._node_wait_s:g} s. Add one, or end other jobs."
