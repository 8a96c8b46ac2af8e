"""The end of a model-guided search: each geometry tries the others' winners.

That finds what an early finisher could not know, and gives `publish` the times that its rules are fitted to.
"""

import heapq

from warptune.orchestrator.hints import distance
from warptune.orchestrator.problem import Problem
from warptune.orchestrator.search.protocol import Candidate

_MOST_CROSSINGS = 8
_BUDGET_SHARE = 5  # they come out of a --budget, and take at most a fifth of it
_CONSIDERED = 128  # geometries on either side in the list, so that the cost is linear


def reserve_for(problem: Problem) -> int:
    if problem.device_op.ignores_results or len(problem.device_op.problems) < 2:
        return 0
    return _MOST_CROSSINGS if problem.budget is None else min(_MOST_CROSSINGS, problem.budget // _BUDGET_SHARE)


def others_winners(problem: Problem) -> list[Candidate]:
    """Those that it has not tried, the nearest geometries' first."""
    around = problem.device_op.problems[max(0, problem.number - _CONSIDERED) : problem.number + _CONSIDERED]
    nearest: dict[Candidate, float] = {}
    for other in around:
        if other.best and other.best.solver in problem.solvers and not problem.is_tried(other.best):
            gap = distance(problem.geometry, other.geometry)
            nearest[other.best] = min(gap, nearest.get(other.best, gap))
    room = problem.reserved if problem.budget is None else min(problem.reserved, problem.budget - problem.spent)
    return heapq.nsmallest(room, filter(problem.is_valid, nearest), key=nearest.__getitem__)
