"""What a run may be asked to do. `wt.tune` takes these as keywords, and `warptune tune` as flags."""

import math
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from warptune.tasks.errors import OptionError, suggest

if TYPE_CHECKING:
    from warptune.orchestrator.search.protocol import StrategyFactory

STRATEGIES = ("auto", "exhaustive", "random")
DEVICES = ("auto", "cuda", "cpu", "all")
OBJECTIVES = ("time", "energy")
DEFAULT_DB = "perfdb"
DEFAULT_TIMEOUT_S = 30.0

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_MAX_SECONDS = 365 * 86400


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    db: Path = Path(DEFAULT_DB)
    solvers: tuple[str, ...] = ()  # empty: all
    strategy: "str | StrategyFactory" = "auto"
    objective: str = "time"
    budget: int | None = None  # trials per geometry, those in the db included
    time_s: float | None = None  # for the whole run
    timeout_s: float = DEFAULT_TIMEOUT_S  # for one run of a kernel
    device: str = "auto"
    ranks: int | None = None
    cores: int | None = None  # per CPU rank
    address: str | None = None
    shard: str | None = None  # "I/N"
    seed: int = 0
    retune: bool = False
    cold: bool = False
    cooldown_s: float = 0.0  # rest after each trial
    compile_only: bool = False
    archs: tuple[str, ...] = ()  # with `compile_only`: GPUs that are not here
    dry_run: bool = False
    bench: bool = False  # only re-time what the db has selected

    def __post_init__(self) -> None:
        for flag, choice, choices in (
            ("strategy", self.strategy, STRATEGIES),
            ("objective", self.objective, OBJECTIVES),
            ("device", self.device, DEVICES),
        ):
            if choice not in choices and not (flag == "strategy" and callable(choice)):
                raise OptionError(f"--{flag}: unknown value {choice!r}. {suggest(str(choice), choices)}")
        for flag, count in (("budget", self.budget), ("ranks", self.ranks), ("cores", self.cores)):
            if count is not None and (not isinstance(count, int) or count < 1):
                raise OptionError(f"--{flag} must be a whole number, 1 or more, not {count!r}.")
        for flag, seconds in (
            ("time", self.time_s),
            ("timeout", self.timeout_s),
            ("cooldown", self.cooldown_s or None),
        ):
            if seconds is not None and not 0 < seconds <= _MAX_SECONDS:
                raise OptionError(f"--{flag} must be more than 0 seconds and at most a year, not {seconds!r}.")
        for arch in self.archs:
            if not re.fullmatch(r"sm_[0-9]{2,3}", arch):
                raise OptionError(f"--arch must look like sm_90, not {arch!r}.")
        if self.objective == "energy" and self.device in ("cpu", "all"):
            raise OptionError(f"--objective energy is for NVIDIA GPUs only. Leave out --device {self.device}.")
        if self.objective == "energy" and self.cold:
            raise OptionError(
                "--objective energy cannot tell a kernel's energy from a cache flush's. Leave out --cold."
            )
        if self.archs and not self.compile_only:
            raise OptionError("--arch goes with --compile-only: a run that measures takes it from the GPU.")

    def to_json(self) -> dict[str, Any]:
        strategy = getattr(self.strategy, "__name__", str(self.strategy))
        return {field.name: getattr(self, field.name) for field in fields(self)} | {
            "db": str(self.db),
            "strategy": strategy,
        }


def parse_duration(duration: str | float, name: str) -> float:
    """Seconds, from a number or from text such as `90s`, `10m` or `1h30m`."""
    text = str(duration).strip().lower()
    if re.fullmatch(r"([0-9]+(\.[0-9]+)? ?[smhd] ?)+", text):
        return sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(r"([0-9.]+) ?([smhd])", text))
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if math.isnan(seconds):
        raise OptionError(f"{name}: {duration!r} is not a duration. Write it like 90s, 10m or 1h30m.")
    return seconds
