"""Holds one final on a rank: checks the contestants, times them in alternation, and audits them."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

from warptune.tasks.runner import audit
from warptune.tasks.runner.device.arena import Arena
from warptune.tasks.runner.finals import AnySampler, pick_winner, scores_of, turns
from warptune.tasks.runner.messages import Batch, Job, Outcome
from warptune.tasks.runner.timing import KernelSampler
from warptune.tasks.spec.dataset import RECHECK_SEED, SEARCH_SEED

SMALL_BYTES = 1 << 20  # of a footprint, up to which an audit costs little
_AUDITED_LEADERS = 2  # where it does: the runner-up is selected if the winner ever proves wrong


class Steps(Protocol):
    """What a final shares with a trial. `Runner` implements it."""

    has_room: bool

    def checked(self, job: Job, arena: Arena, leader_us: float | None = None, when: str = "") -> AnySampler: ...
    def accuracy(self, arena: Arena) -> dict[str, Any]: ...
    def take_energy(self, sampler: AnySampler) -> None: ...
    def cool_down(self) -> None: ...
    def audit(self, sampler: KernelSampler) -> None: ...
    def outcome(self, job: Job, sampler: AnySampler) -> Outcome: ...
    def attempt(self, job: Job, arena: Arena, failures: list[Outcome]) -> AbstractContextManager[None]: ...


class FinalRunner:
    """One final. A contestant that fails any step leaves it, and the others go on."""

    def __init__(self, steps: Steps, batch: Batch, inputs: Callable[[int], Arena]) -> None:
        """`inputs` gives the arena of a seed; `~n` stands for the operation's `check_arguments[n]`."""
        self._steps, self._inputs = steps, inputs
        self._jobs = {job.id: job for job in batch.jobs}
        self._incumbents = batch.incumbents
        self._samplers: dict[int, AnySampler] = {}
        self._accuracies: dict[int, dict[str, Any]] = {}
        self._failures: list[Outcome] = []
        self._watched: set[int] = set()
        self._audited: set[int] = set()
        self._reference_fault = ""
        self.notes: list[str] = []  # about the fresh inputs

    def run(self) -> Iterator[None]:
        """Holds the final, and yields after each step as a sign of life."""
        self._reference_fault = self._inputs(SEARCH_SEED).dataset.reference_fault
        is_small = self._inputs(SEARCH_SEED).dataset.footprint <= SMALL_BYTES
        for job in self._jobs:
            yield from self._attempt(job, SEARCH_SEED, self._enter)
        for job in turns(self._samplers, self._incumbents) if self._samplers else ():
            yield from self._attempt(job, self._next_seed(job), self._sample)
        fresh = self._inputs(RECHECK_SEED).dataset
        self.notes = fresh.notes if fresh.reference_fault else []
        self._reference_fault = self._reference_fault or fresh.reference_fault
        for number, further in enumerate(fresh.further):
            for job in list(self._samplers):
                yield from self._attempt(job, ~number, partial(self._steps.checked, when=f"on {further.maker}, "))
        # An audit can only make a config slower or reject it, so those that lose anyway need none.
        while due := self._unaudited(leaders=_AUDITED_LEADERS if is_small else 0):
            yield from self._audit(due[0])

    def outcomes(self) -> Iterator[Outcome]:
        yield from self._failures
        for job, sampler in self._samplers.items():
            outcome = self._steps.outcome(self._jobs[job], sampler)
            yield outcome._replace(reference_fault=self._reference_fault, **self._accuracies[job])

    def _attempt(self, job: int, seed: int, step: Callable[[Job, Arena], object]) -> Iterator[None]:
        arena, failed = self._inputs(seed), len(self._failures)
        with self._steps.attempt(self._jobs[job], arena, self._failures):
            step(self._jobs[job], arena)
        if len(self._failures) > failed:
            self._samplers.pop(job, None)
        yield

    def _next_seed(self, job: int) -> int:
        """The datasets take turns. Without room for both, they change places only once."""
        rounds = len(self._samplers[job].samples)
        return RECHECK_SEED if rounds % 2 or (rounds and not self._steps.has_room) else SEARCH_SEED

    def _kernels(self) -> dict[int, KernelSampler]:
        """The contestants that are no outside programs, the fastest first."""
        ranked = sorted(self._samplers.items(), key=lambda entry: statistics.median(entry[1].samples))
        return {job: sampler for job, sampler in ranked if isinstance(sampler, KernelSampler)}

    def _unaudited(self, leaders: int) -> list[int]:
        """Those that have had no audit, of the winner and so many of the fastest."""
        kernels = list(self._kernels())
        return [job for job in (self._winner(), *kernels[:leaders]) if job in kernels and job not in self._audited]

    def _enter(self, job: Job, arena: Arena) -> None:
        self._samplers[job.id] = self._steps.checked(job, arena)
        self._accuracies[job.id] = self._steps.accuracy(arena)

    def _sample(self, job: Job, arena: Arena) -> None:
        sampler = self._samplers[job.id]
        sampler.use(arena)
        sampler.take_checked("in the final, ")
        # Only calls in a row can pass their check and still leave writes, which would spoil the others' results.
        if isinstance(sampler, KernelSampler) and sampler.most_in_a_row > 1 and job.id not in self._watched:
            self._watched.add(job.id)
            audit.require_finished_on_return(sampler)
        self._steps.take_energy(sampler)
        self._steps.cool_down()

    def _audit(self, job: int) -> Iterator[None]:
        self._audited.add(job)
        if self._steps.has_room:  # whether it skips may depend on its inputs
            yield from self._attempt(job, SEARCH_SEED, self._audit_calls_in_a_row)
        if job in self._samplers:
            yield from self._attempt(job, RECHECK_SEED, self._audit_the_rest)

    def _audit_calls_in_a_row(self, job: Job, arena: Arena) -> None:
        sampler = self._kernels()[job.id]
        sampler.use(arena)
        audit.require_work_in_every_call(sampler)

    def _audit_the_rest(self, job: Job, arena: Arena) -> None:
        sampler = self._kernels()[job.id]
        sampler.use(arena)
        self._steps.audit(sampler)

    def _winner(self) -> int:
        jobs = list(self._samplers)
        incumbents = [jobs.index(job) for job in self._incumbents if job in jobs]
        return jobs[pick_winner([scores_of(one) for one in self._samplers.values()], incumbents)] if jobs else -1
