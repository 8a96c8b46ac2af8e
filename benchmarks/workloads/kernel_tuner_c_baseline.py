"""Tune a sample of cpu_gemm with Kernel Tuner's C back end, with its own defaults: 7 timed calls, every output checked.

python kernel_tuner_c_baseline.py GEOMETRIES CONFIGS
"""

import json
import sys
import time
from pathlib import Path

import cpu_gemm
import kernel_tuner
import numpy as np

# That back end takes a function's return value as its time in milliseconds.
TIMED = """
#include <time.h>
extern "C" float timed(float* C, const float* A, const float* B, int M, int N, int K) {
  timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  cpu_gemm(C, A, B, M, N, K);
  clock_gettime(CLOCK_MONOTONIC, &end);
  return (end.tv_sec - start.tv_sec) * 1e3 + (end.tv_nsec - start.tv_nsec) / 1e6;
}
"""

if __name__ == "__main__":
    geometries, configs = map(int, sys.argv[1:])
    source = Path(cpu_gemm.__file__).with_suffix(".c").read_text() + TIMED
    for g in cpu_gemm.GEOMETRIES[:: len(cpu_gemm.GEOMETRIES) // geometries]:
        arguments = cpu_gemm.arguments(g, np.random.default_rng(0))
        expected = cpu_gemm.reference(g, np, *arguments).astype(np.float32)
        started = time.perf_counter()
        results, _ = kernel_tuner.tune_kernel(
            "timed",
            source,
            1,
            arguments,
            cpu_gemm.PARAMS,
            restrictions=cpu_gemm.RESTRICTIONS,
            answer=[expected] + [None] * (len(arguments) - 1),
            atol=1e-2,
            lang="C",
            compiler_options=["-O3", "-march=native"],
            quiet=True,
            strategy="random_sample",
            strategy_options={"max_fevals": configs},
        )
        print(json.dumps({"geometry": g, "trials": len(results), "wall_s": time.perf_counter() - started}), flush=True)
