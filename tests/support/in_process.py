"""Tunes an operation of one solver in the test's process, on the CPU or a stub GPU, and gives its published kernel."""

import numpy as np

import warptune as wt
from support.cpu_rank import Rank
from support.tuned import publish, tuned
from warptune.tasks.builder.builds import make_build
from warptune.tasks.core.values import as_key
from warptune.tasks.platforms.cuda.backend import CudaBackend

BODY = "void kernel({parameters}) {{ {body} }}"


def source_solver(folder, kind, parameters, body, modes=(0,), declarations="", **settings):
    """The same code as a C function, or as a CUDA kernel of one thread, with the parameter MODE."""
    code, path = BODY.format(parameters=parameters, body=body), folder / {"cpu": "kernel.c", "cuda": "kernel.cu"}[kind]
    path.write_text(declarations + ("" if kind == "cpu" else 'extern "C" __global__ ') + code)
    common = {"name": "s", "source": path, "entry": "kernel", "params": {"MODE": modes}, **settings}
    return wt.C(**common) if kind == "cpu" else wt.Cuda(launch=lambda g, c: wt.Launch(1, 1), **common)


class Tuning:
    def __init__(self, folder, kind, operation):
        self.folder, self.kind, self.operation = folder, kind, operation
        self.rank = Rank(folder, operation, CudaBackend() if kind == "cuda" else None)

    def details(self, *configs):
        return [outcome.detail if outcome.status != "ok" else "ok" for outcome in self.rank.run(*configs)]

    def winner(self, *configs):
        """Holds a final, in which none may fail, publishes it, and loads the kernel as a program would."""
        outcomes = self.rank.run(*configs, final=True)
        assert [outcome.status for outcome in outcomes] == ["ok"] * len(configs), outcomes
        device = self.rank.backend.device
        build = make_build(self.operation, self.operation.solvers[0], device)
        times = {as_key(build.space.config(outcome.job)): outcome.time_us for outcome in outcomes}
        listed = [(build.name, build.space.config(config)) for config in configs]
        records = tuned(
            {}, [{}], listed, lambda g, _, c: times[as_key(c)], device=device.id, builds={build.name: build.id}
        )
        publish(self.folder, records)
        return wt.load(self.folder / "tuned.json", self.operation, device=self.kind).kernel(self.operation)

    def to_device(self, array):
        if self.kind == "cpu":
            return array.copy()
        import cupy

        return cupy.asarray(array)

    def to_host(self, array):
        return np.asarray(array if self.kind == "cpu" else array.get())
