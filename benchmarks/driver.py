"""What one driver sustains from real Ray actors whose trials cost nothing, beside a bare Ray loop that drops results.

python benchmarks/driver.py [--trials 1000000]
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import warptune as wt
from warptune.orchestrator.cluster.session.connect import Session
from warptune.tasks.runner.messages import Outcome, Report

RANKS, CONFIGS, BATCH = 2, 2000, 512
SAMPLES = (5.0, 5.1, 5.2)
SPEC = """
import numpy as np
import warptune as wt

nothing = wt.Operation(
    name="nothing",
    fields={"n": int},
    arguments=lambda g, rng: {"out": wt.Out(1, np.float32)},
    reference=lambda g, a: {"out": [1.0]},
    solvers=[wt.Python(name="any", call=lambda g, c, out: None, params={"a": range(40), "b": range(50)})],
)
"""


def invent_results(self, batch, *_):
    outcomes = (Outcome(job.id, "ok", 5.0 + job.config["a"] + job.config["b"], SAMPLES) for job in batch.jobs)
    yield Report(outcomes=tuple(outcomes), last=True, sections={"timing": 1e-6 * len(batch.jobs)})


def through_warptune(spec, db, trials, batch=BATCH):
    """Gives trials a second, start-up and saving included, and the driver's CPU seconds for each."""
    from warptune.orchestrator.cluster import actors, rank_pool
    from warptune.orchestrator.scheduling import dispatch

    free_rank = type("FreeRank", (actors.RankActor,), {"run": invent_results, "__module__": "__main__"})
    with mock.patch.object(rank_pool, "RankActor", free_rank), mock.patch.object(dispatch, "_LARGEST_BATCH", batch):
        cpu_s = time.process_time()
        result = wt.tune(
            spec, shapes=f"n=1..{trials // CONFIGS}+1", db=db, strategy="exhaustive", ranks=RANKS, device="cpu"
        )
    assert result.measured == trials and len(result.winners) == trials // CONFIGS
    return trials / result.totals.wall_s, (time.process_time() - cpu_s) / trials


def through_bare_ray(trials):
    import ray

    @ray.remote(num_cpus=0)
    class Bare:
        def run(self, jobs):
            return [(job, "ok", 5.0, SAMPLES) for job, _ in jobs]

    actors, started = [Bare.remote() for _ in range(RANKS)], time.perf_counter()
    for _ in range(trials // (RANKS * BATCH)):
        ray.get([actor.run.remote([(job, {"a": job, "b": job}) for job in range(BATCH)]) for actor in actors])
    return trials / (time.perf_counter() - started)


def nothing_to_do_s(spec, db, trials):
    """The whole command, in a process that cannot import Ray. The best of three."""
    code = "import sys; sys.modules['ray'] = None; from warptune.cli.main import main; main()"
    command = [sys.executable, "-c", code, "tune", spec, "--db", db, "--shape", f"n=1..{trials // CONFIGS}+1"]
    times = []
    for _ in range(3):
        started = time.perf_counter()
        subprocess.run([*command, "--strategy", "exhaustive", "--device", "cpu"], check=True, capture_output=True)
        times.append(time.perf_counter() - started)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1_000_000)
    trials, few = parser.parse_args().trials, 20_000
    session = Session(None, RANKS)
    session.started.result()
    bare = through_bare_ray(trials)
    session.close()
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder, "spec.py")
        spec.write_text(SPEC)
        rate, trial_s = through_warptune(spec, Path(folder, "many"), trials)
        print(f"{rate:,.0f} trials/s over {trials:,}, stored; {rate / bare:.2f} of bare Ray's {bare:,.0f}")
        print(f"peak memory of the driver: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MB")
        _, small_batch_s = through_warptune(spec, Path(folder, "few"), few, batch=5)
        print(f"driver CPU: {trial_s * 1e6:.0f} us a trial, and {5 * (small_batch_s - trial_s) * 1e3:.2f} ms a batch")
        for db, count in (("few", few), ("many", trials)):
            print(
                f"nothing left to do, {count:,} trials stored: {nothing_to_do_s(spec, Path(folder, db), count):.2f} s"
            )


if __name__ == "__main__":
    main()
