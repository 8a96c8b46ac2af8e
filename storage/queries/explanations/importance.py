"""Which parameters matter in a search. docs/report.md describes the method and its limits.

A guided search tries good values together, and `valid` ties parameters to each other, so a value's mean time says
little. Instead a model is fitted to the times, and a parameter matters if the model explains them
clearly worse without it. That compares likelihoods, which do not depend on how a search chose its next trial.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from statistics import NormalDist

import numpy as np
from threadpoolctl import threadpool_limits

from warptune.storage.queries.explanations.model import Fit, TimeModel
from warptune.storage.queries.explanations.searches import SearchTrials
from warptune.tasks.core.values import from_key, value_order, value_text

ABSENT = "(not set)"  # the value of a parameter in the listed configs that lack it
_MOST_TRIALS, _FEWEST_PER_GEOMETRY = 400, 25  # of a sample
_MOST_PARAMETERS = 32
_FEWEST_COMPARISONS = 8  # trials, besides one for each geometry
_EVIDENCE = 6.0  # in log likelihood: the trials must be 400 times as likely with a parameter as without it
_SMALLEST_EFFECT = np.log(1.02)
_WORTH_TESTING = 0.05  # an effect, in standard deviations
_ALIKE = 1.1  # the spread below which the choice of a config hardly matters
_IN_DOUBT = np.log(1.1)  # an effect that the model sees, but cannot prove
_TAKEN_OVER = 0.25  # of a hidden parameter's effect, by another that stands in for it


class Finding(StrEnum):
    """What the trials of a search show."""

    RANKED = "ranked"
    TOO_FEW = "too_few"
    ALIKE = "alike"  # the configs take much the same time
    NO_PATTERN = "no_pattern"  # they differ, but not by any parameter


@dataclass(frozen=True, slots=True)
class Parameter:
    """A parameter that varies in a sample of trials."""

    name: str
    values: list[str]  # in rising order, as text
    places: np.ndarray  # of each trial among `values`
    is_numeric: bool


@dataclass(frozen=True, slots=True)
class Effect:
    """A parameter that matters, or several that the trials cannot tell apart."""

    names: tuple[str, ...]
    factor: float  # the time of its worst value over that of its best, with all else equal: a mean over the trials
    curve: np.ndarray | None  # the mean of `over_best` if all trials had each value; NaN for one that never worked


@dataclass(frozen=True, slots=True, kw_only=True)
class Importance:
    """The parameters that matter, and the sample of trials that says so."""

    finding: Finding
    effects: list[Effect]  # largest first
    undecided: list[str]  # the other parameters that may matter: they seem to, or were never compared
    parameters: list[Parameter]
    over_best: np.ndarray  # each trial's score over its geometry's best. NaN if it failed, infinite if cut short
    compared: int  # how many of them the model saw
    spread: float  # the factor between the fastest and the slowest tenth of those


def importance(search: SearchTrials, most_trials: int = _MOST_TRIALS) -> Importance:
    best = search.best()
    chosen = _sample(search.rows, best, most_trials)
    rows, over_best = search.rows[chosen], search.rows["score"][chosen] / best[chosen]
    parameters = _parameters([search.configs[config] for config in rows["config"]])
    used = _comparable(rows)
    geometries, logs = rows["geometry"][used], np.log(over_best[used])
    for cut in np.flatnonzero(np.isinf(logs)):  # it is at least as slow as any that was timed
        logs[cut] = logs[(geometries == geometries[cut]) & np.isfinite(logs)].max(initial=0)
    spread = float(np.exp(np.ptp(np.quantile(logs, [0.1, 0.9])))) if len(logs) else 1.0
    varying = [one for one in parameters if len(set(one.places[used])) > 1][:_MOST_PARAMETERS]
    effects: list[Effect] = []
    idle: set[str] = set()
    if not varying or len(logs) - len(set(geometries)) < _FEWEST_COMPARISONS:
        finding = Finding.TOO_FEW
    else:
        with threadpool_limits(1):  # the matrices are small, and threads would wait for each other
            compared = [replace(one, places=one.places[used]) for one in varying]
            effects = _effects(geometries, logs, compared)
            idle = _idle(geometries, logs, compared) if effects else set()
        finding = Finding.RANKED if effects else Finding.ALIKE if spread < _ALIKE else Finding.NO_PATTERN
    decided = idle.union(*(effect.names for effect in effects))
    return Importance(
        finding=finding,
        effects=effects,
        undecided=[one.name for one in parameters if one.name not in decided],
        parameters=parameters,
        over_best=over_best,
        compared=len(logs),
        spread=spread,
    )


def _sample(rows: np.ndarray, best: np.ndarray, most: int) -> np.ndarray:
    """The positions of a fixed sample of rows, by geometry: of several geometries, each with its best trial."""
    rng, usable = np.random.default_rng(0), np.isfinite(best)
    geometries, counts = np.unique(rows["geometry"][usable], return_counts=True)
    each = most if counts.sum() <= most else max(_FEWEST_PER_GEOMETRY, most // len(geometries))
    turns = rng.permutation(len(geometries))
    taken = geometries[turns][np.cumsum(np.minimum(counts[turns], each)) <= most]
    parts = []
    for geometry in np.sort(taken):
        own = rng.permutation(np.flatnonzero(rows["geometry"] == geometry))
        parts.append(own[np.argsort(rows["score"][own] != best[own], kind="stable")][:each])
    return np.concatenate(parts)


def _comparable(rows: np.ndarray) -> np.ndarray:
    """The positions of the trials that ran. Copies of one measurement count once: their noise would look real."""
    _, first = np.unique(np.column_stack([rows["geometry"], rows["score"]]), axis=0, return_index=True)
    measured = {(row["geometry"], row["score"]) for row in rows[~rows["copied"]]}
    is_kept = ~rows["copied"]
    is_kept[[place for place in first if (rows["geometry"][place], rows["score"][place]) not in measured]] = True
    return np.flatnonzero(is_kept & ~np.isnan(rows["score"]))


def _parameters(keys: Sequence[str]) -> list[Parameter]:
    configs, found = list(map(from_key, keys)), []
    for name in dict.fromkeys(name for config in configs for name in config):
        given = [config.get(name, ABSENT) for config in configs]
        distinct = {repr(value): value for value in given}  # by repr, since 1, 1.0 and True are different macros
        ordered = sorted(distinct, key=lambda text: (value_order(distinct[text]), text))
        if len(ordered) > 1:
            places = np.array([ordered.index(repr(value)) for value in given])
            is_numeric = all(isinstance(value, int | float) for value in distinct.values())
            found.append(Parameter(name, [value_text(distinct[text]) for text in ordered], places, is_numeric))
    return found


def _distances(parameter: Parameter) -> np.ndarray:
    """How unlike each two values are, from 0 to 1. Neighbouring numbers are more alike; names all differ equally."""
    steps = np.arange(len(parameter.values))
    apart = np.abs(steps[:, None] - steps)
    return np.where(apart, 0.1 + 0.9 * apart / steps[-1] if parameter.is_numeric else 1.0, 0.0)


def _effects(geometries: np.ndarray, logs: np.ndarray, parameters: Sequence[Parameter]) -> list[Effect]:
    """Finds what matters from the trials' order, in which an interrupted one is only the last; then sizes it."""
    design = [one.places for one in parameters], list(map(_distances, parameters))
    if not (groups := _missed(TimeModel(geometries, _normal_scores(geometries, logs), *design))):
        return []
    model = TimeModel(geometries, logs, *design)
    groups = [_narrowed(model, group) if group[1:] else group for group in groups]
    fit = model.fit(set(range(len(parameters))) - {group[0] for group in groups})
    sizes = _sizes(model, fit)
    return [
        Effect(
            names=tuple(parameters[n].name for n in sorted(group)),
            factor=float(np.exp(sizes[group[0]])),
            curve=None if group[1:] else np.exp(model.curve(fit, group[0])),
        )
        for group in sorted(groups, key=lambda group: -sizes[group[0]])
        if sizes[group[0]] > _SMALLEST_EFFECT
    ]


