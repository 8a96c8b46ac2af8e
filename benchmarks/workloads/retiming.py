"""A long measurement of one CUDA config that shares no code with warptune's timer: the judge of both tuners' picks."""

import math
import statistics
from pathlib import Path

import cupy
import numpy as np

_SAMPLES = 15
_SAMPLE_US = 2000


def true_times_us(workload, geometry, configs):
    """Launches back to back in a CUDA graph, the configs in alternation; the median for each."""
    source = Path(workload.__file__).with_suffix(".cu").read_text()
    host = workload.arguments(geometry, np.random.default_rng(0))
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        arguments = tuple(cupy.asarray(value) if value.ndim else value for value in host)
        graphs = [_graph(workload, geometry, config, source, arguments, stream) for config in configs]
        samples = [[_elapsed_us(graph, stream) / launches for graph, launches, _ in graphs] for _ in range(_SAMPLES)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def _graph(workload, geometry, config, source, arguments, stream):
    macros = "".join(f"#define {name} {value}\n" for name, value in (workload.defines(geometry) | config).items())
    kernel = cupy.RawKernel(macros + source, workload.__name__)
    tiles = (math.prod(config[name] for name in names) for names in workload.GRID_DIV)
    grid = tuple(-(-size // tile) for size, tile in zip(workload.problem_size(geometry), tiles, strict=True))
    block = (config["block_size_x"], config["block_size_y"])
    kernel(grid, block, arguments)

    def capture(launches):
        stream.begin_capture()
        for _ in range(launches):
            kernel(grid, block, arguments)
        return stream.end_capture()

    launches = max(1, min(1000, int(_SAMPLE_US * 4 / _elapsed_us(capture(4), stream))))
    return capture(launches), launches, kernel  # the graph does not keep its module alive


def _elapsed_us(graph, stream):
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    graph.launch(stream)  # warms the caches, and keeps the GPU busy while the rest is queued
    start.record(stream)
    graph.launch(stream)
    end.record(stream)
    end.synchronize()
    return 1000 * cupy.cuda.get_elapsed_time(start, end)
