"""What each `--effort` asks of a search that has neither a budget nor a time limit."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Effort:
    """When a search may stop. The counts hold on any machine, and the seconds can only make it go on."""

    small_space: int  # valid configs, up to which all are measured, whatever they cost
    cheap_s: float  # if all that are left take no longer, they are measured too
    patience: int  # trials with no gain, for a geometry with many neighbours to learn from
    lone_patience: int  # more, for one with none, times its steepness: how much its configs' speeds differ
    least_steepness: float
    cheap_trial_s: float  # with a new binary. Patience rises steeply as a trial's price falls to this
    percent_s: float  # what it is worth to make one geometry 1% faster
    large_gain: float  # a share of a geometry's time that is worth one more trial, whatever that costs
    thrift: float = 1.0  # the power to which seconds count in the choice of a config
    screens_spills: bool = True

    def typical_trials(self, geometries: int) -> int:
        """About how many trials a geometry takes, for the progress bar and --dry-run."""
        return 4 * self.patience + self.lone_patience // geometries


EFFORTS = {  # in rising order
    "quick": Effort(
        small_space=16,
        cheap_s=0.3,
        patience=3,
        lone_patience=12,
        least_steepness=0.0,
        cheap_trial_s=0.015,
        percent_s=0.01,
        large_gain=0.05,
    ),
    "normal": Effort(
        small_space=32,
        cheap_s=1.0,
        patience=6,
        lone_patience=32,
        least_steepness=0.0,
        cheap_trial_s=0.034,
        percent_s=0.05,
        large_gain=0.02,
    ),
    "thorough": Effort(
        small_space=200,
        cheap_s=30.0,
        patience=20,
        lone_patience=48,
        least_steepness=1.0,
        cheap_trial_s=0.2,
        percent_s=math.inf,
        large_gain=0.002,
        thrift=0.25,
        screens_spills=False,
    ),
}
DEFAULT_EFFORT = "normal"
