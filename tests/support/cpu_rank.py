"""A CPU rank in the test's own process: the real compiler, back end and `Runner`, with no Ray."""

from functools import partial

import numpy as np

import warptune as wt
from warptune.tasks.builder.builds import make_build
from warptune.tasks.builder.compile import LocalBuilder
from warptune.tasks.platforms.cpu.backend import CpuBackend
from warptune.tasks.runner.messages import Batch, Job, RunnerSettings
from warptune.tasks.runner.runner import Runner
from warptune.tasks.runner.watchdog import Watchdog
from warptune.tasks.spec.dataset import make_dataset


class AbandonedError(Exception):
    pass


class HarmlessWatchdog(Watchdog):
    """Notes its deadlines, and never ends the process."""

    def __init__(self, path):
        super().__init__(path)
        self.limits = []

    def arm(self, limit_s, is_timeout, allowance_s=0.0):
        self.limits.append((limit_s, is_timeout))

    def disarm(self):
        pass

    def abandon(self, reason):
        raise AbandonedError(reason)


def operation(solver, arguments, reference, **settings):
    return wt.Operation(
        name="op", fields={}, arguments=lambda g, rng: arguments(rng), reference=lambda g, a: reference(a),
        solvers=[solver], **settings,
    )  # fmt: skip


def c_solver(folder, source, modes=(0,), **settings):
    """The function `kernel`, with the parameter MODE."""
    (folder / "kernel.c").write_text(source)
    return wt.C(name="c", source=folder / "kernel.c", entry="kernel", params={"MODE": modes}, **settings)


def python_solver(*calls):
    """One config for each function of the arguments."""
    return wt.Python(name="python", call=lambda g, c, **a: calls[c.mode](**a), params={"mode": range(len(calls))})


def doubling(solver, size=1000, **settings):
    """out = 2 x"""
    return operation(
        solver,
        lambda rng: {"out": wt.Out(size, np.float32), "x": 1 + rng.random(size, np.float32), "n": np.int32(size)},
        lambda a: {"out": 2 * a["x"]},
        **settings,
    )


class Rank:
    def __init__(self, folder, operation, backend=None, box=None, **settings):
        self.backend, self.box = backend or CpuBackend(folder), box or HarmlessWatchdog(folder / "box")
        self._operation, self._builder = operation, LocalBuilder(folder / "builder")
        self._build = make_build(operation, operation.solvers[0], self.backend.device)
        self._runner = Runner(self.backend, {"op": operation}, RunnerSettings(**{"timeout_s": 30} | settings), self.box)

    def reports(self, configs=None, baseline=False, problem=0, **batch):
        build, jobs, binaries = self._build, [], {}
        for config in range(build.space.size) if configs is None else configs:
            if build.is_compiled:
                compiled = self._builder.compile(build.compile_job(build.defines(wt.Values({})), config))
                assert compiled.binary, compiled.log
                binaries[str(config)] = compiled.binary
            workspace = build.workspace_bytes(wt.Values({}), config)
            launches = build.launches(wt.Values({}), config)
            jobs.append(Job(config, build.name, build.space.config(config), str(config), launches, baseline, workspace))
        batch = Batch(problem=problem, operation="op", geometry={}, jobs=tuple(jobs), **batch)
        on_host = not (self._operation.arrays == "torch" and self.backend.device.platform.is_gpu)
        fetch = partial(make_dataset, self._operation, wt.Values({}), with_reference=on_host)
        return list(self._runner.run(batch, binaries, fetch))

    def run(self, *configs, **batch):
        """Outcomes, in the order of the configs."""
        reports = self.reports(configs or None, **batch)
        assert reports[-1].failure is None, reports[-1].failure
        return sorted(outcome for report in reports for outcome in report.outcomes)

    def statuses(self, *configs, **batch):
        return [outcome.status for outcome in self.run(*configs, **batch)]
