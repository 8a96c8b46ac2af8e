"""What 50,000 geometries cost the command `warptune tune --time 60s`, beside 500, with real Ray and a tiny C kernel.

python benchmarks/many_geometries.py [--time 60] [--constrained]
"""

import argparse
import atexit
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from targets import report

KERNEL = "void scale(float *y, const float *x, int n) { for (int i = 0; i < n; i++) y[i] = 2 * x[i]; }"
SPEC = """
import numpy as np
import warptune as wt

scale = wt.Operation(
    name="scale",
    fields={"n": int, "k": int},
    arguments=lambda g, rng: {"y": wt.Out(g.n, np.float32), "x": rng.random(g.n, np.float32), "n": np.int32(g.n)},
    reference=lambda g, a: {"y": 2 * a["x"]},
    work=lambda g: wt.Work(flops=g.n, bytes=8 * g.n),
    solvers=[wt.C(name="tiny", source="tiny.c", entry="scale", params={"A": range(8), "B": range(40)}, %s)],
)
"""
CONSTRAINTS = 'valid=lambda g, c: c.A * c.B <= g.n, defines=lambda g: {"ODD": g.k % 2}'
FIRST_TRIAL_S, OVERTIME_S = 10, 5


def watched_command():
    """Runs warptune's command line, and notes the clock and the process's CPU time as the run goes."""
    from warptune.cli.main import main
    from warptune.orchestrator.output.recorder import Recorder

    add, marks = Recorder.add, {"Trial": [], "Final": []}

    def noted(self, record):
        marks.get(type(record).__name__, []).append((time.monotonic(), time.process_time()))
        return add(self, record)

    Recorder.add = noted
    atexit.register(lambda: Path("marks.json").write_text(json.dumps([*marks.values(), time.process_time()])))
    main()


def measure(spec, geometries, seconds):
    """Prints one run's figures. Gives the times of its first result and its exit, and its two costs."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tiny.c").write_text(KERNEL)
        Path(folder, "tiny.py").write_text(spec)
        shapes = f"n=1..500,k=0..{geometries // 500 - 1}"
        command = [sys.executable, Path(__file__).resolve(), "tune", "tiny.py", "--shape", shapes]
        environment, started = os.environ | {"WARPTUNE_CACHE_DIR": f"{folder}/cache"}, time.monotonic()
        done = subprocess.run([*command, "--time", f"{seconds}s"], cwd=folder, env=environment, capture_output=True)
        wall_s = time.monotonic() - started
        trials, finals, cpu_s = json.loads(Path(folder, "marks.json").read_text())
    if len(finals) < 2:
        sys.exit(f"{geometries:,} geometries: too few were tuned in {wall_s:.1f} s.\n{done.stderr.decode()}")
    first_s, tuning_s = trials[0][0] - started, finals[-1][1] - finals[0][1]
    tuning_ms, other_ms = 1e3 * tuning_s / (len(finals) - 1), 1e3 * (cpu_s - tuning_s) / geometries
    print(
        f"{geometries:,} geometries, --time {seconds}s: first result at {first_s:.1f} s, exit at {wall_s:.1f} s; "
        f"{len(finals):,} tuned in {len(trials):,} trials. Driver's CPU for a geometry: {tuning_ms:.2f} ms to tune, "
        f"and {other_ms:.2f} ms of start-up and closing",
        flush=True,
    )
    return first_s, wall_s, tuning_ms, other_ms


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", type=int, default=60, help="seconds; the reference gets a third")
    parser.add_argument("--constrained", action="store_true", help="the solver has `valid` and `defines`")
    arguments = parser.parse_args()
    spec = SPEC % (CONSTRAINTS if arguments.constrained else "")
    # With so little time the reference is as hurried, so its geometries get about as many trials.
    _, _, few_tuning_ms, few_other_ms = measure(spec, 500, arguments.time // 3)
    first_s, wall_s, tuning_ms, other_ms = measure(spec, 50_000, arguments.time)
    late_s, ratio = wall_s - arguments.time, (tuning_ms + other_ms) / (few_tuning_ms + few_other_ms)
    report(first_s <= FIRST_TRIAL_S, f"the first result comes after {first_s:.1f} s", f"{FIRST_TRIAL_S} s")
    report(late_s <= OVERTIME_S, f"the command ends {late_s:+.1f} s from --time", f"{OVERTIME_S} s")
    cost = f"a geometry costs the driver {ratio:.2f} times as much ({tuning_ms / few_tuning_ms:.2f} for tuning alone)"
    report(ratio <= 1, cost, "1")


if __name__ == "__main__":
    watched_command() if sys.argv[1:2] == ["tune"] else main()
