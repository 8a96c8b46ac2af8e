"""Failed trials by solver and by cause, and the geometries that have no winner."""

from collections import Counter
from collections.abc import Iterator

from matplotlib.ticker import MaxNLocator

from warptune.reporting import plotting
from warptune.reporting.facts import ReportData
from warptune.reporting.markup import Html, folded, join, left_out, legible, note, percent, row, table, tag
from warptune.storage.queries.failure_counts import NO_FAILURES, Cause, Outcomes, failures_in
from warptune.tasks.core.formatting import choice, count
from warptune.tasks.core.records import Status
from warptune.tasks.core.values import from_key

_COLOURS: dict[str, str] = {
    Status.COMPILE_ERROR: plotting.SKY,
    Status.WRONG_RESULT: plotting.RED,
    Status.LAUNCH_ERROR: plotting.BLUE,
    Status.OUT_OF_MEMORY: plotting.ORANGE,
    Status.CRASHED: plotting.INK,
    Status.TIMEOUT: plotting.PINK,
}
_MOST_BARS = 8
_MOST_CAUSES, _MOST_UNSOLVED = 40, 100
_LOG_LINES, _LOG_WIDTH = 20, 200


def unsolved(facts: ReportData) -> list[tuple[str, str, str]]:
    """The operation, device and geometry of each problem that has trials, and no selected config."""
    return sorted(facts.outcomes.tried - {(one.entry.operation, one.entry.device, one.key) for one in facts.standings})


def failures(facts: ReportData) -> Iterator[Html]:
    outcomes = facts.outcomes
    stopped = outcomes.with_status(Status.TOO_SLOW)
    yield note(
        f"{outcomes.failed:,} of {count(outcomes.trials, 'trial')} failed." if outcomes.failed else "No trial failed.",
        f" Not counted as failures: {stopped:,} that were stopped early as too slow to win." if stopped else "",
    )
    if outcomes.failed:
        charts = tag("div.pair", _by_cause(outcomes), _by_solver(outcomes))
        yield tag("article", charts, *_causes(facts))
    if missing := unsolved(facts):
        headers = ["Geometry", "Device"]
        rows = (row(headers, facts.describe(op, on, from_key(key)), on) for op, on, key in missing[:_MOST_UNSOLVED])
        yield tag(
            "article.long",
            tag("h3", f"{count(len(missing), 'geometry')} with trials and no winner"),
            note("No config works, or the run has not held the final. Tuning again holds it, or gives the reason."),
            left_out(_MOST_UNSOLVED, len(missing), "geometry"),
            table(headers, rows),
        )


def _by_cause(outcomes: Outcomes) -> Html:
    causes = outcomes.causes[:_MOST_BARS]
    axes = plotting.labelled_rows([f"{legible(one.solver, 20)}: {one.cause or _words(one.status)}" for one in causes])
    bars = axes.barh(range(len(causes)), [one.count for one in causes], 0.24, color=[_colour(c.status) for c in causes])
    axes.bar_label(bars, [f"{one.count:,} {legible(_words(one.status), 14)}" for one in causes], padding=4, size=10)
    axes.set(xlim=(0, 1.6 * causes[0].count), xlabel="failed trials")
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    return plotting.chart("The most common causes", plotting.svg(axes, "causes"), kind="causes")


def _by_solver(outcomes: Outcomes) -> Html:
    failing = [(place, statuses) for place, statuses in outcomes.statuses.items() if failures_in(statuses)]
    shown = sorted(failing, key=lambda item: (-failures_in(item[1]), item[0]))[:_MOST_BARS]
    labels = [
        f"{legible(operation, 18)} {legible(solver, 22)}: {failures_in(statuses):,} of {statuses.total():,}"
        for (operation, solver), statuses in shown
    ]
    axes = plotting.labelled_rows(labels)
    legend: dict[str, str] = {}
    for place, (_, statuses) in enumerate(shown):
        shares: Counter[str] = Counter()
        for status, amount in sorted(statuses.items()):
            if status not in NO_FAILURES:
                shares[_colour(status)] += amount
                legend[_colour(status)] = _words(status) if status in _COLOURS else "other"
        left = 0.0
        for colour, amount in shares.items():
            axes.barh(
                place, 100 * amount / statuses.total(), 0.24, left, color=colour, edgecolor="white", linewidth=0.5
            )
            left += 100 * amount / statuses.total()
    axes.set_xlabel("share of the solver's trials")
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:g}%")
    keys = [(plotting.Symbol(colour), name) for colour, name in legend.items()]
    cut = left_out(len(shown), len(failing), "solver")
    return plotting.chart("Failures by solver", plotting.svg(axes, "solvers"), keys, cut, kind="solvers")


def _causes(facts: ReportData) -> Iterator[Html]:
    outcomes, headers = facts.outcomes, [">Trials", "Solver", "Status", "Cause, and an example"]
    shown = outcomes.causes[:_MOST_CAUSES]
    rows = (
        row(headers, f"{one.count:,}", f"{one.operation} {one.solver}", _words(one.status), _example(facts, one))
        for one in shown
    )
    yield note("Causes that differ only in their numbers are counted as one.")
    yield table(headers, rows)
    if rest := outcomes.failed - sum(one.count for one in shown):
        rarer = f"{count(rest, 'failure')} ({percent(rest, outcomes.failed)}) with other causes"
        yield tag("p.cut", f"Left out: {rarer}. warptune show --trials lists every one.")


def _example(facts: ReportData, cause: Cause) -> Html:
    geometry = facts.describe(cause.operation, cause.device, from_key(cause.geometry))
    where = f"{geometry} on {cause.device}: {choice(cause.solver, from_key(cause.config))}"
    lines = cause.detail.strip().expandtabs().splitlines()
    kept = [legible(line, _LOG_WIDTH) for line in lines[:_LOG_LINES]]
    kept += [f"({count(len(lines) - _LOG_LINES, 'more line')} left out)"] if len(lines) > _LOG_LINES else []
    log = tag("pre", Html("\n".join(join([line]) for line in kept))) if kept else ""
    return folded(cause.cause or "no detail", note(legible(where, 600)), log)


def _colour(status: str) -> str:
    return _COLOURS.get(status, plotting.GREY)


def _words(status: str) -> str:
    return status.replace("_", " ")
