"""Made-up spaces whose optima lie where the search's prior does not expect them."""

import itertools
import math
import random

from warptune.storage.replay_spaces import RecordedSolver, RecordedSpace, RecordedTrial
from warptune.tasks.core.values import as_key
from warptune.tasks.spec.space import Space

POWERS = [1, 2, 4, 8, 16, 32, 64]


def corner(n, a, b, c, d):
    """The largest of everything wins."""
    return 1 + 2 / math.sqrt(a * b) + 1 / c + 0.05 * math.log2(64 / d)


def thirds(n, a, b, c):
    """Only multiples of three are fast."""
    return (1 + math.log(a / 18) ** 2 + 0.3 * math.log(b / 6) ** 2 + 0.02 * abs(c - 5)) * (1.4 if a % 3 else 1)


def switches(n, **flags):
    """Labels that matter in pairs, and no number."""
    values = list(flags.values())
    return 1 + sum(random.Random(f"{k}{pair}").random() ** 2 for k, pair in enumerate(itertools.pairwise(values))) / 2


def remainders(n, a, b, c):
    """A tile wastes what it overhangs, so neighbouring geometries disagree."""
    return math.ceil(n / a) * a / n * (1 + 3 / a) * (1 + 0.1 * math.log(a * b / 64) ** 2) * (1 + 0.03 * abs(c - n % 4))


SPACES = [
    (corner, dict.fromkeys("abcd", POWERS), [1]),
    (thirds, {"a": range(1, 33), "b": range(1, 13), "c": range(8)}, [1]),
    (switches, dict.fromkeys("abcdefg", "xyz"), [1]),
    (remainders, {"a": range(2, 33), "b": POWERS, "c": range(4)}, [21, 35, 50, 66, 91, 130, 200, 333]),
]


def synthetic_spaces():
    """Each time has 1% of noise."""
    rng, spaces = random.Random(0), []
    for time_us, params, sizes in SPACES:
        space, geometries = (
            Space({name: list(values) for name, values in params.items()}),
            {as_key({"n": n}): {"n": n} for n in sizes},
        )
        readings = {
            key: {
                index: RecordedTrial("ok", 100 * time_us(g["n"], **space.config(index)) * rng.gauss(1, 0.01), 0.2)
                for index in range(space.size)
            }
            for key, g in geometries.items()
        }
        solver = RecordedSolver(name="made up", build="", space=space, default=0, readings=readings)
        spaces.append(RecordedSpace(operation=time_us.__name__, device="None", geometries=geometries, solvers=[solver]))
    return spaces
