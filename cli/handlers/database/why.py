"""Runs `show --why`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

from warptune.cli.handlers.database.opening import opened
from warptune.cli.terminal.layout import INDENT, Row, styled, table, wrap
from warptune.cli.terminal.output import Output
from warptune.storage.queries.explanations import winning
from warptune.storage.queries.explanations.contest import ContestRecords, name_of, read_contest, spelt
from warptune.storage.queries.explanations.losing import Fate, ask_about, faster_looking, spelt_values
from warptune.storage.queries.filters import Filter, Query
from warptune.storage.shapes.configs import DEFAULT_CONFIG, parse_config
from warptune.tasks.core.errors import OptionError
from warptune.tasks.core.formatting import (
    MISSING,
    choice,
    count,
    microjoules,
    microseconds,
    ratio,
    short_geometry,
)
from warptune.tasks.core.records import Contestant, Trial, cause_of
from warptune.tasks.core.values import from_key

_MOST_LISTED = 5
_OF_A_CONTESTANT = ("time_us", "energy_uj", "speedup", "speedup_low", "speedup_high", "tied")


def run(query: Query, config: str | None, solver: str | None, spec: str | None, *, as_json: bool) -> None:
    output = Output(as_json)
    with opened(query.db) as db:
        records = read_contest(db, Filter(db, query))
    check, edits = None, []
    if spec is not None:
        from warptune.cli.handlers.database import ruled_out  # it imports the compilers

        current = ruled_out.current_spec(spec, records.contest)
        check, edits = partial(ruled_out.refusal, records.contest, current), ruled_out.edits(records, current)
    reasons = [*winning.why_it_won(records), *edits]
    document = _to_json(records, reasons)
    if config is None and solver is None:
        return output.result(document, _winner_lines(records, reasons, output.width))
    if config == DEFAULT_CONFIG:
        solver, given = _default(records, solver)
    else:
        given = parse_config(config or "")
    fates, fitting = ask_about(records, solver, given, check)
    document["asked"] = list(map(_fate_to_json, fates))
    heading = _heading(records, edits if records.entry else reasons, output.width)
    output.result(document, chain(heading, _asked_lines(records, given, fates, fitting, output.width)))


def _default(records: ContestRecords, solver: str | None) -> tuple[str, dict[str, str]]:
    """The default that the final timed, which may depend on the geometry, or else the spec's."""
    name, values = records.record.default_solver, records.record.default_config
    if records.final and records.verdicts[0].default:
        name, values = records.verdicts[0].default.solver, from_key(records.verdicts[0].default.config)
    if solver not in (None, name):
        raise OptionError(f"--config default: a perf-db knows only the default of {name}. Spell out the values.")
    return name, spelt_values(values)


def _to_json(records: ContestRecords, reasons: Sequence[winning.Reason]) -> dict[str, Any]:
    final = records.final
    return {
        **records.contest._asdict(),
        "geometry": from_key(records.contest.geometry),
        "selected": records.entry and records.entry.to_json(),
        "reasons": [reason._asdict() for reason in reasons],
        "final": final
        and {
            "id": final.id,
            "host": final.host,
            "contestants": [
                {"solver": one.solver, "config": from_key(one.config), "roles": _roles(records, one)}
                | {name: getattr(one, name) for name in _OF_A_CONTESTANT}
                for one in sorted(final.contestants, key=winning.score_of)
            ],
        },
        "tried": len(records.latest),
        "valid_configs": winning.valid_configs(records) or None,
        "stale": len(records.stale),
        "failures": list(map(_failure_to_json, winning.failures(records))),
        "faster_looking": list(map(_fate_to_json, faster_looking(records))),
    }


def _failure_to_json(group: Sequence[Trial]) -> dict[str, Any]:
    first, configs = group[0], [from_key(one.config) for one in group]
    cause = cause_of(first.status, first.detail)
    return {"solver": first.solver, "status": first.status, "cause": cause, "configs": configs}


