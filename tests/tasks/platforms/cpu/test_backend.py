import numpy as np
import pytest

from warptune.tasks.platforms.cpu import backend
from warptune.tasks.runner.device.backend import Comparison


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_arrays_that_are_split_over_cores_are_copied_and_compared_whole(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(backend, "_PART_BYTES", 8)
    cpu = backend.CpuBackend(tmp_path)
    cpu._cores = cpu._cores[:1] * 3
    expected, got = np.arange(1, 42, dtype=dtype), np.zeros(41, dtype)
    failed = cpu.comparer([Comparison(got, expected)])
    for element in range(41):
        cpu.copy(got.view("u1"), expected.view("u1"))
        assert failed() == []
        got[element] = 0
        assert failed() == [0]
