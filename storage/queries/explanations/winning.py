"""Why a geometry's winner won, or why it has none."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from warptune.storage.db.perfdb import UNTIMED
from warptune.storage.queries.explanations.contest import ContestRecords, Name, name_of, spelt
from warptune.storage.queries.selection import is_confirmed
from warptune.tasks.core.formatting import count, factor, ratio
from warptune.tasks.core.records import Contestant, Final, Objective, Status, Trial, cause_of, score, without_numbers
from warptune.tasks.core.values import grouped


class Reason(NamedTuple):
    """A code for scripts, which docs/report.md lists, and the same in sentences."""

    code: str
    text: str


def score_of(contestant: Contestant) -> float:
    return score(contestant.time_us, contestant.energy_uj)


def why_it_won(records: ContestRecords) -> list[Reason]:
    """The rule that decided, and then any reason to doubt it."""
    if records.entry is None or records.final is None or records.winner is None:
        return [_no_winner(records)]
    marks = [Reason("marked", f"It carries a mark of doubt ({text}).") for text in records.entry.mark_texts]
    return [_decision(records, records.final, records.winner), *_other_finals(records), *marks]


def _no_winner(records: ContestRecords) -> Reason:
    working = any(one.status == Status.OK for one in records.latest.values())
    if records.finals and (not records.verdicts or working) and _has_changed(records, last := records.finals[-1]):
        winner = spelt(name_of(last.contestants[last.winner]))
        return Reason("stale", f"{winner} won the last final, but its solver has changed since. Tune again.")
    if not records.trials and records.stale:
        return Reason("stale", "Its solvers have changed since every one of its trials. Tune again.")
    if not working:
        return Reason("nothing_works", "No config that was tried gave a time.")
    if records.finals:
        return Reason("withdrawn", "No config of its last final counts any more. Tune again.")
    return Reason("no_final", "Only a final selects, and none was held: the run ended early, or is still going.")


def _has_changed(records: ContestRecords, final: Final) -> bool:
    """Whether its winner's solver has changed or gone."""
    winner = final.contestants[final.winner]
    return records.record.builds.get(winner.solver) != winner.build


def _decision(records: ContestRecords, final: Final, name: Name) -> Reason:
    if not final.checked:
        return Reason("imported", "It was the best in another tool's file. warptune has not checked or timed it.")
    if not records.verdicts[0].upheld:
        first = name_of(final.contestants[final.winner])
        fault = "has given a wrong result since" if is_wrong(records, first) else "is no longer in the spec"
        return Reason("fallback", f"{spelt(first)} won the final, but {fault}. This is the best of the rest.")
    winner, is_time = final.contestants[final.winner], final.objective == Objective.TIME
    rivals = sorted((one for one in final.contestants if one is not winner), key=score_of)
    if not rivals:
        return Reason("unopposed", "It was the only config in the final.")
    rival, best = rivals[0], "fastest" if is_time else "most frugal"
    if score_of(rival) < score_of(winner):
        tie = f"{spelt(name_of(rival))} was ahead in the final, but by less than the noise."
        if _won_before(records, final, name):
            return Reason("tie_previous_winner", f"{tie} In a tie the previous winner stays, and this was it.")
        if final.default == final.winner:
            return Reason("tie_default", f"{tie} In a tie the default stays, and this is it.")
        pruned = " In a tie the previous winner stays, but the last final has been pruned." * records.is_pruned
        return Reason("tie", tie + pruned)
    if tied := sum(one.tied for one in rivals):
        others = count(tied, "other config")
        return Reason("tie", f"It was the {best} in the final, but within the noise of {others}.")
    gap = f"{ratio(score_of(rival) / score_of(winner))} {'as long' if is_time else 'the energy'}"
    bounds = f" ({known})" if (known := interval(records, rival)) else ""
    return Reason("clear", f"It was clearly the {best} in the final: the next took {gap}{bounds}.")


def interval(records: ContestRecords, contestant: Contestant) -> str:
    """The 95% interval of a contestant's score over the selected one's. Known only for time, and a final's winner."""
    if records.contest.objective != Objective.TIME or not records.verdicts[0].upheld:
        return ""
    low, high = contestant.speedup_low, contestant.speedup_high
    return f"{factor(low)}-{factor(high)}" if 0 < low <= high < float("inf") and not low == high == 1 else ""


def is_wrong(records: ContestRecords, name: Name) -> bool:
    return name in records.latest and records.latest[name].status == Status.WRONG_RESULT


def _won_before(records: ContestRecords, final: Final, name: Name) -> bool:
    """Whether it won a final that this one replaced, or else the last one before an edit."""
    earlier = [one for one in records.finals if records.age(one) < records.age(final)]
    replaced = [one for one in earlier if one.id in final.supersedes] if final.supersedes else earlier[-1:]
    return any(name_of(one.contestants[one.winner]) == name for one in replaced)


def _other_finals(records: ContestRecords) -> Iterator[Reason]:
    others = records.verdicts[1:]
    rivals = {one.choice[:3:2]: one.choice.score for one in reversed(others) if one.choice}
    rivals = {name: value for name, value in rivals.items() if name != records.winner}
    listed = "; ".join(f"{spelt(name)} at {records.amount(value)}" for name, value in sorted(rivals.items())[:3])
    lowest = f"so the lowest {records.contest.objective} counts. Tune again to settle it."
    settling = [one for one in records.verdicts if is_confirmed([one, *records.verdicts])]
    if rivals and settling:
        rule = "This final decides, since it timed their winners too."
        if any(one.choice and one.choice[:3:2] != records.winner for one in settling):
            rule = f"Several finals timed all the winners, {lowest}"
        yield Reason("finals_disagree", f"Finals of other runs chose otherwise: {listed}. {rule}")
    elif rivals:
        yield Reason(
            "unconfirmed",
            f"It is unconfirmed. Runs that did not know of each other, as before a merge, chose otherwise: {listed}. "
            f"No final chose among them all, {lowest}",
        )


def searched(records: ContestRecords) -> str:
    """How much of the space was tried, in sentences."""
    tried, valid = len(records.latest), valid_configs(records)
    text = f"The search tried {count(tried, 'config')}"
    if tried == valid > 0:
        text = f"The search tried all {count(tried, 'valid config')}"
    elif tried < valid:
        text += f" of about {valid:,} valid ones"
    solvers = Counter(solver for solver, _ in records.latest)
    if len(solvers) > 1:
        text += ": " + ", ".join(f"{amount:,} of {solver}" for solver, amount in solvers.most_common())
    stale = f" Left out: {count(len(records.stale), 'trial')} of solvers that have changed since."
    return f"{text}.{stale if records.stale else ''}"


def valid_configs(records: ContestRecords) -> int:
    """About how many configs were valid when the selecting final was held. 0 if that is unknown."""
    return records.final.valid_configs if records.final else 0


def failures(records: ContestRecords) -> list[list[Trial]]:
    """The configs that failed or were cut short, grouped by cause, the most common first."""
    failed = (one for one in records.latest.values() if one.status not in (Status.OK, UNTIMED))
    groups = grouped(failed, lambda one: (one.solver, one.status, without_numbers(cause_of(one.status, one.detail))))
    return sorted(groups.values(), key=lambda group: -len(group))
