"""Selected configs, and the ranks and sections of outside programs, as `tune`, `show` and `lookup` print them."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from warptune.cli.terminal.layout import Row, columns, styled, table, width_of, wrap
from warptune.orchestrator.model.results import Breakdown, ProgramRank, ProgramSection, Rates, Winner
from warptune.tasks.core.fields import Field
from warptune.tasks.core.formatting import (
    MISSING,
    choice,
    count,
    factor,
    microseconds,
    number,
    ratio,
    remarks,
    short_geometry,
    speedup,
)
from warptune.tasks.core.records import CacheMode, Entry, Objective
from warptune.tasks.core.values import as_text, grouped

RATE_HEADERS = (">GFLOP/s", ">GB/s", ">GPts/s", ">FLOP/B")


def rate_cells(rates: Rates) -> list[str]:
    return [number(rate) for rate in (rates.gflops, rates.gbytes_per_s, rates.gpoints_per_s, rates.intensity)]


def against_default(entry: Entry) -> str:
    """The speed-up with its interval. Where the interval holds 1, the final could not tell the two apart."""
    gain = speedup(entry.default_time_us, entry.time_us)
    if gain is None or entry.speedup_interval is None:
        return ratio(gain)
    low, high = entry.speedup_interval
    if gain == low == high == 1:
        return "is default"
    return f"{'tie' if low <= 1 <= high else ratio(gain)} ({factor(low)}-{factor(high)})"


def winners(all_winners: Sequence[Winner], width: int, most: int, *, whole: bool) -> Iterator[str]:
    """A table and the means for each operation and device. The means count the winners past `most` too."""
    for title, group in grouped(all_winners, lambda winner: _title(winner.entry)).items():
        baselines = list(dict.fromkeys(name for winner in group for name in winner.baselines_us))
        in_column = baselines if len(baselines) == 1 and len(baselines[0]) <= 10 else []
        headers = ["geometry", ">time", "vs default", *(f">vs {name}" for name in in_column), *RATE_HEADERS]
        yield styled(title, "bold")
        yield from table(headers, [_winner_row(winner, in_column) for winner in group[:most]], width, whole=whole)
        if len(group) > most:
            yield f"... and {len(group) - most:,} more, which `show` lists"
        yield from _means(group, baselines, width)
        yield ""


def selected(
    entries: Sequence[Entry], fields: Mapping[tuple[str, str], Mapping[str, Field]], width: int | None
) -> Iterator[str]:
    """Yields tables of entries. With no `width`, each entry is one line, for grep."""
    for index, (title, group) in enumerate(grouped(entries, _title).items()):
        known = fields[group[0].operation, group[0].device]
        headers = ["geometry", ">time", "vs default"]
        cells = [[short_geometry(e.geometry, known), microseconds(e.time_us), against_default(e)] for e in group]
        choices = ["; ".join([choice(entry.solver, entry.config), *remarks(entry)]) for entry in group]
        header, *lines = columns([*headers, "config"], [[*row, text] for row, text in zip(cells, choices, strict=True)])
        yield from [""] if index else []
        yield styled(title, "bold")
        if width is None or max(map(width_of, lines)) <= width:
            yield from (styled(header, "dim"), *lines)
        else:
            yield from table(headers, [Row(row, [text]) for row, text in zip(cells, choices, strict=True)], width)


def _title(entry: Entry) -> str:
    cache = "" if entry.cache == CacheMode.WARM else f", {entry.cache} caches"
    objective = "" if entry.objective == Objective.TIME else f", tuned for {entry.objective}"
    return f"{entry.operation} on {entry.device}{cache}{objective}"


def _winner_row(winner: Winner, in_column: Sequence[str]) -> Row:
    entry = winner.entry
    gains = {name: ratio(speedup(time_us, entry.time_us)) for name, time_us in winner.baselines_us.items()}
    cells = [winner.geometry, microseconds(entry.time_us), against_default(entry)]
    cells += [gains.get(name, MISSING) for name in in_column]
    notes = remarks(entry) + [
        f"{gain} vs {name}" for name, gain in gains.items() if name not in (*in_column, entry.solver)
    ]
    if entry.solver in winner.baselines_us and winner.tuned_us is not None:
        notes.append(f"best tuned config {microseconds(winner.tuned_us)}")
    return Row([*cells, *rate_cells(winner.rates)], ["; ".join([choice(entry.solver, entry.config), *notes])])


def _means(group: Sequence[Winner], baselines: Sequence[str], width: int) -> Iterator[str]:
    rivals = [[winner.entry.default_time_us for winner in group]]
    rivals += [[winner.baselines_us.get(name) for winner in group] for name in baselines]
    contenders: dict[str, Sequence[float | None]] = {"selected": [winner.entry.time_us for winner in group]}
    if baselines and any(winner.tuned_us for winner in group):
        contenders["best tuned config"] = [winner.tuned_us for winner in group]
    rows = [Row([name, *(_mean(rival, times) for rival in rivals)]) for name, times in contenders.items()]
    if any(cell != MISSING for row in rows for cell in row.cells[1:]):
        headers = [f"geometric mean of {len(group):,}", *(f">vs {name}" for name in ("default", *baselines))]
        yield ""
        yield from table(headers, rows, width)


def _mean(slow_us: Sequence[float | None], fast_us: Sequence[float | None]) -> str:
    """The geometric mean of the speed-ups, and how many geometries it covers unless that is all."""
    gains = [gain for gain in map(speedup, slow_us, fast_us) if gain]
    if not gains:
        return MISSING
    return ratio(statistics.geometric_mean(gains)) + ("" if len(gains) == len(fast_us) else f" (of {len(gains):,})")


def program_lines(programs: Sequence[Breakdown], width: int, most: int | None = None) -> Iterator[str]:
    for program in programs[:most]:
        entry = program.entry
        title = f"{entry.operation} {as_text(entry.geometry)} on {entry.device}: {choice(entry.solver, entry.config)}"
        yield from (styled(line, "bold") for line in wrap(title, width))
        total = Row(["global", "", "", _time(program.seconds), *rate_cells(program.rates)])
        yield from table(["rank", "host", "shape", ">time", *RATE_HEADERS], [*map(_rank, program.ranks), total], width)
        headers = ["section", ">share", ">longest", ">on rank", ">imbalance", *RATE_HEADERS]
        yield from table(headers, list(map(_section, program.sections)), width)
        if len(program.ranks) > 1:
            yield f"imbalance between ranks {program.imbalance:.0%}"
        yield ""
    if most is not None and len(programs) > most:
        yield f"... and {count(len(programs) - most, 'more program')}, which `show --sections` lists"
        yield ""


def _rank(rank: ProgramRank) -> Row:
    cells = [str(rank.rank), rank.host, "x".join(map(str, rank.shape)), _time(rank.seconds), *rate_cells(rank.rates)]
    return Row(cells, [", ".join(f"{name} {_time(seconds)}" for name, seconds in rank.sections.items())])


def _section(section: ProgramSection) -> Row:
    cells = [f"{section.share:.0%}", _time(section.seconds), str(section.slowest_rank), f"{section.imbalance:.0%}"]
    return Row([section.name, *cells, *rate_cells(section.rates)])


def _time(seconds: float) -> str:
    return microseconds(1e6 * seconds)
