"""Checks the solvers of an operation as a rank would, with no Ray and no timing. CUDA runs on the CPU.

    from support import builtins

    shapes = [{"n": 1}, {"n": 4099}]
    builtins.check(saxpy, "cuda", shapes)  # the default config; wt.Cuda, wt.C and wt.Python alike
    for config in builtins.sample_configs(saxpy, "cuda", shapes, 3):
        builtins.check(saxpy, "cuda", shapes, config)
    builtins.check(saxpy, "cuda", shapes, {"threads": 64}, device=builtins.SMALL_GPU)  # the rest as in the default
    builtins.check(saxpy, "cuda", shapes, device=amd.SMALL_GPU)  # in waves of 64 lanes, after hiprtc's prelude
    builtins.compile_for_gpus(saxpy, "cuda", shapes[0], {"threads": 64})  # NVRTC, for sm_80 and sm_90
    builtins.check_on_gpu(saxpy, "cuda", shapes)  # in tests/gpu/

A solver is given by name or as itself. Shapes that `applies` or `valid` refuses are passed over, but one must be left.
Builds are kept, so many shapes with the same config and `defines` cost one compile.
"""

import faulthandler
import functools
import itertools
import os
import signal
import tempfile
import threading
import traceback
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import warptune as wt
from support import host_builds
from warptune.tasks.builder.builds import make_build
from warptune.tasks.builder.compile import compile_once
from warptune.tasks.core.devices import cpu_device, devices_of
from warptune.tasks.core.fields import make_geometry
from warptune.tasks.platforms.cpu.backend import CpuBackend
from warptune.tasks.platforms.hip import hiprtc, rocm
from warptune.tasks.runner.device.arena import Arena
from warptune.tasks.runner.device.arena_cache import ArenaCache
from warptune.tasks.runner.device.buffers import FIRST_POISON, SECOND_POISON
from warptune.tasks.spec.dataset import SEARCH_SEED, make_dataset
from warptune.tasks.spec.dataset.checks import require_working_check
from warptune.tasks.spec.space import Space

H100 = wt.Device("cuda", "NVIDIA H100", "sm_90", 132)
A100 = wt.Device("cuda", "NVIDIA A100", "sm_80", 108)
SMALL_GPU = wt.Device("cuda", "Small GPU", "sm_90", 2)  # small shapes then go round loops that are sized by the SMs
TIMEOUT_S = 120


def geometry(operation, shape):
    return wt.Values(make_geometry(operation.fields, dict(shape), "test"))


def solver_of(operation, solver):
    return {one.name: one for one in operation.solvers}[solver] if isinstance(solver, str) else solver


def valid_configs(operation, solver, shape, device=None):
    solver, g = solver_of(operation, solver), geometry(operation, shape)
    device, space = device or _device_for(solver), Space(solver.params)
    return [space.config(index) for index in range(space.size) if _takes(solver, device, g, space.values(index))]


def sample_configs(operation, solver, shapes, count, device=None, seed=0):
    """Up to `count` configs, each valid for one of the shapes at least."""
    solver, geometries = solver_of(operation, solver), [geometry(operation, shape) for shape in shapes]
    device, space = device or _device_for(solver), Space(solver.params)
    shuffled = map(space.values, space.shuffled(str(seed)))
    taken = (dict(c) for c in shuffled if any(_takes(solver, device, g, c) for g in geometries))
    return list(itertools.islice(taken, count))


def check(operation, solver, shapes, config=None, device=None):
    """Fails unless the result is right and no input or guard changes. Returns how many shapes it ran.

    Each shape runs twice, with other poison in the workspace; CUDA's second run is in reverse order, for missing
    barriers. All that happens in a child process, so a crash or a hang fails only the test.
    """
    solver = solver_of(operation, solver)
    build = _build(operation, solver, device or _device_for(solver))
    index, geometries = _cases(operation, build, shapes, config)
    compile_for_host = _emulated if isinstance(solver, wt.Cuda) else _binary
    modules = [build.is_compiled and compile_for_host(build, build.defines(g), index) for g in geometries]

    def run_all(folder, tell):
        backend = (_Emulator if isinstance(solver, wt.Cuda) else CpuBackend)(folder)
        for g, module in zip(geometries, modules, strict=True):
            tell(f"{operation.name}, {solver.name}, {build.space.config(index)}, {g!r}")
            dataset = make_dataset(operation, g, SEARCH_SEED)
            require_working_check(operation, g, dataset)
            _check_twice(Arena(backend, operation, g, dataset), build, index, module)

    _in_child(run_all)
    return len(geometries)


def check_on_gpu(operation, solver, shapes, config=None):
    """Like `check`, on the first GPU and in this process, with `gpu_reference` if there is one."""
    backend = _gpu()
    build = _build(operation, solver_of(operation, solver), backend.device)
    index, geometries = _cases(operation, build, shapes, config)
    for g in geometries:
        fetch = functools.partial(make_dataset, operation, g, SEARCH_SEED, operation.gpu_reference is None)
        module = build.is_compiled and _binary(build, build.defines(g), index)
        _check_twice(ArenaCache(backend).get(0, SEARCH_SEED, operation, g, fetch), build, index, module)
    return len(geometries)


