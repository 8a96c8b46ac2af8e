"""What `tune` prints when it ends."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from warptune.cli.terminal.layout import INDENT, Row, styled, table, wrap
from warptune.cli.views import entries, rates
from warptune.orchestrator.model import results
from warptune.tasks.core.formatting import count, number
from warptune.tasks.core.records import RunState, Status, without_numbers
from warptune.tasks.core.values import as_text, grouped

MOST_WINNERS = 100  # for each operation and device
MOST_FAILURES = 20
MOST_BINARIES = 20  # for each solver and device
MOST_CONFIGS = 5  # for each cause of failure
MOST_PROGRAMS = 10
MOST_REASONS = 8
MOST_LATE = 3
MOST_ALIKE = 5  # geometries that failed for one cause
NOTABLE_SHARE = 0.2

_ENDINGS = {
    RunState.PARTIAL: "Partial (--time ran out)",
    RunState.INTERRUPTED: "Interrupted",
    RunState.FAILED: "Failed",
}


def summary(result: results.TuneResult, width: int, *, profile: bool, whole: bool) -> Iterator[str]:
    """The report of a run that measured or compiled. With `whole`, a config is never broken over lines."""
    yield from entries.winners(result.winners, width, MOST_WINNERS, whole=whole)
    yield from rates.lines(rates.of_winners(result.winners), width)
    yield from entries.program_lines(result.programs, width, MOST_PROGRAMS)
    yield from _binaries(result.binaries, width)
    yield from _section("Failures", _failures(result.failures, width, whole))
    yield from _section("No working config", _unsolved(result.unsolved, width))
    if result.ranks:
        yield from _section("Ranks", _ranks(result.ranks, width))
        yield from _section("Global", _global(result.totals, len(result.ranks), width))
    if profile:
        yield from _section("Profile", _profile(result, width))
    yield from (styled(line, "bold") for line in wrap(counts(result), width))


def plan(result: results.TuneResult, width: int) -> Iterator[str]:
    lines = result.plan
    for (operation, device), own in grouped(lines, lambda line: (line.operation, line.device)).items():
        headers = ["solver", ">configs", ">geometries", ">trials"]
        yield from _section(f"{operation} on {device}", table(headers, list(map(_plan_row, own)), width))
    yield from _section("No working config", _unsolved(result.unsolved, width))
    reused = f", and {result.reused:,} reused" if result.reused else ""
    yield styled(f"Dry run: {count(sum(line.trials for line in lines), 'trial')} would be measured{reused}.", "bold")


def _plan_row(line: results.PlanLine) -> Row:
    skipped = [f"skips {count(n, 'geometry')}: {why}" for why, n in line.skipped.items()]
    invalid = [f"skips {number(100 * share)}% of its configs: {why}" for why, share in line.invalid.items()]
    cells = [line.solver, f"{line.space:,}", f"{line.geometries:,}", f"{line.trials:,}"]
    return Row(cells, [*_at_most(skipped), *_at_most(invalid)])


def _at_most(reasons: list[str]) -> list[str]:
    more = len(reasons) - MOST_REASONS
    return [*reasons[:MOST_REASONS], f"... and {count(more, 'other reason')}"] if more > 0 else reasons


def _section(title: str, lines: Iterator[str]) -> list[str]:
    body = list(lines)
    return [styled(title, "bold"), *body, ""] if body else []


def counts(result: results.TuneResult) -> str:
    ending = _ENDINGS.get(RunState(result.state), "Finished")
    took = f" after {number(result.totals.wall_s)} s" if result.totals.wall_s else ""
    return (
        f"{ending}{took}: {result.measured:,} measured, {result.reused:,} reused{_copied(result)}, "
        f"{result.compiled:,} compiled, {result.cached:,} cached."
    )


def _binaries(binaries: Sequence[results.BinaryLine], width: int) -> Iterator[str]:
    """A table for each GPU solver, with the configs that spill most at its top."""
    tables: defaultdict[str, dict[tuple[str, str], tuple[int, ...]]] = defaultdict(dict)
    for line in binaries:
        if line.registers is not None:
            rows = tables[f"{line.operation} on {line.device}, solver {line.solver}"]
            row = as_text(line.config) or line.solver, "" if line.status == Status.OK else line.status
            figures = line.registers, line.spill_bytes or 0, line.shared_bytes or 0
            rows[row] = tuple(map(max, figures, rows.get(row, figures)))  # over the geometries
    for title, rows in tables.items():
        ranked = sorted(rows, key=lambda row: -rows[row][1])
        shown = [Row([row[0], *(f"{figure:,}" for figure in rows[row]), row[1]]) for row in ranked[:MOST_BINARIES]]
        lines = list(table(["config", ">registers", ">spilled B", ">shared B", "status"], shown, width))
        if rest := ranked[MOST_BINARIES:]:
            lines.append(f"... and {len(rest):,} more that spill no more than these, which --json gives")
        yield from _section(title, iter(lines))


def _failures(groups: Sequence[results.FailureGroup], width: int, whole: bool) -> Iterator[str]:
    ranked = sorted(groups, key=lambda group: -group.count)
    most = len(groups) if any(group.configs for group in groups) else MOST_FAILURES  # no perf-db has the rest
    for group in ranked[:most]:
        device = f" on {group.device}" if group.device else ""
        yield styled(f"{group.count:,} {group.status} in {group.operation}{device}, solver {group.solver}", "yellow")
        if group.cause:
            yield from wrap(group.cause, width, INDENT)
        yield from wrap(f"for example: {group.example}", width, INDENT, whole=whole)
        for config in group.configs[1:MOST_CONFIGS]:
            yield from wrap(f"also: {as_text(config)}", width, INDENT, whole=whole)
        if others := group.configs[MOST_CONFIGS:]:
            yield f"{INDENT}... and {count(len(others), 'more config')}, which --json gives"
    if rest := ranked[most:]:
        trials = count(sum(group.count for group in rest), "trial")
        yield f"... and {trials} with {count(len(rest), 'other cause')}, which `show --trials` lists"


def _unsolved(geometries: Sequence[results.Unsolved], width: int) -> Iterator[str]:
    late = [geometry for geometry in geometries if geometry.reason.startswith(results.OUT_OF_TIME)]
    if len(late) > MOST_LATE:
        yield styled(f"{count(len(late), 'geometry')} for which {results.OUT_OF_TIME}", "red")
        geometries = [geometry for geometry in geometries if not geometry.reason.startswith(results.OUT_OF_TIME)]
    for alike in grouped(geometries, _cause).values():
        is_many = len(alike) > MOST_ALIKE
        for geometry in alike[: 1 if is_many else None]:
            others = f", and {len(alike) - 1:,} more geometries with this cause" * is_many
            title = f"{geometry.operation} {as_text(geometry.geometry)} on {geometry.device}{others}"
            yield from (styled(line, "red") for line in wrap(title, width))
            for line in geometry.reason.splitlines():
                yield from wrap(line, width, INDENT)


def _cause(geometry: results.Unsolved) -> tuple[str, ...]:
    return geometry.operation, geometry.device, without_numbers(geometry.reason.partition("\n")[0])


def _ranks(ranks: Sequence[results.RankLine], width: int) -> Iterator[str]:
    """A table for each host and device, since their names would fill the line."""
    headers = [">rank", "slot", ">trials", ">finals", ">restarts", ">busy", *entries.RATE_HEADERS]
    for (host, device), own in grouped(ranks, lambda rank: (rank.host, rank.device)).items():
        yield from wrap(f"{host}: {device}", width)
        yield from table(headers, list(map(_rank_row, own)), width)


def _rank_row(rank: results.RankLine) -> Row:
    counts = (f"{amount:,}" for amount in (rank.trials, rank.finals, rank.restarts))
    cells = [str(rank.rank), rank.slot, *counts, f"{rank.busy:.0%}", *entries.rate_cells(rank.rates)]
    ranked = sorted(rank.sections.items(), key=lambda section: -section[1])
    sections = ", ".join(f"{name} {number(seconds)} s" for name, seconds in ranked if seconds)
    return Row(cells, [*sections.splitlines(), *rank.detail.splitlines()])


def _global(totals: results.GlobalLine, ranks: int, width: int) -> Iterator[str]:
    whole = Row(["whole run", number(totals.wall_s), *entries.rate_cells(totals.rates)])
    tuning_s = totals.wall_s - totals.setup_s
    tuning = Row(["without set-up", number(tuning_s), *entries.rate_cells(totals.rates_without_setup)])
    yield from table(["", ">seconds", *entries.RATE_HEADERS], [whole, tuning], width)
    imbalance = f"; imbalance between ranks {totals.imbalance:.0%}" if ranks > 1 else ""
    yield f"{number(totals.trials_per_s)} trials/s{imbalance}"


def _profile(result: results.TuneResult, width: int) -> Iterator[str]:
    total = result.totals.wall_s or sum(result.profile.values())
    if not total or not result.profile:
        return
    rows = [Row([phase, f"{seconds:,.2f}", f"{seconds / total:.0%}"]) for phase, seconds in result.profile.items()]
    yield from table(["phase", ">seconds", ">share"], rows, width)
    ranked = sorted(result.profile.items(), key=lambda item: -item[1])
    notable = [f"{phase} ({seconds / total:.0%})" for phase, seconds in ranked if seconds / total > NOTABLE_SHARE]
    yield from wrap(f"Over {NOTABLE_SHARE:.0%} of the time: {', '.join(notable) or 'no phase'}.", width)


def _copied(result: results.TuneResult) -> str:
    """Says which reused trials are no sign of an earlier run."""
    return f" ({result.copied:,} from identical binaries)" if result.copied else ""
