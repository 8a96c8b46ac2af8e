"""What tests/storage/format-1/ holds. The first release wrote those files, so neither they nor these values change."""

from warptune.storage.lookup.dispatch_file import DispatchResult
from warptune.tasks.core.fields import Field
from warptune.tasks.core.records import Contestant, Final, OperationRecord, RankSummary, Run, Section, Trial

GPU = "Some GPU (sm_90, 132 SMs)"
CPU = "Some CPU (x86_64, 8 cores)"
FIELDS = {
    "n": Field(int, minimum=1),
    "alpha": Field(float, 0.5),
    "in_place": Field(bool, False),
    "dtype": Field(str, "float32", choices=("float16", "float32")),
}
BUILDS = {"tiled": "b1", "short": "b2"}
DEFAULT, WIDE, SHORT = ("tiled", '{"tile":1}'), ("tiled", '{"tile":8}'), ("short", '{"fast":true,"mode":"é","x":0.25}')
WRONG = ("tiled", '{"tile":3}')
TIMES_US = {
    16: {SHORT: 1.0, DEFAULT: 2.0, WIDE: 4.0},
    64: {SHORT: 1.5, WIDE: 3.0, DEFAULT: 6.0},
    4096: {WIDE: 10.0, DEFAULT: 40.0},
    65536: {WIDE: 100.0, DEFAULT: 500.0},
}


def geometry(n):
    return {"n": n, "alpha": 0.5, "in_place": False, "dtype": "float32"}


def operation(name, device, **more):
    return OperationRecord(
        name=name,
        device=device,
        fields=FIELDS,
        solvers=("tiled", "short"),
        builds=BUILDS,
        default_solver="tiled",
        default_config={"tile": 1},
        parameters={"tiled": ["tile"], "short": ["x", "mode", "fast"]},
        **more,
    )


def place(name, n, device=GPU):
    key = f'{{"alpha":0.5,"dtype":"float32","in_place":false,"n":{n}}}'
    return {"operation": name, "device": device, "geometry": key}


def candidate(solver, config):
    return {"solver": solver, "build": BUILDS[solver], "config": config}


def for_time():
    """The first run, which the tag v1 names. It is enough to learn a rule from."""
    yield Run(state="started", operations=(operation("scale", GPU, conditional=("short",)),))
    for n, times in TIMES_US.items():
        for which, time_us in times.items():
            yield Trial(**place("scale", n), **candidate(*which), status="ok", time_us=time_us)
        contestants = tuple(Contestant(**candidate(*which), time_us=time_us) for which, time_us in times.items())
        yield Final(**place("scale", n), contestants=contestants, winner=0, default=list(times).index(DEFAULT))
    yield Trial(**place("scale", 64), **candidate(*WRONG), status="wrong_result", detail="out[3] is 0, not 2")
    yield Run(state="finished")


def for_energy():
    """The second run. With the third, it gives every column a value that is not its default."""
    conditions = {"cache": "cold", "objective": "energy"}
    work = {"flops": 128.0, "bytes": 512.0, "points": 64.0}
    where = {**place("shift", 64), **conditions, "rank": 2, "host": "node-a"}
    started = operation("shift", GPU, **conditions)
    yield Run(state="started", host="node-a", version="0.1.0", options={"seed": 3}, operations=(started,))
    yield Trial(
        **where,
        **candidate(*WIDE),
        status="ok",
        time_us=5.0,
        samples_us=(4.5, 5.0, 5.25),
        detail="é\n",
        toolchain="nvrtc 13.0",
        executable="e1",
        copied=True,
        clock_mhz=1980,
        temperature_c=41,
        throttle="power,heat",
        energy_uj=900.0,
    )
    yield Trial(**where, **candidate(*SHORT), status="timeout", timeout_s=2.5)
    thrifty = Contestant(
        **candidate(*WIDE), executable="e1", time_us=5.0, samples_us=(5.0, 5.5), energy_uj=900.0, samples_uj=(900.0,)
    )
    speedup = {"speedup": 0.8, "speedup_low": 0.75, "speedup_high": 0.875}
    default = Contestant(**candidate(*DEFAULT), time_us=4.0, **speedup, tied=True, energy_uj=910.0)
    yield Final(
        **where,
        **work,
        contestants=(default, thrifty),
        winner=1,
        default=0,
        noise=0.015625,
        supersedes=("other:7",),
        search="abc.def:2",
    )
    counts = {"trials": 2, "finals": 1, "restarts": 3, "wall_s": 6.0, "busy_s": 5.0, "kernel_s": 4.0}
    yield RankSummary(rank=2, host="node-a", device=GPU, slot="gpu 0", **counts, **work, detail="left")
    yield Section(rank=2, name="check", seconds=0.25)
    yield Section(rank=2, name="search", seconds=1.5, start_s=0.5, host="node-a")
    yield Section(rank=0, name="halo", seconds=0.125, trial="other:2", host="node-b", **work, shape=(8, 4, 2))
    yield Run(state="partial", totals={"flops": 128.0})


def imported():
    """The third run, as from another tool's file."""
    where = {**place("scale", 8, CPU), "checked": False}
    yield Run(state="finished", operations=(operation("scale", CPU, imported=True),))
    yield Trial(**where, **candidate(*WIDE), status="ok", time_us=7.0)
    yield Final(**where, contestants=(Contestant(**candidate(*WIDE), time_us=7.0),), winner=0)


RUNS = [list(run()) for run in (for_time, for_energy, imported)]
DISPATCHED = [
    DispatchResult("blur", CPU, {"n": 8, "mode": "é"}, {"loop": (1.0, 1.5), "fft": (4.0,)}, "fft"),
    DispatchResult("blur", GPU, {"n": 4096, "scale": 0.5, "wrap": True}, {"fft": (20.0,)}, "fft"),
]