def compile_for_gpus(operation, solver, shape, config=None, devices=(A100, H100)):
    """Fails on an error or a warning of NVRTC. Returns the binaries, which `nvrtc.unpack` reads."""
    binaries = []
    for device in devices:
        build = _build(operation, solver_of(operation, solver), device)
        index, (g,) = _cases(operation, build, [shape], config)
        compiled = compile_once(build.compile_job(build.defines(g), index))
        assert compiled.binary and not compiled.log, compiled.log
        binaries.append(compiled.binary)
    return binaries


class _Emulator(CpuBackend):
    def load(self, binary):
        return binary

    def set_constant(self, module, symbol, array):
        module.set_constant(symbol, array)

    def bind(self, module, entry, launches, arguments):
        return _EmulatedKernel(module, launches, list(arguments.values()))


class _EmulatedKernel:
    def __init__(self, module, launches, arguments):
        self._module, self._launches, self._arguments, self._reverse = module, launches, arguments, False

    def run(self):
        for one in self._launches:
            self._module.launch(one.entry, one.grid, one.block, self._arguments, one.shared, self._reverse)
        self._reverse = not self._reverse


def _device_for(solver):
    return cpu_device() if solver.runs_on("cpu") else H100


def _takes(solver, device, g, c):
    return not (solver.refusal(device, g) or solver.refusal(device, g, c))


def _cases(operation, build, shapes, config):
    index = build.space.index({**build.solver.default, **(config or {})})
    assert index is not None, f"{config} is outside the space of {build.name}"
    c, geometries = build.space.values(index), [geometry(operation, shape) for shape in shapes]
    taken = [g for g in geometries if _takes(build.solver, build.device, g, c)]
    assert taken, f"{build.name} refuses every shape for {c!r}"
    return index, taken


@functools.cache
def _build(operation, solver, device):
    with mock.patch.object(
        hiprtc, "_path", hiprtc._path if rocm.library_path("hiprtc") else Path
    ):  # emulating needs none
        return make_build(operation, solver, device)


@functools.cache
def _binary(build, defines, index):
    compiled = compile_once(build.compile_job(defines, index))
    assert compiled.binary, compiled.log
    return compiled.binary


def _emulated(build, defines, index):
    job = build.compile_job(defines, index)
    macro_flags = tuple(flag for flag in job.flags if flag.startswith("-D"))
    constants = tuple(build.solver.constants)
    if build.device.kind == "cuda":
        return _cuda_module(job.tree, job.entries, job.macros, constants, macro_flags)
    tree = replace(job.tree, main="hiprtc.cu", files=(("hiprtc.cu", hiprtc.source_of(job).encode()), *job.tree.files))
    return _cuda_module(tree, job.entries, (), constants, (*macro_flags, "-DWAVES_OF_64"))


_cuda_module = functools.cache(host_builds.CudaModule)


def _gpu():
    from warptune.tasks.platforms.cuda.backend import CudaBackend
    from warptune.tasks.platforms.hip.backend import HipBackend

    return HipBackend() if devices_of("hip") and not devices_of("cuda") else CudaBackend()


def _check_twice(arena, build, index, binary):
    backend, solver, g, c = arena.backend, build.solver, arena.g, build.space.values(index)
    size = build.workspace_bytes(g, index)
    arguments = solver.parameters(arena.arguments, None if size is None else arena.workspace(size))
    if build.is_compiled:
        module = backend.load(binary)
        for symbol, name in getattr(solver, "constants", {}).items():
            backend.set_constant(module, symbol, arena.arguments[name])
        kernel = backend.bind(module, solver.entries[0], build.launches(g, index), arguments)
    else:
        kernel = backend.bind_python(functools.partial(solver.call_on(backend.device.kind), g, c, **arguments))
    for which, poison in (("first", FIRST_POISON), ("second", SECOND_POISON)):
        arena.reset(poison)
        kernel.run()
        fault = arena.find_fault()
        assert not fault, f"{solver.name}, {c!r}, {g!r}, {which} run: {fault}"


def _in_child(work):
    """Calls `work(folder, tell)`. If it fails, so does this, with what it last told."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        told, error = Path(folder, "told"), Path(folder, "error")
        told.touch()

        def attempt():
            try:
                work(Path(folder), told.write_text)
            except BaseException:
                error.write_text(traceback.format_exc(limit=-3))

        if not (child := os.fork()):
            try:
                faulthandler.disable()
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(TIMEOUT_S)
                # OpenMP keeps a pool for each thread that has used it, and a fork leaves the pool's threads behind.
                thread = threading.Thread(target=attempt)
                thread.start()
                thread.join()
            finally:
                os._exit(0)
        if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise AssertionError(f"{told.read_text()}: {'it hung' if code == -signal.SIGALRM else cause}")
        if error.exists():
            raise AssertionError(f"{told.read_text()}\n{error.read_text()}")
