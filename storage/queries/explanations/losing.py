"""Why a config was not selected for a geometry."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from warptune.storage.db.perfdb import UNTIMED
from warptune.storage.queries.explanations.contest import ContestRecords, Name, name_of, spelt
from warptune.storage.queries.explanations.winning import Reason, interval, score_of, valid_configs
from warptune.storage.queries.selection import IMPORTED_BUILDS
from warptune.storage.shapes.configs import value_named
from warptune.tasks.core.errors import OptionError, suggest
from warptune.tasks.core.formatting import ratio
from warptune.tasks.core.records import Contestant, Final, Status, Trial, cause_of
from warptune.tasks.core.values import from_key, value_text

SpecCheck = Callable[[str, Mapping[str, str]], str]  # given a solver and values: why the spec rules them out, or ""
_BENCH = "`warptune bench` with --config and --shape times it."
_FAILURES = {
    Status.COMPILE_ERROR: "It did not compile",
    Status.LAUNCH_ERROR: "It could not be launched",
    Status.OUT_OF_MEMORY: "It ran out of memory",
    Status.WRONG_RESULT: "It gave a wrong result",
    Status.CRASHED: "It crashed",
    Status.TIMEOUT: "It did not finish within --timeout",
    Status.TOO_SLOW: "It was cut short, being far slower than the leader",
}


class Fate(NamedTuple):
    """What became of a config."""

    solver: str
    config: str | None  # its key. None if nothing with the values asked for was tried
    score: float | None  # in the search
    reason: Reason


def faster_looking(records: ContestRecords) -> list[Fate]:
    """The configs that were ahead of the winner in the search, fastest first. A finalist stands for its copies."""
    if records.entry is None or records.winner is None:
        return []
    limit = records.scores.get(records.winner, records.entry.score)
    fates = [fate(records, name) for name, own in records.scores.items() if own < limit]
    shown = {records.scores.get(name) for name in records.contestants}
    return [one for one in fates if one.reason.code != "same_binary" or one.score not in shown]


def ask_about(
    records: ContestRecords, solver: str | None, given: Mapping[str, str], check: SpecCheck | None
) -> tuple[list[Fate], int]:
    """For each solver that has these parameters, the fate of its best config with these values; and how many fit."""
    fates, fitting = [], 0
    for one in _solvers(records, solver, given):
        names = _having(given, one, [*records.contestants, *records.latest])
        fitting += len(names)
        if names:
            fates.append(fate(records, min(names, key=lambda name: _standing(records, name)), check))
        else:
            fates.append(Fate(one, None, None, _untried(records, one, given, check)))
    return fates, fitting


def fate(records: ContestRecords, name: Name, check: SpecCheck | None = None) -> Fate:
    reason = _reason(records, name)
    if check and (fault := check(name[0], spelt_values(from_key(name[1])))):
        is_cause = reason.code == "missed_final"
        reason = Reason("ruled_out", fault) if is_cause else Reason(reason.code, f"{reason.text} {fault}")
    return Fate(*name, records.scores.get(name), reason)


def spelt_values(config: Mapping[str, Any]) -> dict[str, str]:
    """A config as --config would give it."""
    return {key: repr(value) if isinstance(value, str) else value_text(value) for key, value in config.items()}


def _standing(records: ContestRecords, name: Name) -> tuple[int, float]:
    """A sort key: the winner, the finalists, those that work, and then the others."""
    trial = records.latest.get(name)
    if trial and trial.status != Status.OK:
        return 3, 0
    if name in records.contestants:
        return name != records.winner, score_of(records.contestants[name])
    return 2, records.scores.get(name, 0)


def _reason(records: ContestRecords, name: Name) -> Reason:
    trial, listed = records.latest.get(name), records.record.listed.get(name[0])
    if name == records.winner:
        return Reason("selected", "It is the selected config.")
    if trial and trial.status not in (Status.OK, UNTIMED):
        return _failure(trial)
    if records.final and not records.final.checked and (trial is None or trial.build in IMPORTED_BUILDS):
        return Reason("imported", "Another tool's file has it, but not as the best. warptune has not timed it.")
    if listed and name[1] not in listed and not records.record.kernel:
        return Reason("ruled_out", "It is no longer among its solver's `configs`.")
    if name in records.contestants:
        return _in_final(records, name)
    assert trial is not None
    return _outside_final(records, trial)


def _failure(trial: Trial) -> Reason:
    what = _FAILURES.get(trial.status, f"Its status is {trial.status}")  # type: ignore[call-overload]
    if trial.status == Status.WRONG_RESULT:
        cause = trial.detail.strip().partition("\n")[0][:300]
    else:
        cause = cause_of(trial.status, trial.detail)
    return Reason(trial.status, f"{what}: {cause}" if cause else f"{what}.")


def _in_final(records: ContestRecords, name: Name) -> Reason:
    assert records.entry is not None
    own, verdict = records.contestants[name], records.verdicts[0]
    if name not in records.eligible:
        return Reason("stale", "It was in the final, but its solver has changed since. Tune again.")
    measure, gap = records.contest.objective, ratio(score_of(own) / records.entry.score)
    if not verdict.upheld:  # ties are known only against the final's own winner
        text = f"The final's winner no longer counts. Among the rest it took {gap} the selected config's {measure}."
        return Reason("lost_final", text)
    bounds = f" ({known})" if (known := interval(records, own)) else ""
    result = f"{gap} the winner's {measure}{bounds}"
    if own.tied:
        return Reason("tied_final", f"It tied in the final, with {result}.")
    return Reason("lost_final", f"It lost the final, with {result}.")


def _outside_final(records: ContestRecords, trial: Trial) -> Reason:
    name, final = name_of(trial), records.final
    if final is None or not final.checked or records.entry is None or name not in records.scores:
        return Reason("no_final", "It works, but no final stands that could have selected it.")
    if _is_inexact(records, trial):
        fault = "is not known to be within" if trial.error is None else f"of {trial.error:.1e} is above"
        return Reason("inexact", f"Its error {fault} --max-error {final.max_error:g}.")
    for other, finalist in records.contestants.items():
        if trial.executable and finalist.executable == trial.executable:
            outcome = ", which is the selected config." if other == records.winner else ", which stood for both."
            outcome += f" {_reason(records, other).text}" * (other != records.winner)
            return Reason("same_binary", f"It has the same binary and launch as {spelt(other)}{outcome}")
    for verdict in records.verdicts[1:]:
        if verdict.choice and verdict.choice[:3:2] == name:
            own, ours = records.amount(verdict.choice.score), records.amount(records.entry.score)
            return Reason(
                "other_final", f"It won another run's final at {own}, but was not in this one, won at {ours}."
            )
    for earlier in reversed(records.finals):
        for one in earlier.contestants:
            if name_of(one) == name and one.build == trial.build:
                return _in_another_final(earlier, one)
    return _in_search(records, trial)


def _in_another_final(final: Final, own: Contestant) -> Reason:
    victor, absent = final.contestants[final.winner], "was not in the one that selects"
    if own is victor:
        return Reason("missed_final", f"It won an earlier final, but {absent}. --spec says if it is ruled out now.")
    if own.tied:
        return Reason("tied_final", f"It tied in another final with {spelt(name_of(victor))}, and {absent}.")
    return Reason("lost_final", f"It lost another final to {spelt(name_of(victor))}, and {absent}.")


def _is_inexact(records: ContestRecords, trial: Trial) -> bool:
    limit = records.final.max_error if records.final else None
    return limit is not None and (trial.error is None or trial.error > limit)


def _in_search(records: ContestRecords, trial: Trial) -> Reason:
    own = records.scores[name_of(trial)]
    allowed = (name for name, one in records.latest.items() if one.time_us and not _is_inexact(records, one))
    working = [records.scores[name] for name in allowed]
    place = f"in place {1 + sum(other < own for other in working):,} of {len(working):,}"
    text = (
        f"It came {place} in the search, with {ratio(own / min(working))} the best {records.contest.objective} there."
    )
    is_leader = own <= min(records.scores.get(name, score_of(one)) for name, one in records.contestants.items())
    assert records.final is not None
    if trial.run != records.final.run and any(one.final.run == trial.run for one in records.verdicts):
        rule = "The run that held the final did not know of it, as before a merge."
    elif records.age(trial) > records.age(records.final):
        rule = "It was timed after the final."
    elif records.is_pruned:
        rule = "It was not in the final that selects, and earlier ones have been pruned."
    elif is_leader:
        rule = "The run that held the final did not know of it, or the spec or --solver left it out."
    else:
        rule = "Only the first few go on to the final, and only if they are close to the best."
    return Reason("missed_final", f"{text} {rule} Tune again.") if is_leader else Reason("slower", f"{text} {rule}")


def _untried(records: ContestRecords, solver: str, given: Mapping[str, str], check: SpecCheck | None) -> Reason:
    if check and (fault := check(solver, given)):
        return Reason("ruled_out", fault)
    if _having(given, solver, map(name_of, records.stale)):
        return Reason("stale", f"It was tried before its solver changed, and not since. {_BENCH}")
    if _having(given, solver, map(name_of, records.imported)):
        return Reason("imported", f"Only another tool has tried it, and such times never reach a final. {_BENCH}")
    spills = any(one.solver == solver and one.spill_bytes for one in records.trials)
    dropped = ", or it was dropped unmeasured for spilling too many registers" * spills
    if check:
        causes = f"The spec allows it, but no search has picked it{dropped}. {_BENCH}"
    elif 0 < valid_configs(records) <= len(records.latest):  # no proof: the spec may have had others when they were
        causes = "As many configs were tried as are valid, so the spec probably rules it out. Add --spec to check."
    else:
        causes = f"No search has picked it{dropped}, or the spec rules it out. Add --spec to tell which."
    return Reason("not_tried", f"It has no trial on this geometry. {causes}")


def _solvers(records: ContestRecords, solver: str | None, given: Mapping[str, str]) -> list[str]:
    """The solvers that were asked about. A name that none has is an error."""
    params = {name: set(records.record.parameters.get(name, ())) for name in records.record.solvers}
    for name, config in {*records.latest, *records.contestants}:
        params.setdefault(name, set()).update(from_key(config))
    if solver is not None and solver not in params:
        raise OptionError(f"--solver: {records.record.name} has no solver {solver!r}. {suggest(solver, params)}")
    asked = [solver] if solver is not None else list(params)
    if fitting := [name for name in asked if given.keys() <= params[name]]:
        return fitting
    known = sorted({name for one in asked for name in params[one]})
    if unknown := [name for name in given if name not in known]:
        raise OptionError(f"--config: there is no parameter {unknown[0]!r}. {suggest(unknown[0], known)}")
    raise OptionError(f"--config: no one solver has all of {', '.join(given)}. `warptune list SPEC` shows them.")


def _having(given: Mapping[str, str], solver: str, names: Iterable[Name]) -> list[Name]:
    """Those configs of a solver that have the values which `given` spells."""
    configs = {name: from_key(name[1]) for name in names if name[0] == solver}
    for parameter, text in given.items():
        values = {repr(one[parameter]): one[parameter] for one in configs.values() if parameter in one}
        try:
            wanted = repr(value_named(parameter, text, list(values.values())))
        except OptionError:
            return []
        configs = {name: one for name, one in configs.items() if parameter in one and repr(one[parameter]) == wanted}
    return list(configs)
