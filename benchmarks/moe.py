"""The built-in moe on Mixtral 8x7B at tp=2, with a cold cache of binaries and start-up included.

    python benchmarks/moe.py               # all 18 token counts, against the clock and the engine's own configs
    python benchmarks/moe.py --exhaustive  # three counts, whose winners then meet those of an exhaustive search

It needs a GPU. Without an engine, or WARPTUNE_MOE_KERNEL set to an unpacked wheel, it has no shipped file to beat.
"""

import argparse
import json
import tempfile
from pathlib import Path

import targets
from cold_runs import timed_run

from warptune.storage.db.perfdb import PerfDb
from warptune.tasks.builtins.moe.engines import find_engine, untuned_configs
from warptune.tasks.core.devices import parse_device
from warptune.tasks.core.values import Values, as_key

MIXTRAL = {"model_type": "mixtral", "hidden_size": 4096, "intermediate_size": 14336, "num_local_experts": 8}
THREE = [f"--shape=M={tokens},E=8,N=7168,K=4096,top_k=2,tp=2" for tokens in (64, 512, 4096)]
SMALL = ["--shape=M=2,E=2,N=16,K=32,top_k=1", "--device=interpreter", "--budget=2"]
NOISE = 0.01  # between two timings of one config


def tune(folder, name, *flags):
    command = ["-m", "warptune.cli", "tune", "moe", "--ranks", 1, "--db", folder / "db", "--json", *flags]
    output, seconds = timed_run(folder / name, *command)
    return json.loads(output), seconds


def against_the_engine(folder, small):
    (folder / "config.json").write_text(json.dumps(MIXTRAL | {"num_experts_per_tok": 2}))
    run, seconds = tune(folder, "all", *(SMALL if small else ["--shapes", folder / "config.json", "--set", "tp=2"]))
    engine, entries = find_engine(), run["selected"]
    print(f"{engine.title}: {run['measured']:,} trials, {run['compiled']:,} compiles")
    print("phases:", ", ".join(f"{phase} {s:.1f} s" for phase, s in run["profile"].items()))
    targets.report(seconds < 300 and len(entries) == 18, f"{len(entries)} token counts in {seconds:.0f} s", "18 in 300")
    g, device = Values(entries[0]["geometry"]), parse_device(entries[0]["device"])
    is_shipped = engine.chooser and len(untuned_configs(str(engine.chooser), engine.title, g, device)) == 2
    ratios = [one["time_us"] / (one["default_time_us"] or float("nan")) for one in entries]
    figure = f"{min(ratios):.3f} to {max(ratios):.3f} times the {'shipped file' if is_shipped else 'default'}'s time"
    targets.report(is_shipped and all(one <= 1 + NOISE for one in ratios), figure, "no slower than a shipped file")


def against_exhaustive(folder, small):
    """The second run resumes the first, whose winner therefore takes part in its final."""
    first, _ = tune(folder, "guided", *(SMALL if small else THREE))
    tune(folder, "exhaustive", *(SMALL if small else THREE), "--strategy", "exhaustive")
    finals, losses = {one.geometry: one for one in PerfDb.open(folder / "db").finals()}, []
    for entry in first["selected"]:
        times = {one.config: one.time_us for one in finals[as_key(entry["geometry"])].contestants}
        losses.append(times[as_key(entry["config"])] / min(times.values()) - 1)
    targets.report(max(losses) <= 0.02, f"{', '.join(f'{one:.1%}' for one in losses)} behind exhaustive", "2%")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--exhaustive", action="store_true")
    parser.add_argument("--small", action="store_true", help="a tiny layer on the interpreter, to try this script")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (against_exhaustive if options.exhaustive else against_the_engine)(Path(folder), options.small)


if __name__ == "__main__":
    main()
