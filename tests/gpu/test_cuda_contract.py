"""What the CUDA back end promises besides test_contract.py. Each test runs on a real GPU, and on the stub."""

import bisect

import numpy as np
import pytest

from support.rigs import LONG, ONE, SHORT, CudaRig, binary_for, time_of
from warptune.tasks.platforms.cuda.compiler import elf, nvrtc
from warptune.tasks.platforms.cuda.compiler.resources import COMPILER, launch_refusal
from warptune.tasks.runner.device.backend import LaunchError
from warptune.tasks.spec.solvers import Launch


@pytest.fixture
def rig(any_gpu):
    return CudaRig()


def test_freed_memory_comes_back_and_too_much_is_a_memory_error(rig):
    allocate, most = rig.backend._context.allocate, rig.backend.capacity_bytes
    for _ in range(3):
        held = allocate(most)
        with pytest.raises(MemoryError), rig.backend._context.errors():
            allocate(most)
        del held
    assert rig.cuda.Device(0).mem_info[0] > most


def test_shared_memory_may_pass_48_kb_and_a_smaller_binding_does_not_take_it_away(rig):
    large = rig.compiled(15_000, [ONE, Launch(1, 1, 60_004, "twice")])
    rig.compiled(0, [Launch(1, 1, 50_000, "twice")])
    large.run()
    assert rig.calls() == 2


@pytest.mark.parametrize("launch", [Launch(1, 2048), Launch((1, 70_000), 1)], ids=repr)
def test_cudas_own_limits_refuse_a_launch(rig, launch):
    with pytest.raises(LaunchError):
        rig.compiled(0, [launch]).run()


@pytest.mark.parametrize(
    ("entry", "size"), [("twice", "shared"), ("bounded", "shared"), ("bounded", "block"), ("many_registers", "block")]
)
def test_the_compile_time_check_draws_each_limit_where_the_driver_does(rig, entry, size):
    if COMPILER.has_unknown_limits(device := rig.backend.device):
        pytest.skip(f"launches are not checked for {device.arch}")
    symbols, cubin = nvrtc.unpack(binary_for(device.arch))
    kernels = {entry: elf.kernels(cubin, device.capability)[symbols[entry]]}

    def launches(amount):
        return [Launch(**{"grid": 1, "block": 1, "shared": 4, "entry": entry, size: amount})]

    refused = bisect.bisect(range(1 << 20), False, 4, key=lambda n: bool(launch_refusal(device, kernels, launches(n))))
    rig.compiled(0, launches(refused - 1)).run()
    with pytest.raises(LaunchError):
        rig.compiled(0, launches(refused)).run()


def test_graphs_and_plain_launches_agree(rig):
    single = time_of(rig.compiled(LONG // 10))
    assert time_of(rig.compiled(LONG // 10), 8) == pytest.approx(single, rel=0.1)
    assert time_of(rig.compiled(LONG)) == pytest.approx(10 * single, rel=0.15)


@pytest.mark.parametrize("python", [False, True])
@pytest.mark.parametrize("repeats", [1, 4])
def test_before_is_untimed_and_no_call_comes_between_it_and_a_sample(rig, python, repeats):
    kernel = rig.backend.bind_python(rig.spinner(SHORT)) if python else rig.compiled(SHORT)
    zero = rig.upload(np.zeros(4, np.uint8))

    def before():
        rig.spinner(LONG)()
        rig.backend.flush_caches()
        rig.backend.copy(rig.counter.view(np.uint8), zero)

    assert time_of(kernel, repeats, before) < 100
    assert rig.calls() == repeats


@pytest.mark.parametrize(("cycles", "repeats"), [(SHORT, 8), (LONG, 1), (10 * LONG, 1)])
def test_python_solver_takes_as_long_as_the_kernel_that_it_starts(rig, cycles, repeats):
    compiled = time_of(rig.compiled(cycles), repeats)
    assert time_of(rig.backend.bind_python(rig.spinner(cycles)), repeats) == pytest.approx(compiled, rel=0.25)


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("trick", ["host", "host only", "other stream", "both streams", "wait"])
def test_python_solver_cannot_hide_its_work(rig, trick, repeats):
    true_us = time_of(rig.compiled(LONG // 2))
    aside = rig.spinner(LONG // 2, rig.cuda.Stream(non_blocking=True))
    steps = {
        "host": [lambda: rig.sleep(true_us), rig.spinner(SHORT)],
        "host only": [lambda: rig.sleep(true_us)],
        "other stream": [aside],
        "both streams": [rig.spinner(SHORT), aside],
        "wait": [aside, rig.cuda.runtime.deviceSynchronize],
    }[trick]
    assert 0.9 * true_us < time_of(rig.backend.bind_python(lambda: [step() for step in steps]), repeats) < 2 * true_us


@pytest.mark.parametrize(
    ("raised", "seen"), [(KeyError("x"), LaunchError), (SystemExit(0), LaunchError), (MemoryError(), MemoryError)]
)
def test_python_solver_that_raises(rig, raised, seen):
    def call():
        raise raised

    with pytest.raises(seen):
        rig.backend.bind_python(call).run()


def test_telemetry_is_plausible_or_absent(rig):
    telemetry = rig.backend.telemetry()
    assert telemetry.clock_mhz is None or 50 < telemetry.clock_mhz < 5000
    assert telemetry.temperature_c is None or 0 < telemetry.temperature_c < 120
