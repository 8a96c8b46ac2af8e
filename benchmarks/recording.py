"""`record`, `tune` and `run` against Triton's autotuner, on a program at eight sizes, with cold caches. Needs a GPU.

    scripts/run python benchmarks/recording.py

The program is flash-linear-attention's simple GLA if fla-core is installed, and otherwise a matmul with 48 configs.
"""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from targets import report

GLA = """
from fla.ops.simple_gla import chunk_simple_gla

def step_of(batch, length, heads, width):
    shape = batch, length, heads, width
    q, k, v = (torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
    g = torch.nn.functional.logsigmoid(torch.randn(shape[:3], device="cuda")).requires_grad_()
    return lambda: chunk_simple_gla(q, k, v, g)[0].sum().backward()

SIZES = [(2, length, heads, width) for length in (1024, 2048) for heads in (4, 8) for width in (64, 128)]
"""
MATMUL = """
import triton.language as tl

TILES = [(m, n, k) for m in (32, 64, 128) for n in (64, 128) for k in (32, 64)]

@triton.autotune(
    [triton.Config({"BM": m, "BN": n, "BK": k}, w, s) for m, n, k in TILES for w in (4, 8) for s in (3, 4)],
    ["M", "N", "K"],
)
@triton.jit
def matmul(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows, columns = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    total, inner = tl.zeros((BM, BN), tl.float32), tl.arange(0, BK)
    for k in range(0, K, BK):
        left = tl.load(a + rows[:, None] * K + (k + inner)[None, :], mask=rows[:, None] < M, other=0.0)
        total += tl.dot(left, tl.load(b + (k + inner)[:, None] * N + columns[None, :]))
    tl.store(c + rows[:, None] * N + columns[None, :], total.to(tl.float16), mask=rows[:, None] < M)

def step_of(m, n, k):
    a, b, c = (torch.randn(shape, device="cuda", dtype=torch.float16) for shape in [(m, k), (k, n), (m, n)])
    return lambda: matmul[lambda meta: (triton.cdiv(m, meta["BM"]), n // meta["BN"])](a, b, c, m, n, k)

SIZES = [(m, n, 4096) for m in (1, 100, 1024, 4096) for n in (1024, 4096)]
"""
PROGRAM = """
import json, sys, time, torch, triton
{}
steps, started = [step_of(*size) for size in SIZES], time.perf_counter()
for step in steps:
    step()
torch.cuda.synchronize()
first_s = time.perf_counter() - started
print(json.dumps([first_s, [triton.testing.do_bench(step, return_mode="median") for step in steps if sys.argv[1:]]]))
"""


def main():
    has_fla = importlib.util.find_spec("fla") is not None
    warptune, program = [sys.executable, "-m", "warptune.cli"], [sys.executable, "program.py"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program.py").write_text(PROGRAM.format(GLA if has_fla else MATMUL))

        def call(cache, *command):
            caches = {"TRITON_CACHE_DIR": f"{folder}/{cache}", "WARPTUNE_CACHE_DIR": f"{folder}/binaries"}
            return subprocess.check_output(command, cwd=folder, env=os.environ | caches, text=True).splitlines()[-1]

        autotuning_s, theirs = json.loads(call("theirs", *program, "timed"))
        started = time.perf_counter()
        call("ours", *warptune, "record", "-o", "recording", "--", *program)
        call("ours", *warptune, "tune", "recording")
        ours_s = time.perf_counter() - started
        call("ours", *warptune, "publish", "perfdb", "-o", "tuned.json")
        _, ours = json.loads(call("ours", *warptune, "run", "tuned.json", "--strict", "--", *program, "timed"))
    name, ratio = "GLA" if has_fla else "matmul", statistics.geometric_mean(map(float.__truediv__, ours, theirs))
    figure = f"{name}: recorded and tuned in {ours_s:.0f} s, autotuned in {autotuning_s:.0f} s"
    report(autotuning_s >= 10 * ours_s, figure, "10 times faster")
    report(ratio <= 1.02, f"{name}: takes {ratio:.3f} of the autotuned time", "no slower, within 2% of noise")


if __name__ == "__main__":
    main()
