"""A small stand-in for the scheduler, which drives a strategy over a function from configs to times."""

import math
import random
from collections import deque

from warptune.orchestrator.search.protocol import Candidate, Search


class Problem:
    def __init__(self, number, geometry, time_us, valid, solvers=(0,)):
        self.number, self.geometry, self.weight, self.solvers = number, geometry, 1.0, solvers
        self.time_us, self.is_valid = time_us, valid
        self.tried, self.results = {}, []
        self.compiled, self.trial_s, self.compile_s = set(), 1.0, 0.0

    def is_tried(self, candidate):
        return candidate in self.tried

    def cost_s(self, candidate):
        return self.trial_s + (0 if candidate in self.compiled else self.compile_s)

    def best_us(self, trials=None):
        return min((time_us for time_us in self.results[:trials] if time_us is not None), default=math.inf)


def drive(
    factory, spaces, problems, budget, seed=0, *, defaults=(), hints=(), outstanding=4, window=None, lag=0, watch=None
):
    """Results return in a random order. A job's result returns `lag` trials later, or when nothing else is left."""
    search = Search(spaces=spaces, defaults=defaults, problems=problems, budget=budget, seed=seed, hints=lambda: hints)
    strategy, rng, compiled = factory(search), random.Random(seed), set()
    waiting, opened, flying, jobs, clock, stalls = deque(problems), deque(), {}, deque(), 0, 0

    def start(problem, candidates):
        for candidate in candidates:
            assert problem.is_valid(candidate)
            assert not problem.is_tried(candidate)
            problem.tried[candidate] = None
            compiled.add(candidate)
            flying[problem.number].append(candidate)

    while waiting or opened:
        while waiting and len(opened) < (window or len(problems)):
            problem = waiting.popleft()
            problem.compiled, flying[problem.number] = compiled, []
            start(problem, [c for c in defaults if c.solver in problem.solvers and problem.is_valid(c)])
            opened.append(problem)
        problem = opened.popleft()
        mine = flying[problem.number]
        room = min(outstanding - len(mine), (budget or math.inf) - len(problem.tried))
        proposed = strategy.ask(problem, room) if room > 0 else None
        assert len(proposed or ()) <= max(room, 0)
        start(problem, proposed or ())
        while job := strategy.next_job():
            jobs.append((clock + lag, job()))
        stalls = 0 if mine or jobs or proposed is None else stalls + 1
        assert stalls <= len(opened) + 1, "it waits for nothing"
        if mine or proposed is not None:
            opened.append(problem)
        if mine and (proposed != [] or not jobs or lag):
            candidate = mine.pop(rng.randrange(min(len(mine), max(2, outstanding // 2))))
            problem.results.append(problem.time_us(candidate))
            strategy.tell(problem, candidate, problem.results[-1])
            clock += 1
            if watch:
                watch(strategy, problem)
        while jobs and (jobs[0][0] <= clock or not mine):
            strategy.job_done(jobs.popleft()[1])
    return strategy


def first_valid(space, problem):
    return next(c for n in range(space.size) if problem.is_valid(c := Candidate(0, n)))
