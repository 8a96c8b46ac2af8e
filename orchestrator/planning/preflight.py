"""Tries a spec on its smallest geometry, so that its mistakes show before Ray starts."""

import inspect
import itertools
import math
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from warptune.orchestrator.model.problem import DeviceOperation, Problem
from warptune.orchestrator.search.protocol import Candidate
from warptune.tasks.builder.compile import LocalBuilder, compiler_for
from warptune.tasks.builder.signature import require_fit
from warptune.tasks.core.devices import Kind
from warptune.tasks.core.errors import SpecError
from warptune.tasks.programs import mpi
from warptune.tasks.runner.device.buffers import UNTYPED
from warptune.tasks.runner.program_runner import MANIFEST
from warptune.tasks.spec.command import Command
from warptune.tasks.spec.dataset import SEARCH_SEED, Dataset, make_dataset
from warptune.tasks.spec.dataset.checks import require_working_check
from warptune.tasks.spec.dataset.making import room_for_footprint, with_host_results
from warptune.tasks.spec.preparation import try_on_host
from warptune.tasks.spec.shape_inference import infer_array_specs
from warptune.tasks.spec.solvers import CompiledSolver, Python
from warptune.tasks.triton.solver import Triton

_CONFIGS_TRIED = 10_000  # for one that `prepare` can be called with, if the default is not valid
_LARGE_BYTES = 128 << 20


def needs_host_reference(device_op: DeviceOperation) -> bool:
    if device_op.operation.is_checked_by_agreement:
        return False
    return device_op.device.platform.arrays != "cupy" or not device_op.operation.has_device_reference


def preflight(device_op: DeviceOperation) -> dict[Problem, Dataset]:
    """Checks each chosen solver, or raises SpecError. Returns the datasets that it made, for the run to reuse."""
    datasets: dict[Problem, Dataset] = {}
    by_size = sorted(device_op.problems, key=_size)
    for solver in range(device_op.chosen):
        problem = next((problem for problem in by_size if solver in problem.solvers), None)
        if problem is None:
            continue
        if _needs_no_dataset(problem, solver):
            for default in (one.config for one in problem.defaults if one.solver == solver):
                device_op.builds[solver].launches(problem.g, default)
                device_op.builds[solver].workspace_bytes(problem.g, default)
            continue
        if problem not in datasets:
            try:
                datasets[problem] = _dataset(problem)
            except MemoryError:
                continue  # the run reports it, and goes on
        _check_solver(problem, solver, datasets[problem])
    return {problem: one for problem, one in datasets.items() if one.expected or not needs_host_reference(device_op)}


def _dataset(problem: Problem) -> Dataset:
    """A large one's reference is left to the workers, who make both sets at once, unless a check here needs it."""
    operation, room = problem.device_op.operation, room_for_footprint()
    dataset = make_dataset(operation, problem.g, SEARCH_SEED, False, room)
    is_needed = operation.check or any(solver.prepare for solver in operation.solvers)
    if needs_host_reference(problem.device_op) and (is_needed or dataset.footprint <= _LARGE_BYTES):
        dataset = with_host_results(operation, problem.g, dataset, room)
        require_working_check(operation, problem.g, dataset)
    return dataset


def _needs_no_dataset(problem: Problem, solver: int) -> bool:
    """Whether the arguments' types tell all that can be checked here, so that a model's weights need not be made."""
    device_op, operation = problem.device_op, problem.device_op.operation
    is_left_to_ranks = device_op.device.platform.is_gpu and operation.has_device_reference
    is_triton = isinstance(device_op.builds[solver].solver, Triton)
    return is_triton and is_left_to_ranks and infer_array_specs(operation, problem.g) is not None


def _size(problem: Problem) -> tuple[float, float]:
    numbers = (max(1, abs(value)) for value in problem.geometry.values() if not isinstance(value, str))
    return problem.work.flops + problem.work.bytes, math.prod(numbers)


def _check_solver(problem: Problem, position: int, dataset: Dataset) -> None:
    build = problem.device_op.builds[position]
    solver = build.solver
    if solver.prepare:
        configs = itertools.chain([build.default], itertools.islice(build.space.indices(), _CONFIGS_TRIED))
        config = next((one for one in configs if problem.is_valid(Candidate(position, one))), None)
        operation, g = problem.device_op.operation, problem.g
        prepared = None if config is None else try_on_host(operation, solver, g, build.space.values(config), dataset)
        if prepared is None:
            return  # its types are unknown until a rank calls it
        dataset = prepared
    parameters = solver.parameters(dataset.arguments, np.empty(0, UNTYPED))
    if problem.is_valid(Candidate(position, build.default)):
        build.launches(problem.g, build.default)
        build.workspace_bytes(problem.g, build.default)
    if isinstance(solver, Python):
        return _check_call(solver, build.device.kind, solver.with_built(parameters, object))
    if isinstance(solver, Command):
        return _check_command(solver, problem, position, dataset)
    if not isinstance(solver, CompiledSolver):
        return  # a Triton kernel's arguments were matched when its problems were planned
    job = build.compile_job(problem.defines[position], build.default)
    if job.fault and problem.is_valid(Candidate(position, build.default)):
        raise SpecError(job.fault)
    with tempfile.TemporaryDirectory(prefix="warptune-") as folder:
        source = compiler_for(job.kind, job.compiler).preprocess(job, LocalBuilder(Path(folder)).root_of(job.tree))
    if source is None:
        macros = (f"#define {name} {text}" for name, text in job.macros)
        source = "\n".join([*macros, *(content.decode(errors="replace") for _, content in job.tree.files), *job.flags])
    for entry in solver.entries:
        require_fit(f"solver {solver.name!r}: {solver.folder / solver.source}", source, entry, parameters)


def _check_command(solver: Command, problem: Problem, position: int, dataset: Dataset) -> None:
    build = problem.device_op.builds[position]
    if problem.is_valid(Candidate(position, build.default)):
        build.width(problem.g, build.default)
        solver.run_words(problem.g, build.space.values(build.default))
    if solver.ranks is not None and solver.launcher is None:
        mpi.find_mpiexec()
    for name, value in dataset.arguments.items():
        if value is None or name in dataset.layouts:
            what = "None" if value is None else "a view that keeps its strides"
            raise solver.error(f"the argument {name!r} becomes a file, so it cannot be {what}. Give a dense array.")
        if not re.fullmatch(r"\w{1,60}", name):
            raise solver.error(f"the argument {name!r} becomes a file. Name it with letters, digits and underscores.")
    taken = {MANIFEST, *(f"{name}.bin" for name in dataset.arguments)}
    for source in solver.sources:
        if Path(source).parts[0] in taken:
            raise solver.error(f"the source {source} has the name of an argument's file. Rename it.")


def _check_call(solver: Python, kind: Kind, parameters: Mapping[str, object]) -> None:
    try:
        inspect.signature(solver.call_on(kind)).bind("g", "c", **parameters)
    except ValueError:
        return  # a built-in with no signature
    except TypeError as error:
        raise solver.error(
            f"the arguments do not fit call: {error}. It is called as call(g, c, {', '.join(parameters)}), "
            "with those after g and c passed by name."
        ) from None
