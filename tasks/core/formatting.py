"""Numbers, configs and geometries as text, the same in a terminal, a notebook and the report."""

import math
import re
from collections.abc import Mapping

from warptune.tasks.core.fields import Field
from warptune.tasks.core.records import Entry, Mark
from warptune.tasks.core.values import Scalar, Value, as_text

MISSING = "-"


def count(amount: int, noun: str, plural: str = "") -> str:
    plural = plural or (noun[:-1] + "ies" if noun.endswith("ry") else noun + "s")
    return f"{amount:,} {noun if amount == 1 else plural}"


def number(value: float | None) -> str:
    """A number as text: three significant digits, or all before the point."""
    if value is None or not math.isfinite(value):
        return MISSING
    if value and not 0.001 <= abs(value) < 1e9:
        return f"{value:.2g}"
    rounded = abs(float(f"{value:.3g}"))
    return f"{value:,.{max(0, 2 - math.floor(math.log10(rounded))) if value else 0}f}"


def microseconds(time_us: float | None) -> str:
    if time_us is None:
        return MISSING
    scale, unit = (1e6, "s") if time_us >= 999_500 else (1e3, "ms") if time_us >= 999.5 else (1, "us")
    return f"{number(time_us / scale)} {unit}"


def microjoules(energy_uj: float) -> str:
    return microseconds(energy_uj).removesuffix("s") + "J"


def clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}" if minutes >= 60 else f"{minutes}:{second:02}"


def ratio(value: float | None) -> str:
    return MISSING if value is None else f"{factor(value)}x"


def factor(value: float) -> str:
    return f"{value:.2f}" if 0.1 <= value < 10 else number(value)


def speedup(slow_us: float | None, fast_us: float | None) -> float | None:
    return slow_us / fast_us if slow_us and fast_us else None


def choice(solver: str, config: Mapping[str, Value]) -> str:
    if list(config) == sorted(config):  # as a perf-db holds it, with P10 before P2
        config = {name: config[name] for name in sorted(config, key=_by_number)}
    return f"{solver} {as_text(config)}".rstrip()


def _by_number(name: str) -> str:
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name)


def short_geometry(geometry: Mapping[str, Scalar], fields: Mapping[str, Field]) -> str:
    """A geometry as text, in the fields' order, and without the values that are their field's default."""
    ordered = {name: geometry[name] for name in fields if name in geometry} | dict(geometry)
    given = {name: value for name, value in ordered.items() if name not in fields or value != fields[name].default}
    return as_text(given or ordered)


def remarks(entry: Entry) -> list[str]:
    tied = [f"tied with {count(entry.ties, 'other config')}"] if entry.ties else []
    tied += [f"error {entry.error:.1e}"] if entry.error and Mark.INEXACT not in entry.marks else []
    if entry.energy_uj:
        default = f", default {microjoules(entry.default_energy_uj)}" if entry.default_energy_uj else ""
        tied.insert(0, f"{microjoules(entry.energy_uj)} a call{default}")
    doubts = ["not checked by warptune"] if not entry.checked else [] if entry.confirmed else ["unconfirmed"]
    return tied + doubts + entry.mark_texts
