"""Host time of a repeated launch under Triton's autotuner, `run` and `record`. The jit function does nothing.

scripts/run python benchmarks/interception.py
"""

import json
import tempfile
import timeit
from pathlib import Path

import numpy as np
import triton
import triton.language as tl
from targets import report

import warptune as wt
from warptune.interception.kernels import Kernel, Launch
from warptune.interception.recording import record
from warptune.tasks.core.devices import devices_of
from warptune.tasks.recordings import folder

try:
    from torch import empty
except ImportError:

    class empty:
        """Its dtype is a name, which Triton converts to text as quickly as PyTorch's."""

        dtype = type("Name", (str,), {"itemsize": 4})("float32")

        def __init__(self, *shape):
            self.array, self.shape = np.zeros(shape, "f4"), shape
            self.data_ptr = self.array.ctypes.data.__int__


triton.knobs.runtime.interpret = True


@triton.jit
def matmul(a, b, c, M, N, K, am, ak, bk, bn, cm, cn, scale, BLOCK: tl.constexpr):
    pass


def microseconds(kernel, arguments):
    launch = kernel[(1,)]
    launch(*arguments)
    return min(timeit.repeat(lambda: launch(*arguments), number=2000, repeat=50)) / 2000 * 1e6


def published(kernel, arguments, path):
    live, device = Kernel(kernel, kernel, kernel.run), devices_of("interpreter")[0].id
    geometry, config = Launch(live, arguments, {}).geometry, live.values(kernel.configs[1])
    fields = {name: {"type": type(value).__name__} for name, value in geometry.items()}
    own = {"fields": fields, "default_solver": "triton", "default_config": config, "kernel": live.id}
    entry = {"operation": "matmul", "device": device, "geometry": geometry, "solver": "triton", "config": config}
    entries = [entry | {"build": "", "time_us": 1, "confirmed": True}]
    path.write_text(
        json.dumps({"format": 1, "operations": {"matmul": own | {"devices": {device: own}}}, "entries": entries})
    )
    return path


def main():
    matmul.run = lambda *arguments, **named: None
    configs = [triton.Config({"BLOCK": size}) for size in (16, 32)]
    kernel = triton.autotune(configs, ["M", "N", "K"], do_bench=lambda call, quantiles: [1.0] * 3)(matmul)
    arguments = (*(empty(64, 64) for _ in range(3)), 64, 64, 64, 64, 1, 64, 1, 64, 1, 0.5)
    usual = microseconds(kernel, arguments)
    with tempfile.TemporaryDirectory() as scratch:
        wt.apply(published(kernel, arguments, Path(scratch, "tuned.json")), strict=True)
        served = microseconds(kernel, arguments)
        assert kernel.best_config is configs[1]
        folder.create(place := Path(scratch, "recording"))
        record(place, False, print)
        recorded = microseconds(kernel, arguments)
        assert folder.kernels_in(place)
        record(place, False, print)  # which drops the first recorder, while its folder is still there
    report(served <= usual, f"{served:.1f} us under run, {usual:.1f} us under Triton's autotuner", "no more")
    report(recorded <= usual + 20, f"{recorded:.1f} us under record", "at most 20 us more")


if __name__ == "__main__":
    main()
