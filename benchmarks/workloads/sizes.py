"""Loads a workload: whole, or with SMALL_WORKLOADS set, cut down to two configs on two tiny geometries."""

import functools
import importlib
import os

SMALL_PARAMS = {"block_size_x": [32], "block_size_y": [4, 8]}


@functools.cache
def load(name):
    workload = importlib.import_module(name)
    if os.environ.get("SMALL_WORKLOADS"):
        workload.PARAMS = {name: SMALL_PARAMS.get(name, values[:1]) for name, values in workload.PARAMS.items()}
        first = workload.GEOMETRIES[0]
        workload.GEOMETRIES = [{field: min(size, most) for field, size in first.items()} for most in (9, 12)]
    return workload
