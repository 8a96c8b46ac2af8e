"""Feeds the real dashboard and summary with made-up progress, at sizes that no test could tune.

`python staged_run.py RANKS GEOMETRIES [STATE]` draws a frame for each line of stdin, then reports.
"""

import sys

from warptune.cli.handlers.measuring.tune import report
from warptune.cli.terminal.output import Output
from warptune.cli.views.dashboard import observe
from warptune.orchestrator.model.results import FailureGroup, GlobalLine, RankLine, Rates, TuneResult, Winner
from warptune.orchestrator.monitoring.progress import GeometryProgress, Progress, RankProgress
from warptune.tasks.core.records import Entry, Status

DEVICE = "NVIDIA H100 80GB HBM3 (sm_90, 132 SMs)"
CONFIG = {"block_size_x": 32, "block_size_y": 8, "tile_m": 128, "tile_n": 64, "tile_k": 16, "use_shared": 1, "pad": 1}
BEST = "tiled " + ",".join(f"{name}={value}" for name, value in CONFIG.items())
HOSTILE = "[bold]x[/] :smile: \x1b[2J\x9b\u202e 漢字é"
RATES = Rates(gflops=31234.5, gbytes_per_s=1234.5, intensity=125.3)


def progress(ranks, geometries, tick):
    return Progress(
        phase="tuning",
        elapsed_s=60 + tick,
        left_s=4000 - tick,
        planned=geometries * 40,
        done=geometries * 10 + tick,
        measured=geometries * 10 + tick - 7,
        reused=7,
        compiled=321,
        compilers=15,
        compiles_per_s=12.5,
        trials_per_s=1234,
        geometries_total=geometries,
        geometries_done=geometries // 4,
        failures={status: 1000 + n for n, status in enumerate(list(Status)[1 : 2 + ranks])},
        ranks=tuple(
            RankProgress(
                rank=n,
                host=f"node-{n // 8:03}",
                device=DEVICE,
                activity={1: HOSTILE, 200: "restarting"}.get(n, f"m={n},n=700,k=2048 {BEST}"),
                trials=100 * n + tick,
                busy=0.93,
            )
            for n in range(ranks)
        ),
        geometries=tuple(
            GeometryProgress(
                operation="gemm",
                device=DEVICE,
                geometry=f"m={1024 + n},n=700,k=2048",
                state="done" if n % 3 == 2 else "searching",
                done=10,
                planned=40,
                best=BEST,
                best_us=12.5,
                default_us=25.0,
            )
            for n in range(geometries)
        ),
    )


def winner(n):
    entry = Entry(
        operation="gemm",
        device=DEVICE,
        geometry={"m": 1024 + n, "n": 700, "k": 2048},
        solver="tiled",
        build="b",
        config=CONFIG,
        time_us=1250.0,
        default_time_us=2500.0,
        noise=0.01,
        confirmed=True,
        speedup_interval=(1.95, 2.05),
        ties=n % 2,
    )
    geometry = f"m={1024 + n},n=700,k=2048"
    return Winner(entry=entry, geometry=geometry, rates=RATES, baselines_us={"library": 1000.0}, tuned_us=1250.0)


def result(ranks, geometries, state):
    line = {"device": DEVICE, "trials": 1234, "finals": 5, "restarts": 0, "busy": 0.93, "sections": {}, "rates": RATES}
    return TuneResult(
        state=state,
        db="my db",
        snapshot="s1",
        measured=120,
        reused=7,
        compiled=321,
        winners=tuple(map(winner, range(geometries))),
        failures=(
            FailureGroup(operation="gemm", solver="tiled", status="crashed", cause=HOSTILE, count=3, example=BEST),
        ),
        ranks=tuple(RankLine(rank=n, host=f"node-{n // 8:03}", slot=f"GPU {n % 8}", **line) for n in range(ranks)),
        totals=GlobalLine(wall_s=10, setup_s=2, trials_per_s=12, rates=RATES, rates_without_setup=RATES),
        profile={"start-up": 2.0, "compile": 2.5, "timing": 5.5},
    )


if __name__ == "__main__":
    ranks, geometries = map(int, sys.argv[1:3])
    output = Output()
    with observe() as observer:
        observer.progress(progress(ranks, geometries, 0))
        observer.note(f"skipped {HOSTILE}")
        for tick, _ in enumerate(sys.stdin, 1):
            observer.progress(progress(ranks, geometries, tick))
    ended = result(ranks, geometries, sys.argv[3] if sys.argv[3:] else "finished")
    sys.exit(report(ended, output, as_json="--json" in sys.argv, profile=True, dry_run=False))
