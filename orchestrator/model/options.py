"""What a run may be asked to do.

An option is a field of `Options`, which gives its flag and default, and a key of `TuneKeywords`, which gives the
types that `wt.tune` accepts for it. The command line and `help(wt.tune)` are built from those two.
"""

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Self, TypedDict

from warptune.orchestrator.search.effort import DEFAULT_EFFORT, EFFORTS
from warptune.tasks.core.devices import typical_gpu
from warptune.tasks.core.errors import OptionError, suggest
from warptune.tasks.core.platform import BUILT_IN, all_kinds, is_kind, platform_of
from warptune.tasks.core.text import is_address
from warptune.tasks.core.values import as_tuple

if TYPE_CHECKING:
    from warptune.orchestrator.search.protocol import StrategyFactory

STRATEGIES = ("auto", "exhaustive", "random")
DEVICES = ("auto", *BUILT_IN, "all")  # and the kinds of installed platforms, which are too slow to find for --help
OBJECTIVES = ("time", "energy")
DEFAULT_DB = "perfdb"
DB_FORMS = "a folder or s3://BUCKET/PREFIX"
DEFAULT_TIMEOUT_S = 30.0

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_MAX_SECONDS = 365 * 86400
_LONGEST_LABEL = 200


class Flag(NamedTuple):
    """How the command line spells an option. One with no metavar is a switch, and `N` stands for a whole number."""

    name: str
    metavar: str
    help: str
    choices: Sequence[str] = ()  # for the shell's completion


class BenchKeywords(TypedDict, total=False):
    """The options that `wt.bench` takes."""

    db: str | os.PathLike[str]
    label: str | None
    timeout: str | float
    device: str
    ranks: int | None
    cores: int | None
    address: str | None
    wait: str | float | None
    exclude: str | Iterable[str]
    min_ranks: int
    cold: bool


class SearchKeywords(TypedDict, total=False):
    """The options that `replay` takes."""

    strategy: "str | StrategyFactory"
    effort: str
    budget: int | None
    seed: int


