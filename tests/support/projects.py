"""A user's folder, in which the command line runs as a process of its own."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from support import fork_server
from warptune.storage.db.perfdb import PerfDb

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "warptune.cli"]
WITHOUT_RAY = [sys.executable, "-c", "import sys; sys.modules['ray'] = None; import warptune.cli.main as m; m.main()"]

SCALE_C = """
#include "factor.h"
void scale(float* out, const float* x, int n) {
  for (volatile int spin = 0; spin < 20000 * waste; spin++) {}
  for (int i = 0; i < n; i++) out[i] = FACTOR * x[i];
}
"""

SCALE_SPEC = """
import numpy as np
import warptune as wt

def arguments(g, rng):
    return {"out": wt.Out(g.n, np.float32), "x": rng.standard_normal(g.n, np.float32), "n": np.int32(g.n)}

scale = wt.Operation(
    name="scale",
    fields={"n": int},
    arguments=arguments,
    reference=lambda g, a: {"out": 2 * a["x"]},
    work=lambda g: wt.Work(flops=g.n, bytes=8 * g.n),
    shapes=[{"n": 100}, {"n": 1000}],
    solvers=[wt.C(name="loop", source="scale.c", entry="scale", params={"waste": [0, 4, 9]}, default={"waste": 9})],
)
"""

# A Python solver whose time is known: `ms`, and a hundredth more for each step of `step`.
SLEEPY_SPEC = """
import os, time
import numpy as np
import warptune as wt

def nap(g, c, out):
    time.sleep(g.ms / 1000 * (1 + c.step / 100) + (0 if c.step == 0 else g.ms / 1000))
    out[:] = g.id + 1

nap_op = wt.Operation(
    name="nap",
    fields={"id": int, "ms": 5},
    arguments=lambda g, rng: {"out": wt.Out(4, np.float32)},
    reference=lambda g, a: {"out": np.full(4, g.id + 1)},
    shapes=[{"id": n} for n in range(GEOMETRIES)],
    solvers=[wt.Python(name="nap", call=nap, params={"step": range(STEPS)}, default={"step": 1})],
)
"""


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.environment = {}

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(text))

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new))

    def with_scale(self):
        self.write("spec.py", SCALE_SPEC)
        self.write("scale.c", SCALE_C)
        self.write("factor.h", "#define FACTOR 2.f\n")
        return self

    def with_naps(self, geometries, steps):
        self.write("spec.py", SLEEPY_SPEC.replace("GEOMETRIES", str(geometries)).replace("STEPS", str(steps)))
        return self

    def gate(self):
        """Naps are slow until the returned function is called, so that what a test does falls in mid-run."""
        opened = self.folder / "opened"
        self.edit("spec.py", "    out[:] =", f"    os.path.exists({str(opened)!r}) or time.sleep(0.1)\n    out[:] =")
        return opened.touch

    def start(self, *arguments, command=COMMAND, **options):
        return subprocess.Popen(
            [*command, *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | self.environment,
            text=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        )

    def run(self, *arguments, status=0, command=COMMAND, **options):
        """Gives stdout and stderr."""
        environment = os.environ | self.environment
        if options or command not in (COMMAND, WITHOUT_RAY) or not fork_server.suits(environment):
            return finish(self.start(*arguments, command=command, **options), status)
        done = fork_server.run(list(map(str, arguments)), self.folder, environment, may_import_ray=command == COMMAND)
        return _checked(done.returncode, status, done.stdout, done.stderr)

    def json(self, *arguments, status=0):
        return json.loads(self.run(*arguments, "--json", status=status)[0])

    def tune(self, *arguments, status=0):
        return self.json("tune", "spec.py", *arguments, status=status)

    def trials(self, db="perfdb"):
        return list(PerfDb.open(self.folder / db).trials()) if PerfDb.exists(self.folder / db) else []

    def wait_for_trials(self, count, process):
        def enough():
            assert process.poll() is None, process.communicate()
            return len(self.trials()) >= count

        wait_until(enough)


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    return _checked(process.returncode, status, out, err)


def _checked(status, expected, out, err):
    assert status == expected, err
    assert "Traceback" not in err
    return out, err


def wait_until(condition, limit_s=120):
    deadline = time.monotonic() + limit_s
    while not (answer := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return answer


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def alive(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_alive, processes))


def notes_of(result):
    """Tests that run side by side do share their cores."""
    return [note for note in result["notes"] if "core that was shared" not in note]


def identities(trials):
    return [(trial.device, trial.geometry, trial.solver, trial.config) for trial in trials]
