"""What tests/storage/release-2/ holds: format 1, with every column and key that the second release added.

That release wrote those files, so neither they nor these values change.
"""

import json

from support.format_1 import GPU
from warptune.tasks.core.fields import Field
from warptune.tasks.core.records import Contestant, Final, OperationRecord, Run, Trial

NARROW, WIDE, WRONG = '{"mode":null,"tile":[1,1]}', '{"mode":"fast","tile":[8,2]}', '{"mode":null,"tile":[3,1]}'
RECIPE = {"compiler": "nvcc 13.0", "source": "k.cu", "entries": ["k"], "arguments": ["-O3"]}
OPERATIONS = tuple(
    OperationRecord(
        name=name,
        device=GPU,
        fields={"n": Field(int)},
        solvers=("tiled",),
        builds={"tiled": "b1"},
        default_solver="tiled",
        default_config={"tile": (1, 1), "mode": None},
        parameters={"tiled": ["tile", "mode"]},
        **more,
    )
    for name, more in {
        "own": {"has_recipes": True},
        "recorded": {"listed": {"tiled": [NARROW, WIDE, WRONG]}, "kernel": "k1", "by_agreement": True},
    }.items()
)


def place(name, n):
    return {"operation": name, "device": GPU, "geometry": f'{{"n":{n}}}'}


def candidate(config):
    return {"solver": "tiled", "build": "b1", "config": config}


def final(name, n, wide_us, **more):
    contestants = tuple(
        Contestant(**candidate(config), time_us=time_us, error=2**-20, error_eps=8.0)
        for config, time_us in {WIDE: wide_us, NARROW: 4.0}.items()
    )
    return Final(**place(name, n), contestants=contestants, winner=int(wide_us > 4), default=1, **more)


def tuned():
    """The first run. Two `retimed` ones superseded its last final in turn, and a prune then dropped the second run."""
    yield Run(state="started", operations=OPERATIONS)
    resources = {"registers": 40, "spill_bytes": 8, "shared_bytes": 2**33, "error": 2**-20}
    for config, time_us in {WIDE: 2.0, NARROW: 4.0}.items():
        recipe = json.dumps(RECIPE | {"any_geometry": True})
        yield Trial(**place("own", 8), **candidate(config), status="ok", time_us=time_us, recipe=recipe, **resources)
        yield Trial(**place("recorded", 8), **candidate(config), status="ok", time_us=time_us)
    yield Trial(**place("recorded", 8), **candidate(WRONG), status="wrong_result", detail="out[3] is 0, not 2")
    yield final("recorded", 8, 2.0, throttle="power", weight=2.5, valid_configs=3)
    yield final("own", 16, 2.0, checked=False, reference_fault="the reference is all zeros")
    yield final("own", 8, 1.0)
    yield Run(state="finished")


def retimed(wide_us, supersedes):
    yield Run(state="started", operations=OPERATIONS)
    yield final("own", 8, wide_us, max_error=0.125, supersedes=(supersedes,))
    yield Run(state="finished")