def _fate_to_json(fate: Fate) -> dict[str, Any]:
    config = fate.config and from_key(fate.config)
    return {"solver": fate.solver, "config": config, "score": fate.score, **fate.reason._asdict()}


def _roles(records: ContestRecords, contestant: Contestant) -> list[str]:
    assert records.final is not None
    is_default = records.final.contestants.index(contestant) == records.final.default
    name = name_of(contestant)
    roles = {
        "selected": name == records.winner,
        "default": is_default,
        "tied": contestant.tied and records.verdicts[0].upheld,  # with the final's own winner
        "withdrawn": name not in records.eligible,
    }
    return [role for role, holds in roles.items() if holds]


def _heading(records: ContestRecords, reasons: Sequence[winning.Reason], width: int) -> Iterator[str]:
    contest, entry = records.contest, records.entry
    geometry = short_geometry(from_key(contest.geometry), records.record.fields)
    yield styled(f"{contest.operation} {geometry}".rstrip() + f" on {contest.device}", "bold")
    selected = entry and f"Selected: {choice(entry.solver, entry.config)}, at {records.amount(entry.score)}."
    yield from wrap(selected or "No config is selected.", width)
    for reason in reasons:
        yield from wrap(reason.text, width)


def _winner_lines(records: ContestRecords, reasons: Sequence[winning.Reason], width: int) -> Iterator[str]:
    yield from _heading(records, reasons, width)
    if records.final and records.final.checked:
        yield from ("", "In the final:")
        rows = [_contestant_row(records, one) for one in sorted(records.final.contestants, key=winning.score_of)]
        yield from table(["config", ">time", ">energy", ">vs winner", ">95% interval", ""], rows, width)
    yield ""
    yield from wrap(winning.searched(records), width)
    for group in (groups := winning.failures(records))[:_MOST_LISTED]:
        first, cause = group[0], cause_of(group[0].status, group[0].detail)
        example = f"{', such as' if len(group) > 1 else ':'} {spelt(name_of(first))}"
        yield from wrap(f"{len(group):,} {first.status}{example}{f': {cause}' if cause else ''}", width, INDENT)
    if len(groups) > _MOST_LISTED:
        yield f"{INDENT}... and {count(len(groups) - _MOST_LISTED, 'more cause')}, which --json gives"
    if faster := faster_looking(records):
        own = records.winner and records.scores.get(records.winner)
        rival = f"the winner's {records.amount(own)}" if own else "the winner"
        yield from ("", f"These looked faster than {rival}, but a search's times are rough:")
        for fate in faster[:_MOST_LISTED]:
            yield from _fate_lines(records, fate, {}, width)
    if len(faster) > _MOST_LISTED:
        yield f"... and {len(faster) - _MOST_LISTED:,} more, which --json gives"


def _contestant_row(records: ContestRecords, one: Contestant) -> Row:
    assert records.entry is not None
    energy = microjoules(one.energy_uj) if one.energy_uj else MISSING
    gap = [ratio(winning.score_of(one) / records.entry.score), winning.interval(records, one)]
    gap = ["", ""] if name_of(one) == records.winner else gap
    return Row([spelt(name_of(one)), microseconds(one.time_us), energy, *gap, ", ".join(_roles(records, one))])


def _asked_lines(
    records: ContestRecords, given: Mapping[str, str], fates: Sequence[Fate], fitting: int, width: int
) -> Iterator[str]:
    yield ""
    if fitting > sum(fate.config is not None for fate in fates):
        yield f"{fitting:,} configs that were tried fit. The best{' of each solver' * (len(fates) > 1)}:"
    for fate in fates:
        yield from _fate_lines(records, fate, given, width)


def _fate_lines(records: ContestRecords, fate: Fate, given: Mapping[str, str], width: int) -> Iterator[str]:
    searched = f": {records.amount(fate.score)} in the search" if fate.score else ""
    yield choice(fate.solver, given if fate.config is None else from_key(fate.config)) + searched
    yield from wrap(fate.reason.text, width, INDENT)
