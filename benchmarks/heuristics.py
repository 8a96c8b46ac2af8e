"""How close to the optimum a predicted config comes, on recorded spaces with many geometries.

    python benchmarks/heuristics.py FOLDER

Each geometry is left out in turn. Fitting, and the choice among the methods, see only the others. Status 1 if the
mean of `chosen`, with the others fully known, is under the target.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from warptune.storage.lookup.arithmetic import level
from warptune.storage.lookup.rules import METHODS, Choice, Rule
from warptune.storage.publish.heuristics.fitting import WORST_SLOWDOWN, Fit, TrainingSet
from warptune.storage.publish.heuristics.learning import fit_best

TARGET = 0.91
SEARCHED, CROSSED = 60, 8


def read_space(path):
    """The geometries, and each config's fraction of the optimum on each. NaN where it breaks a constraint."""
    table = pq.read_table(path)
    fields, params = (json.loads(table.schema.metadata[key]) for key in (b"geometry", b"params"))
    if not fields:
        return [], None
    geometries, configs = {}, {}
    rows, columns = (
        [seen.setdefault(one, len(seen)) for one in zip(*(table[name].to_pylist() for name in names), strict=True)]
        for seen, names in ((geometries, fields), (configs, params))
    )
    times = np.full((len(geometries), len(configs)), np.nan)
    times[rows, columns] = [time_us or np.inf for time_us in table["time_us"].to_pylist()]
    return [dict(zip(fields, one, strict=True)) for one in geometries], np.nanmin(times, axis=1, keepdims=True) / times


def thinned(geometries, fractions, rng):
    """What a short random search knows, once each geometry has also tried its neighbours' winners."""
    known = np.zeros(fractions.shape, bool)
    for row in known:
        row[rng.choice(len(row), min(SEARCHED, len(row)), replace=False)] = True
    winners = np.nanargmax(np.where(known, fractions, np.nan), axis=1)
    levels = np.array([[level(value) for value in geometry.values()] for geometry in geometries])
    for row, point in zip(known, levels, strict=True):
        row[winners[np.argsort(((levels - point) ** 2).sum(axis=1))[: CROSSED + 1]]] = True
    seen = np.where(known, fractions, np.nan)
    return seen / np.nanmax(seen, axis=1, keepdims=True)


def leave_one_out(geometries, fractions, is_sparse):
    choices = [Choice("solver", "", {"column": column}) for column in range(fractions.shape[1])]
    reached = {name: [] for name in (*METHODS, "chosen")}
    for row, geometry in enumerate(geometries):
        others, known = geometries[:row] + geometries[row + 1 :], np.delete(fractions, row, axis=0)
        known = thinned(others, known, np.random.default_rng(row)) if is_sparse else known
        slowdowns = -np.log2(np.maximum(known, 2**-WORST_SLOWDOWN))
        solvers = np.zeros(len(choices), int)
        sample = TrainingSet(Rule("", "", {}, "", []), others, list(geometry), choices.__getitem__, solvers, slowdowns)
        fit = Fit(sample)
        for name, rule in ({name: fit.rule(name) for name in METHODS} | {"chosen": fit_best([sample])[0][0]}).items():
            ranked = fractions[row, [rule.choices[place].config["column"] for place in rule.rank(geometry)]]
            reached[name].append(next(iter(ranked[~np.isnan(ranked)]), 0))
    return {name: np.mean(values) for name, values in reached.items()}


def report(title, spaces, is_sparse):
    figures = {name: leave_one_out(*space, is_sparse) for name, space in spaces.items()}
    figures["mean"] = {name: np.mean([own[name] for own in figures.values()]) for name in (*METHODS, "chosen")}
    print(f"\n{title}\n{'':20}", *(f"{name:>13}" for name in figures["mean"]))
    for space, own in figures.items():
        print(f"{space:20}", *(f"{value:13.3f}" for value in own.values()), flush=True)
    return figures["mean"]["chosen"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    spaces = {path.stem: space for path in sorted(folder.glob("*.parquet")) if len((space := read_space(path))[0]) > 2}
    if not spaces:
        sys.exit(f"{folder} holds no space with three geometries or more.")
    reached = report("The others fully known", spaces, is_sparse=False)
    report(f"The others known from {SEARCHED} random trials and {CROSSED} crossings each", spaces, is_sparse=True)
    if reached < TARGET:
        print(f"missed: {TARGET} of the optimum")
    return bool(reached < TARGET)


if __name__ == "__main__":
    sys.exit(main())