def _idle(geometries: np.ndarray, logs: np.ndarray, parameters: Sequence[Parameter]) -> set[str]:
    """Those to which a model of all parameters gives hardly any effect. To be unproven is not to be without one."""
    model = TimeModel(geometries, logs, [one.places for one in parameters], list(map(_distances, parameters)))
    return {one.name for one, size in zip(parameters, _sizes(model, model.fit()), strict=True) if size < _IN_DOUBT}


def _normal_scores(geometries: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """Each trial's rank on its geometry, as a quantile of the normal distribution."""
    same = geometries[:, None] == geometries
    ranks = (same * np.heaviside(logs[:, None] - logs, 0.5)).sum(axis=1)
    return np.array(list(map(NormalDist().inv_cdf, ranks / same.sum(axis=1))))


def _missed(model: TimeModel) -> list[list[int]]:
    """The parameters that the model cannot do without: alone, or together with those that can stand in for them."""
    whole = model.fit()
    if whole.evidence < _EVIDENCE:
        return []
    sizes = _sizes(model, whole)
    without = {n: model.fit([n], whole) for n in np.argsort(-sizes).tolist() if sizes[n] > _WORTH_TESTING}
    groups = [[n] for n, fit in without.items() if whole.evidence - fit.evidence > _EVIDENCE]
    for n, fit in without.items():
        named = {one for group in groups for one in group}
        others = set(np.flatnonzero(_sizes(model, fit) - sizes > _TAKEN_OVER * sizes[n]).tolist()) - named
        if n not in named and others:
            group = [n, *others]
            if whole.evidence - model.fit(group, whole).evidence > _EVIDENCE + len(group):
                groups.append(group)
    return groups


def _narrowed(model: TimeModel, group: list[int]) -> list[int]:
    """The one member that explains a group's effect, if the times tell what their order could not."""
    whole = model.fit()
    needed = [n for n in group if whole.evidence - model.fit([n], whole).evidence > _EVIDENCE]
    return needed if len(needed) == 1 else group


def _sizes(model: TimeModel, fit: Fit) -> np.ndarray:
    """For each parameter, the mean gap between its worst and best values. Each trial has its own, so none cancel."""
    changes = (model.changes(fit, n) for n in range(model.parameters))
    return np.array([np.mean(np.nanmax(one, axis=1) - np.nanmin(one, axis=1)) for one in changes])
