"""What each `--effort` asks of a search that has neither a budget nor a time limit."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Effort:
    """When a search may stop. The counts hold on any machine, and the seconds can only make it go on."""

    small_space: int  # valid configs, up to which all are measured, whatever they cost
    cheap_s: float  # if all that are left take no longer, they are measured too
    patience: int  # trials with no gain, for a geometry with many neighbours to learn from
    lone_patience: int  # more, for one with none
    percent_s: float  # what it is worth to make one geometry 1% faster

    def typical_trials(self, geometries: int) -> int:
        """About how many trials a geometry takes, for the progress bar and --dry-run."""
        return 3 * self.patience + 2 * self.lone_patience // geometries


EFFORTS = {  # in rising order
    "quick": Effort(small_space=16, cheap_s=0.3, patience=4, lone_patience=6, percent_s=0.02),
    "normal": Effort(small_space=32, cheap_s=1.0, patience=8, lone_patience=12, percent_s=0.1),
    "thorough": Effort(small_space=200, cheap_s=30.0, patience=16, lone_patience=48, percent_s=math.inf),
}
DEFAULT_EFFORT = "normal"
