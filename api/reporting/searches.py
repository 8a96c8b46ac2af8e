"""The section that explains each search: which parameters matter, its progress, and one config for all geometries."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from warptune.reporting.facts import ReportData, Subject
from warptune.reporting.markup import Html, folded, join, left_out, legible, note, percent, row, table, tag, times
from warptune.reporting.plotting import (
    BLUE,
    GREY,
    ORANGE,
    RED,
    Symbol,
    brief,
    chart,
    log_axis,
    new_axes,
    svg,
    time_unit,
)
from warptune.reporting.search_facts import Explanation, Searches
from warptune.storage.publish.heuristics.learning import MOST_TRIALS
from warptune.storage.publish.heuristics.one_config import Loss
from warptune.storage.queries.explanations.convergence import NEAR, Convergence
from warptune.storage.queries.explanations.importance import Effect, Finding, Importance, Parameter
from warptune.tasks.core.formatting import choice, count, number
from warptune.tasks.core.records import Entry

_MOST_CHARTS, _MOST_CHARTS_OF_A_GEOMETRY = 6, 3
_SMALL_WIDTH = 310
_TICK_CHARACTERS = 34  # on the whole axis
_MOST_STEPS = 200
_TRIAL, _ESTIMATE, _FAILED = Symbol(BLUE, "o"), Symbol(ORANGE, "_"), Symbol(RED, "X")


def searches(facts: ReportData) -> Iterator[Html]:
    shown = [(subject, own) for subject, own in zip(facts.subjects, facts.searches, strict=False) if own.count]
    if not shown:
        yield note(
            "No solver with a selected geometry was tried with several configs, so there is no search to explain."
        )
    else:
        yield note(
            "These are the search's times, which are rougher than a final's. To ask why one config won or lost, run ",
            tag("code", "warptune show --why"),
            ".",
        )
    advice = "Those with the most geometries are explained; choose others with --operation and --device."
    yield left_out(len(facts.searches), len(facts.subjects), "operation", advice)
    for place, (subject, own) in enumerate(shown):
        yield tag(
            "article",
            tag("h3", legible(subject.operation, 120), " ", tag("small", "on ", legible(subject.device, 120))),
            *(part for n, one in enumerate(own.explained) for part in _search(subject, one, f"search-{place}-{n}")),
            left_out(len(own.explained), own.count, "solver", "Narrow the page with --operation and --device."),
            *_one_config(subject, own),
        )


def _search(subject: Subject, search: Explanation, name: str) -> Iterator[Html]:
    trials, geometries = search.trials, len(search.trials.geometries)
    size = f"{count(len(trials.rows), 'trial')} on {count(geometries, 'geometry')}"
    yield tag("h4", "Solver ", legible(trials.solver, 120), " ", tag("small", size))
    yield from _explanation(search, name, _MOST_CHARTS)
    for place, one in enumerate(search.by_geometry):
        label = subject.label_of(_entry(one).geometry)
        summary = f"{legible(label, 200)}: {_in_short(one.importance)}"
        yield folded(summary, *_explanation(one, f"{name}-{place}", _MOST_CHARTS_OF_A_GEOMETRY))
    if geometries > 1:
        yield left_out(len(search.by_geometry), geometries, "geometry", "To see another alone, choose it with --where.")


def _entry(search: Explanation) -> Entry:
    return search.trials.entries[search.trials.geometries[0]]


def _explanation(search: Explanation, name: str, most_charts: int) -> Iterator[Html]:
    found, measure = search.importance, legible(_entry(search).objective, 20)
    yield tag("div.pair", _ranking(search, measure), _progress_chart(search, measure, f"{name}-progress"))
    ranked = [one for effect in found.effects for one in effect.names]
    parameters = sorted(found.parameters, key=lambda one: ranked.index(one.name) if one.name in ranked else len(ranked))
    drawings = [
        tag("div", _parameter_drawing(found, one, measure, f"{name}-parameter-{place}"))
        for place, one in enumerate(parameters[:most_charts])
    ]
    legend = [(_TRIAL, "a trial")]
    if any(effect.curve is not None for effect in found.effects):
        legend.append((_ESTIMATE, "the estimated mean, with all else equal"))
    if not np.isfinite(found.over_best).all():
        legend.append((_FAILED, "some failed or were cut short: their share, where it fits"))
    if drawings:
        cut = left_out(len(drawings), len(parameters), "parameter")
        title = f"{measure.capitalize()} against each parameter"
        yield chart(title, tag("div.several", *drawings), legend, cut, kind="parameters")


def _in_short(found: Importance) -> str:
    if not found.effects:
        return "nothing matters beyond noise" if found.finding == Finding.ALIKE else "too few trials to tell"
    return ", ".join(f"{_names(effect)} {times(effect.factor)}" for effect in found.effects[:3])


def _names(effect: Effect) -> str:
    return legible(" or ".join(effect.names), 120)


def _ranking(search: Explanation, measure: str) -> Html:
    found, caption = search.importance, tag("figcaption", "Which parameters matter")
    compared, spread = count(found.compared, "distinct measurement"), times(found.spread)
    if not found.effects:
        texts = {
            Finding.TOO_FEW: f"Too few trials to tell: {compared}.",
            Finding.ALIKE: f"Nothing matters beyond noise. Four in five of {compared} lie within {spread}.",
            Finding.NO_PATTERN: f"Too few trials to tell, or too much noise. The {compared} differ by {spread}, "
            "but no parameter is clearly the cause.",
        }
        return tag("figure", caption, tag("p", texts[found.finding]), data_chart="importance")
    largest, bars = np.log(found.effects[0].factor), []
    for effect in found.effects:
        bar = tag("i", style=f"width:{80 * np.log(effect.factor) / largest:.0f}%")
        bars += [tag("dt", _names(effect)), tag("dd", bar, times(effect.factor))]
    ranked = {name for effect in found.effects for name in effect.names}
    others = [one.name for one in found.parameters if one.name not in ranked and one.name not in found.undecided]
    remarks = [f"A bar is the {measure} with the worst value over that with the best, with all else equal."]
    if any(len(effect.names) > 1 for effect in found.effects):
        remarks.append("Of those joined by “or”, the trials cannot tell which is the cause.")
    if len(found.over_best) < len(search.trials.rows):
        remarks.append(f"This and the dots below are from a sample of {count(len(found.over_best), 'trial')}.")
    lists = {"Too few trials to tell the effect of": found.undecided, "No effect was seen of": others}
    rest = [tag("p", f"{words} {legible(', '.join(names), 400)}.") for words, names in lists.items() if names]
    return tag("figure", caption, tag("dl.bars", *bars), *rest, note(" ".join(remarks)), data_chart="importance")


def _parameter_drawing(found: Importance, parameter: Parameter, measure: str, name: str) -> Html:
    axes = new_axes(130, left=58, right=8, width=_SMALL_WIDTH, top=20)
    timed, values = np.isfinite(found.over_best), parameter.values
    spread_out = parameter.places + np.random.default_rng(0).uniform(-0.22, 0.22, len(timed))
    # One path of dots takes a third of the bytes of as many marks.
    xs, ys = (
        np.column_stack([one[timed]] * 2 + [one[timed] * np.nan]).ravel() for one in (spread_out, found.over_best)
    )
    axes.plot(xs, ys, color=_TRIAL.colour, linewidth=4.5, solid_capstyle="round", alpha=0.7, snap=False)
    heights = [1.0, found.over_best[timed].max()]
    for effect in found.effects:
        if effect.curve is not None and effect.names == (parameter.name,):
            steps = np.arange(len(values))
            axes.hlines(effect.curve, steps - 0.36, steps + 0.36, color=_ESTIMATE.colour, linewidth=2.5, zorder=3)
            heights += [np.nanmin(effect.curve), np.nanmax(effect.curve)]
    _ratio_axis(axes, heights, f"{measure} over the best")
    longest = min(max(map(len, values)), 10) + 1
    ticks = range(0, len(values), -(-len(values) * longest // _TICK_CHARACTERS))
    axes.set_xticks(ticks, [legible(values[place], max(_TICK_CHARACTERS // len(ticks), 4)) for place in ticks])
    axes.set(xlim=(-0.6, len(values) - 0.4), xlabel=legible(parameter.name, 32))
    for place in np.unique(parameter.places[~timed]):
        own = timed[parameter.places == place]
        share = percent((~own).sum(), len(own)) if len(values) <= 7 else "\N{MULTIPLICATION SIGN}"
        axes.text(place, 1.03, share, transform=axes.get_xaxis_transform(), ha="center", color=_FAILED.colour)
    return svg(axes, name)


def _ratio_axis(axes: Axes, heights: Sequence[float], label: str) -> None:
    log_axis(axes.yaxis, heights, lambda ratio: f"{brief(ratio)}\N{MULTIPLICATION SIGN}")
    axes.set_ylabel(label)


def _progress_chart(search: Explanation, measure: str, name: str) -> Html:
    progress = search.convergence
    unit_size, unit = time_unit(progress.total) if progress.in_seconds else (1, "trials")
    steps = np.unique(np.linspace(0, len(progress.spent) - 1, _MOST_STEPS).round().astype(int))
    axes = new_axes(130, left=62)
    spent, ratios = np.append(progress.spent[steps], progress.total), np.append(progress.over_best[steps], 1)
    axes.step(spent / unit_size, ratios, where="post", color=BLUE, linewidth=2)
    if resumed := progress.resumed_at[:_MOST_STEPS]:
        at = axes.get_xaxis_transform()
        axes.vlines(np.divide(resumed, unit_size), 0, 1, transform=at, color=GREY, linestyle="dashed", linewidth=1)
    _ratio_axis(axes, [1.0, ratios[0]], "over the best of all")
    axes.set(xlim=(0, progress.total / unit_size or 1), xlabel=f"{unit} spent")
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=not progress.in_seconds))
    legend = [(Symbol(GREY, "_", hollow=True), "another run begins")] if resumed else []
    mean = " The line is a mean over the geometries." if len(search.trials.geometries) > 1 else ""
    remark = f"It was within {NEAR - 1:.0%} of its best after {_spent(progress)}.{mean}"
    return chart(f"The best {measure} so far", svg(axes, name), legend, note(remark), kind="progress")


def _spent(progress: Convergence) -> str:
    if not progress.in_seconds:
        return f"{progress.near_at:,.0f} of {count(int(progress.total), 'trial')}. No time line says how long they took"
    size, unit = time_unit(progress.total)
    return f"{number(progress.near_at / size)} of {number(progress.total / size)} {unit}"


def _one_config(subject: Subject, own: Searches) -> Iterator[Html]:
    geometries = len(own.entries)
    if geometries < 2 or not all(entry.checked for entry in own.entries):
        return
    yield tag("h4", "One config for every geometry")
    measure, everywhere = legible(own.entries[0].objective, 20), own.losses and own.losses[0].measured == geometries
    if everywhere:
        best = own.losses[0]
        cost = (
            f"{times(best.total)} the total {measure} of the selected configs, with each geometry counted by its weight"
            if own.is_weighted
            else f"{times(best.mean)} the {measure} of the selected configs on average"
        )
        yield tag("p", f"The best config that was measured on all {geometries:,} geometries takes {cost}.")
    else:
        yield tag("p", f"No config is known to work on all {geometries:,} geometries, so the loss is unknown.")
    headers = ["Config", ">Measured on", ">Mean", ">Weighted total" if own.is_weighted else ">Total", "Worst"]
    if own.losses:
        yield table(headers, [row(headers, *_loss_cells(subject, own, loss)) for loss in own.losses])
    if own.losses and own.losses[-1].measured < geometries:
        yield note(
            "The last row counts only the geometries where that config was measured. "
            "On the others it may be slower, or not valid."
        )
    if sum(len(one.trials.rows) for one in own.explained) > MOST_TRIALS:
        yield tag("p.cut", f"Left out: all but the finals and the newest {MOST_TRIALS:,} trials.")


def _loss_cells(subject: Subject, own: Searches, loss: Loss) -> list[str]:
    where = legible(subject.label_of(own.entries[loss.worst_geometry].geometry), 200)
    return [
        choice(loss.choice.solver, loss.choice.config),
        f"{loss.measured:,} of {len(own.entries):,}",
        times(loss.mean),
        times(loss.total),
        join([times(loss.worst), f" at {where}" if loss.worst > 1 else ""]),
    ]