class TuneKeywords(BenchKeywords, SearchKeywords, total=False):
    """The options that `wt.tune` takes."""

    solvers: str | Iterable[str]
    objective: str
    max_error: float | None
    time: str | float | None
    shard: str | None
    retune: bool
    widen: bool
    cooldown: str | float
    compile_only: bool
    archs: str | Iterable[str]
    dry_run: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """A run's options, parsed and checked. A field's keyword is its name without the unit `_s`."""

    solvers: Annotated[tuple[str, ...], Flag("--solver", "NAME", "Only this solver. Repeatable.")] = ()
    db: Annotated[Path | str, Flag("--db", "DB", f"The perf-db to resume from and add to: {DB_FORMS}.")] = Path(
        DEFAULT_DB
    )
    label: Annotated[str | None, Flag("--label", "TEXT", "A name for the run, such as a commit.")] = None
    strategy: Annotated[
        "str | StrategyFactory",
        Flag("--strategy", "NAME", f"How to search: {', '.join(STRATEGIES)} or FILE.py:NAME.", STRATEGIES),
    ] = "auto"
    effort: Annotated[str, Flag("--effort", "LEVEL", f"How long to search: {', '.join(EFFORTS)}.", tuple(EFFORTS))] = (
        DEFAULT_EFFORT
    )
    objective: Annotated[
        str, Flag("--objective", "NAME", "What to minimise: time, or energy on a GPU.", OBJECTIVES)
    ] = "time"
    max_error: Annotated[
        float | None, Flag("--max-error", "ERROR", "Select no config whose relative error is larger, such as 1e-5.")
    ] = None
    budget: Annotated[int | None, Flag("--budget", "N", "Trials per geometry, those in the perf-db included.")] = None
    time_s: Annotated[
        float | None, Flag("--time", "DURATION", "Limit for the whole run, such as 90s, 10m or 1h30m.")
    ] = None
    timeout_s: Annotated[float, Flag("--timeout", "DURATION", "Limit for one call of a kernel.")] = DEFAULT_TIMEOUT_S
    device: Annotated[str, Flag("--device", "KIND", f"Where to measure: {', '.join(DEVICES)}.", DEVICES)] = "auto"
    ranks: Annotated[int | None, Flag("--ranks", "N", "How many ranks (measuring processes) to use.")] = None
    cores: Annotated[int | None, Flag("--cores", "N", "Cores for each CPU rank.")] = None
    address: Annotated[str | None, Flag("--address", "HOST:PORT", "Join this Ray cluster.")] = None
    wait_s: Annotated[
        float | None,
        Flag("--wait", "DURATION", "How long to wait for a cluster's nodes: 60s, or 10m with an autoscaler."),
    ] = None
    exclude: Annotated[tuple[str, ...], Flag("--exclude", "HOST", "Leave this node alone. Repeatable.")] = ()
    min_ranks: Annotated[int, Flag("--min-ranks", "N", "Measure only while there are this many ranks.")] = 1
    shard: Annotated[str | None, Flag("--shard", "I/N", "Do part I of N of the job; merge joins the parts.")] = None
    seed: Annotated[int, Flag("--seed", "N", "Seed of the search.")] = 0
    retune: Annotated[bool, Flag("--retune", "", "Measure afresh what the perf-db already holds.")] = False
    widen: Annotated[bool, Flag("--widen", "", "Also search around a recorded kernel's own configs.")] = False
    cold: Annotated[bool, Flag("--cold", "", "Time with cold hardware caches.")] = False
    cooldown_s: Annotated[float, Flag("--cooldown", "DURATION", "Rest after each trial.")] = 0.0
    compile_only: Annotated[bool, Flag("--compile-only", "", "Fill the binary cache, and measure nothing.")] = False
    archs: Annotated[
        tuple[str, ...],
        Flag("--arch", "ARCH", "With --compile-only or --dry-run: an absent GPU, as sm_90 or gfx942. Repeatable."),
    ] = ()
    dry_run: Annotated[bool, Flag("--dry-run", "", "Show what would be measured, and change nothing.")] = False
    bench: bool = False  # only re-time what the db has selected

    @classmethod
    def parse(cls, keywords: BenchKeywords | SearchKeywords) -> Self:
        """Converts keywords as users give them: durations as text, a strategy as a file, one value for several."""
        from warptune.orchestrator.search.registry import load_strategy  # too slow an import for --help

        values: dict[str, Any] = {}
        given: Mapping[str, Any] = keywords
        for keyword, value in given.items():
            field = FIELDS[keyword]
            if field.name != keyword and value is not field.default:
                value = parse_duration(value, f"--{keyword}")
            elif field.default == ():
                value = as_tuple(value)
            elif keyword == "max_error" and value is not None:
                value = _parse_error(value)
            elif keyword == "db":
                if not isinstance(value, str | os.PathLike):
                    raise OptionError(f"--db must be {DB_FORMS}, not {value!r:.80}.")
                value = value if is_address(os.fspath(value)) else Path(value)
            elif keyword == "strategy":
                value = load_strategy(value)
            values[field.name] = value
        return cls(**values)

    def __post_init__(self) -> None:
        for flag, choice, choices in (
            ("strategy", self.strategy, STRATEGIES),
            ("effort", self.effort, tuple(EFFORTS)),
            ("objective", self.objective, OBJECTIVES),
            ("device", self.device, DEVICES if self.device in DEVICES else ("auto", *all_kinds(), "all")),
        ):
            if choice not in choices and not (flag == "strategy" and callable(choice)):
                raise OptionError(f"--{flag}: unknown value {choice!r}. {suggest(str(choice), choices)}")
        for flag, count in (
            ("budget", self.budget),
            ("ranks", self.ranks),
            ("cores", self.cores),
            ("min-ranks", self.min_ranks),
        ):
            if count is not None and (not isinstance(count, int) or count < 1):
                raise OptionError(f"--{flag} must be a whole number, 1 or more, not {count!r}.")
        for flag, seconds in (
            ("time", self.time_s),
            ("timeout", self.timeout_s),
            ("cooldown", self.cooldown_s or None),
            ("wait", self.wait_s or None),
        ):
            if seconds is not None and not 0 < seconds <= _MAX_SECONDS:
                raise OptionError(f"--{flag} must be more than 0 seconds and at most a year, not {seconds!r}.")
        if self.label is not None and not (isinstance(self.label, str) and 0 < len(self.label) <= _LONGEST_LABEL):
            raise OptionError(f"--label must be text of 1 to {_LONGEST_LABEL} characters, such as a commit's hash.")
        if self.min_ranks > (self.ranks or math.inf):
            raise OptionError(f"--min-ranks {self.min_ranks} is more than --ranks {self.ranks}. Change one of them.")
        if not all(isinstance(host, str) for host in self.exclude):
            raise OptionError(f"--exclude takes hosts' names, not {self.exclude!r}.")
        for arch in self.archs:
            typical_gpu(arch)  # raises unless a platform knows it
        if (
            self.objective == "energy"
            and self.device != "auto"
            and not (is_kind(self.device) and platform_of(self.device).measures_energy)
        ):
            raise OptionError(f"--objective energy is for NVIDIA GPUs only. Leave out --device {self.device}.")
        if self.objective == "energy" and self.cold:
            raise OptionError(
                "--objective energy cannot tell a kernel's energy from a cache flush's. Leave out --cold."
            )
        if self.archs and not (self.compile_only or self.dry_run):
            raise OptionError(
                "--arch goes with --compile-only or --dry-run: a run that measures takes it from the GPU."
            )

    @property
    def follows_effort(self) -> bool:
        """Whether --effort decides when the search ends. A budget, a time limit or another strategy overrides it."""
        return self.strategy == "auto" and self.budget is None and self.time_s is None

    def to_json(self) -> dict[str, Any]:
        strategy = getattr(self.strategy, "__name__", str(self.strategy))
        return {field.name: getattr(self, field.name) for field in fields(self)} | {
            "db": str(self.db),
            "strategy": strategy,
        }


FIELDS = {field.name.removesuffix("_s"): field for field in fields(Options)}  # by keyword


def _parse_error(given: Any) -> float:
    try:
        error = float(given)
    except (TypeError, ValueError):
        error = math.nan
    if not 0 <= error < math.inf or isinstance(given, bool):
        raise OptionError(f"--max-error must be a number, zero or more, such as 1e-5, not {given!r}.")
    return error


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
