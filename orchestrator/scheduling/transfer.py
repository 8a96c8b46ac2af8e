"""Transfer, at the end of a model-guided search: each geometry tries the others' winners.

That finds what an early finisher could not know, and gives `publish` the times that its rules are fitted to.
"""

import heapq

from warptune.orchestrator.model.problem import distance
from warptune.orchestrator.scheduling.state import SearchState
from warptune.orchestrator.search.protocol import Candidate

_MOST_TRANSFERS = 8
_BUDGET_SHARE = 5  # they come out of a --budget, and take at most a fifth of it
_CONSIDERED = 128  # geometries on either side in the list, so that the cost is linear


def reserve_for(state: SearchState) -> int:
    """How many trials a problem keeps back for the others' winners."""
    if state.plan.ignores_results or len(state.plan.states) < 2:
        return 0
    budget = state.problem.budget
    return _MOST_TRANSFERS if budget is None else min(_MOST_TRANSFERS, budget // _BUDGET_SHARE)


def others_winners(state: SearchState) -> list[Candidate]:
    """The other geometries' winners that a problem has not tried, the nearest geometries' first."""
    problem = state.problem
    nearest: dict[Candidate, float] = {}
    for other in state.plan.states[max(0, problem.number - _CONSIDERED) : problem.number + _CONSIDERED]:
        if other.best and other.best.solver in problem.solvers and not state.is_tried(other.best):
            gap = distance(problem.geometry, other.problem.geometry)
            nearest[other.best] = min(gap, nearest.get(other.best, gap))
    room = state.reserved if problem.budget is None else min(state.reserved, problem.budget - state.spent)
    return heapq.nsmallest(room, filter(problem.is_valid, nearest), key=nearest.__getitem__)
