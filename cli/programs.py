"""The per-rank, section and global lines of outside programs."""

from collections.abc import Iterator, Sequence

from warptune.cli.entries import RATE_HEADERS, rate_cells
from warptune.cli.layout import Row, styled, table, wrap
from warptune.cli.text import choice, count, microseconds
from warptune.orchestrator.results import Breakdown, ProgramRank, ProgramSection
from warptune.tasks.values import as_text


def lines(programs: Sequence[Breakdown], width: int, most: int | None = None) -> Iterator[str]:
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
