"""Triton's interpreter as a device: its arithmetic, its checks, and that its times stay its own."""

import ml_dtypes
import numpy as np
import pytest
import triton
import triton.language as tl
from triton.language.extra.libdevice import rsqrt

import warptune as wt
from support.cpu_rank import Rank, operation
from warptune.tasks.core.devices import local_devices, most_alike, typical_device
from warptune.tasks.platforms.interpreter.backend import InterpreterBackend
from warptune.tasks.triton import compat

BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def interpret(kernel, *arrays, **constants):
    pointers = [compat.Typed(f"*{compat.type_name(one.dtype)}", one.ctypes.data) for one in arrays]
    compat.interpret(kernel, (1, 1, 1), dict(zip(kernel.arg_names, pointers, strict=False)) | constants)


@triton.jit
def product(out, a, b):
    at = 16 * tl.arange(0, 16)[:, None] + tl.arange(0, 16)
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at)))


@pytest.mark.parametrize("dtype", [BF16, FP8, ml_dtypes.float8_e5m2])
def test_dots_of_narrow_floats_are_exact_and_are_rounded_to_nearest(dtype):
    a, b = (np.random.default_rng(0).integers(-8, 8, (2, 16, 16)) / 256).astype(dtype)  # some are subnormal in FP8
    wanted = a.astype("f4") @ b.astype("f4")
    for out in (np.empty((16, 16), "f4"), np.empty((16, 16), BF16)):
        interpret(product, out, a, b)
        assert out.tolist() == wanted.astype(out.dtype).tolist()


@triton.jit
def convert(out, x):
    at = tl.arange(0, 4)
    tl.store(out + at, tl.load(x + at))


def test_fp8_ties_go_to_even_and_large_values_saturate():
    out = np.empty(4, FP8)
    interpret(convert, out, np.float32([1.0625, 1.97, 1e6, -1e6]))
    assert out.tolist() == [1, 2, 448, -448]


@triton.jit
def in_bfloat16(out, total, x):
    at = tl.arange(0, 4)
    value = tl.load(x + at)
    tl.store(out + at, tl.where(value < 0, -value, value * value + 1) + value.sum())
    tl.atomic_add(total + 0 * at, value)


def test_bfloat16_is_computed_with_as_numbers():
    out, total = np.empty(4, BF16), np.ones(1, BF16)
    interpret(in_bfloat16, out, total, np.array([-2, 0.5, 1.5, 3], BF16))
    assert (out.tolist(), total.tolist()) == ([5, 4.25, 6.25, 13], [4])


@triton.jit
def as_compiled(out, x):
    at = tl.arange(0, 4)
    for row in tl.range(2, num_stages=2):
        value = min(rsqrt(tl.load(x + at)), 0.5) + tl.extra.libdevice.pow(2.0, row.to(tl.float32))
        tl.store(out + row.to(tl.int64) * 4 + at, value, at > 0 and at < 3)


def test_counters_libdevice_and_logic_work_as_when_compiled_and_the_language_is_left_as_it_was():
    before = [dict(vars(one)) for one in (tl, tl.core, tl.tensor, triton.JITFunction)]
    out = np.zeros(8, "f4")
    interpret(as_compiled, out, np.float32([1, 1, 16, 1]))

    assert out.tolist() == [0, 1.5, 1.25, 0, 0, 2.5, 2.25, 0]
    assert [dict(vars(one)) for one in (tl, tl.core, tl.tensor, triton.JITFunction)] == before


@triton.jit
def faulty(out, x, MODE: tl.constexpr):
    at = tl.arange(0, 3 if MODE == 5 else 8)
    value = 2 * tl.load(x + at)
    if MODE == 2:
        tl.store(out + 8, 0)
    if MODE == 3:
        tl.store(x, 0)
    if MODE == 4:
        old = tl.load(out + at)
        value = tl.where(old == old, old, value)
    tl.store(out + at, value, at < 8 - (MODE == 1))


def test_a_trial_is_one_checked_call_and_a_final_three(tmp_path, monkeypatch):
    solver = wt.Triton(name="t", kernel=faulty, params={"MODE": range(6)}, grid=lambda g, c: 1)
    doubling = operation(
        solver, lambda rng: {"out": wt.Out(8, "f4"), "x": rng.random(8, "f4")}, lambda a: {"out": 2 * a["x"]}
    )
    calls, real = [], compat.interpret
    monkeypatch.setattr(compat, "interpret", lambda *given: (calls.append(given), real(*given)))
    rank = Rank(tmp_path, doubling, InterpreterBackend(tmp_path))

    outcomes = rank.run()
    assert [one.status for one in outcomes] == ["ok", *["wrong_result"] * 3, "ok", "launch_error"]
    assert "power of 2" in outcomes[5].detail and len(calls) == 6
    honest, keeps_old_values = rank.run(0, 4, final=True)
    assert (honest.status, keeps_old_values.status, len(calls)) == ("ok", "wrong_result", 12)


def test_it_is_no_machines_device_and_like_no_other():
    ours = typical_device("interpreter")
    assert local_devices(["interpreter"]) == [ours] and ours not in local_devices()
    assert most_alike([ours.id], [local_devices()[-1].id, "H100 (sm_90, 132 SMs)"]) == []
