"""Which strategy a run uses."""

from collections.abc import Iterable
from functools import partial
from itertools import islice
from operator import index
from pathlib import Path
from typing import cast

from warptune.orchestrator.search import protocol
from warptune.orchestrator.search.effort import Effort
from warptune.orchestrator.search.guided.strategy import Guided
from warptune.orchestrator.search.sampling import Exhaustive, Random, can_list
from warptune.tasks.core.errors import OptionError, SpecError, call_spec, suggest
from warptune.tasks.spec.loading import run_file


def make_strategy(
    choice: str | protocol.StrategyFactory, search: protocol.Search, effort: Effort, most_valid: int
) -> protocol.Strategy:
    """Makes the chosen strategy. `most_valid` is about how many valid configs the geometry with the most has."""
    if not isinstance(choice, str):
        return _Supervised(choice, search)
    is_small = most_valid <= (search.budget or effort.small_space) and all(map(can_list, search.spaces))
    if choice == "auto" and (search.timed or not is_small):
        return Guided(search, effort, most_valid)
    return Random(search) if choice == "random" else Exhaustive(search)


class _Supervised:
    """A user's strategy, whose mistakes become messages."""

    def __init__(self, factory: protocol.StrategyFactory, search: protocol.Search) -> None:
        strategy = call_spec("the strategy", factory, search)
        self._spaces, self._strategy = search.spaces, strategy
        if not all(callable(getattr(strategy, name, None)) for name in ("ask", "tell")):
            raise SpecError("a strategy needs the methods ask(problem, limit) and tell(problem, candidate, time_us).")
        # It is Modelling or Forecasting only if the user's is.
        if isinstance(strategy, protocol.Modelling):
            self.next_job = partial(call_spec, "the strategy's next_job", strategy.next_job)
            self.job_done = partial(call_spec, "the strategy's job_done", strategy.job_done)
        elif hasattr(strategy, "next_job"):
            raise SpecError("a strategy that has next_job() needs job_done(result) too.")
        if isinstance(strategy, protocol.Forecasting):
            self.expected_gain = partial(call_spec, "the strategy's expected_gain", _as_gain, strategy)

    def ask(self, problem: protocol.SearchProblem, limit: int) -> list[protocol.Candidate] | None:
        answer = call_spec("the strategy's ask", self._strategy.ask, problem, limit)
        if answer is None:
            return None
        candidates = call_spec("reading what the strategy's ask returned", _as_candidates, answer, limit)
        for candidate in candidates:
            exists = candidate.solver in problem.solvers and 0 <= candidate.config < self._spaces[candidate.solver].size
            if not exists or not problem.is_valid(candidate) or problem.is_tried(candidate):
                raise SpecError(
                    f"the strategy proposed {candidate}, which is not a valid, untried config. "
                    "Filter with problem.is_valid and problem.is_tried."
                )
        return candidates

    def tell(self, problem: protocol.SearchProblem, candidate: protocol.Candidate, time_us: float | None) -> None:
        call_spec("the strategy's tell", self._strategy.tell, problem, candidate, time_us)


def _as_gain(strategy: protocol.Forecasting, problem: protocol.SearchProblem) -> float:
    return float(strategy.expected_gain(problem))


def _as_candidates(answer: Iterable[protocol.Candidate], limit: int) -> list[protocol.Candidate]:
    return list(
        dict.fromkeys(protocol.Candidate(index(solver), index(config)) for solver, config in islice(answer, limit))
    )


def load_strategy(choice: str | protocol.StrategyFactory) -> str | protocol.StrategyFactory:
    """Loads a user's strategy from FILE.py:NAME. Any other choice is returned as it is, for `Options` to judge."""
    if not isinstance(choice, str) or not (":" in choice or choice.endswith(".py")):
        return choice
    file, _, name = choice.rpartition(":")
    if not file or not name.isidentifier():
        raise OptionError(f"--strategy: write {choice!r} as FILE.py:NAME, with the name of a class in that file.")
    try:
        text = Path(file).read_bytes()
    except OSError as error:
        raise OptionError(f"--strategy: cannot read {file}: {error.strerror}. Check the path.") from None
    module = run_file(str(Path(file).resolve()), text)
    if not callable(factory := vars(module).get(name)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise OptionError(f"--strategy: {file} has no class or function {name!r}. {suggest(name, own)}")
    return cast(protocol.StrategyFactory, factory)
