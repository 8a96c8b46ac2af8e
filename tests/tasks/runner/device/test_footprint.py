"""What a geometry takes of the host's memory."""

import tracemalloc

import numpy as np
import pytest

import warptune as wt
from support.cpu_rank import operation, python_solver
from warptune.orchestrator.cluster import actors
from warptune.tasks.platforms.cpu.backend import CpuBackend
from warptune.tasks.runner.device.arena import Arena
from warptune.tasks.spec.dataset import make_dataset, making

SIZE = 16 << 20  # bytes of one array
G = wt.Values({})


def adding(calls):
    """y += x. Its footprint is five arrays, of which four are known before the reference has run."""

    def reference(a):
        calls.append("reference")
        return {"y": np.add(a["y"], a["x"], out=a["y"])}

    arguments = lambda rng: {name: rng.random(SIZE // 4, np.float32) for name in "yx"}  # noqa: E731
    return operation(python_solver(print), arguments, reference)


def peak_of(work):
    """In arrays. NumPy reports its allocations to tracemalloc; a back end's own are not counted."""
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1] / SIZE
    finally:
        tracemalloc.stop()


def test_a_dataset_is_made_within_its_footprint():
    dataset, peak = peak_of(lambda: make_dataset(adding([]), G, 0))
    assert dataset.footprint == 5 * SIZE and peak < 4.5


def test_a_cpu_rank_shares_a_stored_dataset_and_makes_no_temporary_of_its_size(tmp_path):
    op, backend = adding([]), CpuBackend(tmp_path)
    dataset, allocate, allocated = make_dataset(op, G, 0), backend.allocate, []
    for array in (*dataset.arguments.values(), *dataset.expected.values()):
        array.flags.writeable = False  # as Ray hands them out
    backend.allocate = lambda size: allocated.append(size) or allocate(size)

    fault, peak = peak_of(lambda: Arena(backend, op, G, dataset).find_fault())

    assert fault.startswith("y differs from the reference") and peak < 0.75
    assert sum(allocated) < 2.1 * SIZE


@pytest.mark.parametrize(("arrays", "references", "fits"), [(3.9, 0, False), (4.9, 1, False), (5, 1, True)])
def test_a_geometry_is_refused_once_it_is_known_to_pass_a_quarter_of_the_memory(monkeypatch, arrays, references, fits):
    monkeypatch.setattr(making, "usable_memory_bytes", lambda: int(4 * arrays * SIZE))
    worker, calls = actors.WorkerActor(), []
    worker._operations = {"op": adding(calls)}

    answer, dataset = worker.prepare("op", {}, 0, True)

    assert (len(calls), dataset is not None) == (references, fits)
    assert answer == 5 * SIZE if fits else "does not fit in memory" in answer.reason
