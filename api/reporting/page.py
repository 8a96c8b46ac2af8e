"""The whole page, and the summary at its top. It has no script, and its policy forbids the browser every request."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

from warptune.orchestrator.monitoring.liveness import RUNNING, UNSURE
from warptune.reporting.facts import ReportData, Subject
from warptune.reporting.failures import failures, unsolved
from warptune.reporting.markup import MISSING, Html, join, left_out, legible, percent, row, table, tag, times, with_code
from warptune.reporting.plotting import house_style
from warptune.reporting.results import MOST_CARDS, anchor, mean, results
from warptune.reporting.roofline import rooflines
from warptune.reporting.runs import runs
from warptune.reporting.searches import searches
from warptune.storage.db.perfdb import UNTIMED
from warptune.storage.queries.marks import is_impossible, mark_notes, named
from warptune.storage.queries.standings import Standing
from warptune.tasks.core.formatting import count
from warptune.tasks.core.records import Objective

_HEAD = Html("""<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
""")
_STYLE = Html("\n" + Path(__file__).with_name("style.css").read_text(encoding="utf-8"))
_TITLES = {
    "results": "Speed-ups and winners",
    "searches": "Searches",
    "rooflines": "Rooflines",
    "runs": "Time lines",
    "failures": "Failures",
}
_PAGE_BYTES = 8_000_000  # tables are cut to fit

_MOST_ROWS = 200
_ROWS_IN_VIEW = 16
_MOST_DAMAGE = 10


def page(facts: ReportData) -> Html:
    """Renders the whole report. The same rows give the same page."""
    source = f"{facts.query.db} {facts.query.filters}".rstrip()
    titles = _TITLES if facts.runs or facts.standings or facts.outcomes.trials else {}
    with house_style():
        contents = {"rooflines": join(rooflines(facts)), "runs": join(runs(facts)), "failures": join(failures(facts))}
        contents["searches"] = join(searches(facts))
        contents["results"] = join(results(facts, _PAGE_BYTES - sum(len(part.encode()) for part in contents.values())))
    parts = [tag("section", tag("h2", title), contents[name], id=name) for name, title in titles.items()]
    header = tag(
        "header",
        tag("p.source", "warptune report of ", tag("code", source)),
        tag("h1", headline(facts)),
        tag("nav", *(tag("a", title, href=f"#{name}") for name, title in titles.items())),
    )
    head = tag("head", _HEAD, tag("title", f"{source}: warptune report"), tag("style", _STYLE))
    footer = tag("footer", f"Written by warptune {version('warptune')}.")
    body = tag("body", header, tag("main", tag("section", *summary(facts), id="summary"), *parts), footer)
    return join([Html("<!doctype html>\n"), tag("html", head, body, lang="en"), Html("\n")])


def headline(facts: ReportData) -> str:
    standings = facts.standings
    if not standings:
        if facts.query.filters:
            return "No selected config fits the filters"
        return "No config is selected yet" if facts.runs or facts.damage else "This perf-db is empty"
    if (shares := _energy_shares(standings)) and all(one.entry.objective == Objective.ENERGY for one in standings):
        return f"Selected configs use {mean(shares):.0%} of the defaults' energy, over {count(len(shares), 'geometry')}"
    gains = [gain for one in standings if (gain := one.over_default)]
    if not gains:
        return f"{count(len(standings), 'geometry')} {'has' if len(standings) == 1 else 'have'} a selected config"
    return f"Selected configs run {times(mean(gains))} as fast as the defaults, over {count(len(gains), 'geometry')}"


def _energy_shares(standings: Sequence[Standing]) -> list[float]:
    pairs = ((one.entry.energy_uj, one.entry.default_energy_uj) for one in standings)
    return [own / default for own, default in pairs if own and default and 0 < own / default < math.inf]


def summary(facts: ReportData) -> Iterator[Html]:
    """The top of the page: the figures behind the headline, and what a reader must know before trusting them."""
    if facts.standings or facts.outcomes.trials:
        yield tag("dl.tiles", *_tiles(facts))
    yield from (tag("p.alert", text) for text in _alerts(facts))
    if remarks := [tag("li", text) for text in _remarks(facts)]:
        yield tag("ul.remarks", *remarks)
    if facts.subjects:
        yield tag("article.long" if len(facts.subjects) > _ROWS_IN_VIEW else "article", *_overview(facts))


def _tiles(facts: ReportData) -> Iterator[Html]:
    standings, outcomes, library = facts.standings, facts.outcomes, facts.library
    operations, devices = ({getattr(one, name) for one in facts.subjects} for name in ("operation", "device"))
    scope = f"{count(len(operations), 'operation')} on {count(len(devices), 'device')}"
    yield _tile("Geometries tuned", f"{len(standings):,}", scope)
    gains = [gain for one in standings if (gain := one.over_default)]
    spread = f"geometric mean of {len(gains):,}; at best {times(max(gains))}" if gains else "no default was timed"
    yield _tile("Over the default", times(mean(gains)), spread)
    compared = [one for one in standings if one.over(library)]
    remark = f"it wins {sum(one.entry.solver == library for one in compared):,} of {len(compared):,}"
    if others := mean(one.others_over(library) for one in compared):
        remark += f"; the other solvers alone reach {times(others)}"
    remark = remark if compared else "no final timed a solver of this name; see --library"
    yield _tile(f"Over {legible(library, 40)}", times(mean(one.over(library) for one in compared)), remark)
    yield _tile(
        "Trials", f"{outcomes.trials:,}", f"{outcomes.failed:,} failed ({percent(outcomes.failed, outcomes.trials)})"
    )


def _tile(name: str, figure: str, remark: str) -> Html:
    return tag("div", tag("dt", name), tag("dd.figure", figure), tag("dd", remark))


def _alerts(facts: ReportData) -> Iterator[str]:
    yield from (f"This page may be incomplete: {message}" for message in facts.damage[:_MOST_DAMAGE])
    if len(facts.damage) > _MOST_DAMAGE:
        yield f"Left out: {count(len(facts.damage) - _MOST_DAMAGE, 'more fault')}, which warptune db verify lists."
    yield from map(with_code, mark_notes(one.entry for one in facts.standings))
    impossible = [one.entry for one in facts.standings if is_impossible(one.entry)]
    yield from (legible(named(entry), 400) for entry in impossible[:_MOST_DAMAGE])
    if running := sum(run.state in (RUNNING, UNSURE) for run in facts.runs):
        yield f"{count(running, 'run')} may still be going. This page shows what had been saved when it was written."


def _remarks(facts: ReportData) -> Iterator[str]:
    entries = [one.entry for one in facts.standings]
    if not facts.runs and not facts.query.filters:
        yield "Fill it with warptune tune or warptune merge."
    if missing := len(unsolved(facts)):
        yield f"Tried, but with no winner: {count(missing, 'geometry')}, listed under Failures."
    if imported := sum(not entry.checked for entry in entries):
        yield f"Another tool's or with no finite reference, so not checked by warptune: {count(imported, 'geometry')}."
    if untimed := facts.outcomes.with_status(UNTIMED):
        yield f"Left out: {count(untimed, 'imported result')} with no time, which cannot be compared."
    if unconfirmed := sum(entry.checked and not entry.confirmed for entry in entries):
        yield f"Unconfirmed, as after a merge of runs whose winners never met: {count(unconfirmed, 'geometry')}."
    if frugal := sum(entry.objective == Objective.ENERGY for entry in entries):
        amount = count(frugal, "geometry")
        yield f"Selected for least energy, so perhaps not the fastest: {amount}. Speed-ups are of time."
    if solvers := [f"{solver} of {operation}" for operation, solver in sorted(facts.outcomes.host_bound)]:
        yield f"Host-bound, so some speed-ups over them include Python's own time: {legible(', '.join(solvers), 300)}."
    if facts.outcomes.stale:
        yield f"Left out: {count(facts.outcomes.stale, 'trial')} of solvers that have changed since."


def _overview(facts: ReportData) -> Sequence[Html]:
    library = legible(facts.library, 40)
    headers = ["Operation", "Device", ">Geometries", ">Over default", f">Over {library}", "Wins"]
    rows = [
        row(
            headers,
            _link(subject, place),
            legible(subject.device, 100),
            f"{len(subject.standings):,}",
            _mean([one.over_default for one in subject.standings]),
            _mean([one.over(facts.library) for one in subject.standings]),
            _wins(subject.standings),
        )
        for place, subject in enumerate(facts.subjects[:_MOST_ROWS])
    ]
    advice = "Choose others with --operation and --device."
    return table(headers, rows), left_out(len(rows), len(facts.subjects), "row", advice=advice)


def _link(subject: Subject, place: int) -> str:
    name = legible(subject.operation, 100)
    return tag("a", name, href=f"#{anchor(place)}") if place < MOST_CARDS else name


def _mean(speedups: Sequence[float | None]) -> str:
    """A mean speed-up, and how many geometries it covers unless that is all."""
    known = sum(map(bool, speedups))
    return times(mean(speedups)) + (f" (of {known:,})" if known < len(speedups) else "") if known else MISSING


def _wins(standings: Sequence[Standing]) -> str:
    wins = Counter(one.entry.solver for one in standings).most_common()
    others = [f"others {sum(won for _, won in wins[3:]):,}"] if wins[3:] else []
    return ", ".join([*(f"{legible(solver, 40)} {won:,}" for solver, won in wins[:3]), *others])
