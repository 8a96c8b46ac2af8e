"""Made-up searches, whose times follow a known rule."""

import itertools
import math
import random

from support.perfdb_records import contestant, final, operation, start, trial, write_run
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.queries.explanations.searches import read_searches
from warptune.storage.queries.selection import Selection
from warptune.tasks.core.values import as_key, from_key

PARAMS = {
    "block": [32, 64, 128, 256, 512],
    "unroll": [1, 2, 4, 8],
    "layout": ["row", "column", "tiled"],
    "prefetch": [False, True],
    "stages": [1, 2, 3, 4],
}
CONFIGS = [dict(zip(PARAMS, values, strict=True)) for values in itertools.product(*PARAMS.values())]


def planted(name, seed, factor=1.5):
    """A rule by which only this parameter matters: its values, in a random order, are up to `factor` apart."""
    values = random.Random(seed).sample(PARAMS[name], len(PARAMS[name]))
    return lambda config: factor ** (values.index(config[name]) / (len(values) - 1))


def noisy(rng, spread=0.04):
    """A factor like a search's noise: mostly small, and now and then an interruption."""
    return math.exp(rng.gauss(0, spread)) * (rng.uniform(1.1, 1.5) if rng.random() < 0.03 else 1)


def timed(config, time_us, n=64, **changes):
    return trial(n=n, **{"config": as_key(config), "time_us": time_us, "samples_us": ()} | changes)


def sampled(rule, seed, trials=60, sizes=(64,), configs=CONFIGS):
    """The trials of a random search. A geometry's times are in proportion to its size."""
    rng = random.Random(seed)
    return [timed(one, n * rule(one) * noisy(rng), n) for n in sizes for one in rng.sample(configs, trials)]


def finals_of(trials, **changes):
    """For each geometry, a final that its fastest trial wins alone."""
    best = {one.geometry: one for one in sorted((one for one in trials if one.time_us), key=lambda one: -one.time_us)}
    return [
        final(contestant(0, one.time_us, config=one.config), n=from_key(key)["n"], **changes)
        for key, one in best.items()
    ]


def stored(path, trials):
    """Stores a run of these trials, and reads its search back."""
    write_run(path, start(operation()), *trials, *finals_of(trials))
    return search_in(path)


def search_in(path):
    selection = Selection(db := PerfDb.open(path))
    ((search,),) = read_searches(db, selection, selection.entries()).values()
    return search
