"""--max-error, in a simulated cluster."""

import pytest

from support.simulated import FAST, Cluster, Toy
from warptune.orchestrator.model.options import Options
from warptune.tasks.core.errors import OptionError


class Inexact(Toy):
    """The faster a config is, the larger its error: config x takes 100 + x microseconds, and errs by 1 / (x + 1)."""

    def __init__(self, configs, worse_later=None):
        super().__init__(configs, compile_s=0)
        self.worse_later, self.seen = worse_later, set()

    def time_us(self, device, n, x):
        return 100 + x

    def trial(self, problem, job, rank):
        outcome, seconds = super().trial(problem, job, rank)
        x = job.config["x"]
        error = 1.0 if x == self.worse_later and x in self.seen else 1 / (x + 1)
        self.seen.add(x)
        return outcome._replace(error=error), seconds


def tuned(world, max_error):
    cluster = Cluster(world, [1], max_error=max_error)
    cluster.add_rank(FAST)
    cluster.run()
    return cluster


def test_refused_configs_keep_their_ok_trials_and_take_no_place_in_the_final():
    cluster = tuned(Inexact(20), 0.1)
    assert [x for *_, x in cluster.winners] == [9]
    assert {trial.status for trial in cluster.trials} == {"ok"}
    assert all(one.error <= 0.1 for one in cluster.stored[-1].contestants)


def test_a_config_whose_error_passes_the_limit_only_in_the_final_does_not_win():
    assert [x for *_, x in tuned(Inexact(20, worse_later=9), 0.1).winners] == [10]


def test_a_limit_that_nothing_meets_is_named():
    (state,) = tuned(Inexact(4), 0.1).scheduler.states.values()
    assert state.failure.reason == "no config is within --max-error: the least error is 0.25"


@pytest.mark.parametrize("given", ["tiny", "-1", "nan", "inf", True, [1]])
def test_a_bad_limit_is_refused(given):
    with pytest.raises(OptionError, match="--max-error must be a number"):
        Options.parse({"max_error": given})
