"""Which kinds of device a run uses, and how many ranks its widest trial takes."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from warptune.orchestrator.model.options import Options
from warptune.orchestrator.model.problem import DeviceOperation, Problem
from warptune.orchestrator.planning.planner import Planner
from warptune.orchestrator.scheduling.state import SearchState
from warptune.orchestrator.search.protocol import Candidate
from warptune.tasks.core.devices import Device, Kind, cpu_device, cuda_devices, typical_gpu
from warptune.tasks.core.errors import OptionError, SetupError, SpecError
from warptune.tasks.platforms.cuda.backend import require_cuda
from warptune.tasks.platforms.cuda.compiler import nvrtc
from warptune.tasks.spec.command import Command

_MOST_SHARING_RANKS = 32
_MOST_CALLS = 100_000  # of a solver's `ranks`; past that, a sample of each geometry's configs


def choose_kinds(
    planner: Planner, choice: str, gpu_problem: SetupError | None, note: Callable[[str], None]
) -> list[Kind]:
    """The kinds of device for --device. `gpu_problem` says why no GPU can be used; `note` hears if the run goes on."""
    wanted: list[Kind] = [kind for kind in ("cuda", "cpu") if choice in (kind, "auto", "all")]
    kinds = [kind for kind in wanted if planner.can_use(kind)]
    if not kinds:
        raise OptionError(
            f"none of the chosen solvers runs on --device {choice}. Leave it out, or choose other solvers."
        )
    if planner.needs_gpu:
        if "cuda" not in kinds or gpu_problem:
            cause = gpu_problem or "none of the chosen solvers runs on one. Leave it out, or choose other solvers."
            raise SetupError(f"--objective energy needs an NVIDIA GPU, but {cause}")
    elif gpu_problem and "cuda" in kinds:
        kinds.remove("cuda")
        if not kinds:
            raise gpu_problem
        note(f"tuning on the CPU, since {gpu_problem}")
    kinds = kinds[:1] if choice == "auto" else kinds
    planner.note_skipped(kinds)
    return kinds


def local_devices(planner: Planner, options: Options, note: Callable[[str], None]) -> list[Device]:
    """Each kind of device that a run on this machine alone tunes."""
    if options.archs:
        return _absent_gpus(planner, options)
    gpus = cuda_devices() if options.device != "cpu" and planner.can_use("cuda") else []
    try:
        if options.device != "cpu" and planner.can_use("cuda"):
            require_cuda()
        problem = None
    except SetupError as error:
        can_pretend = not gpus and (options.compile_only or options.dry_run)
        problem = SetupError("no NVIDIA GPU was found. Name one with --arch, such as sm_90.") if can_pretend else error
    kinds = choose_kinds(planner, options.device, problem, note if gpus else lambda _: None)
    if "cuda" not in kinds:
        if (options.ranks or 0) > (most := max(_MOST_SHARING_RANKS, cpu_device().units)):
            raise OptionError(f"--ranks {options.ranks} is more than this machine can run. Give at most {most}.")
        return [cpu_device()]
    if (options.ranks or 0) > len(gpus):
        raise OptionError(
            f"--ranks {options.ranks} needs as many GPUs, and this machine has {len(gpus)}. Lower it, or use --address."
        )
    return [*dict.fromkeys(gpus[: options.ranks]), *([cpu_device()] if "cpu" in kinds else [])]


def stand_ins(planner: Planner, options: Options) -> list[Device]:
    """One device of each kind that a cluster's run uses, to try the spec on once Ray is up."""
    import ray

    has_gpus = ray.cluster_resources().get("GPU")
    problem = None if has_gpus else SetupError("the Ray cluster has no GPU. Add a node with one, or use --device cpu.")
    kinds = choose_kinds(planner, options.device, problem, lambda _: None)
    return [typical_gpu() if kind == "cuda" else cpu_device() for kind in kinds]


def _absent_gpus(planner: Planner, options: Options) -> list[Device]:
    choose_kinds(planner, "cuda", None, lambda _: None)
    for arch in options.archs:
        if not nvrtc.supports(arch):
            raise OptionError(f"--arch {arch}: {nvrtc.toolchain()} cannot compile for it. Try sm_80, sm_90 or sm_100.")
    return [typical_gpu(arch) for arch in dict.fromkeys(options.archs)]


def widest_cpu_trial(device_ops: Sequence[DeviceOperation], states: Mapping[Problem, SearchState]) -> int:
    """The most CPU ranks that one trial takes. Solvers that were not chosen count if they have a win in `states`."""
    return max((width for one in device_ops if one.device.kind == "cpu" for width in _widths(one, states)), default=1)


def _widths(device_op: DeviceOperation, states: Mapping[Problem, SearchState]) -> Iterator[int]:
    for position, build in enumerate(device_op.builds):
        solver = build.solver
        if not isinstance(solver, Command) or solver.ranks is None:
            continue
        for problem in device_op.problems:
            sample = itertools.islice(build.space.shuffled("widths"), _MOST_CALLS // len(device_op.problems))
            configs = itertools.chain([build.default], sample) if position < device_op.chosen else ()
            incumbents = states[problem].finals.incumbents if problem in states else ()
            defenders = (one.config for one in incumbents if one.solver == position)
            for config in itertools.chain(configs, defenders):
                with contextlib.suppress(SpecError):  # the trial will report it
                    if problem.is_valid(Candidate(position, config)):
                        yield solver.width(problem.g, build.space.values(config))
                        if not callable(solver.ranks):
                            break
