"""Which kinds of device a run uses."""

from collections.abc import Callable

from warptune.orchestrator.options import Options
from warptune.orchestrator.planning import Planner
from warptune.tasks.backends.cuda import require_cuda
from warptune.tasks.compilers import nvrtc
from warptune.tasks.devices import Device, Kind, cpu_device, cuda_devices, typical_gpu
from warptune.tasks.errors import OptionError, SetupError

_MOST_SHARING_RANKS = 32


def choose_kinds(
    planner: Planner, choice: str, gpu_problem: SetupError | None, note: Callable[[str], None]
) -> list[Kind]:
    """`gpu_problem`: why no GPU can be used, if that is so. `note` hears of it if the run goes on without."""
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
        problem = error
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
    """For a cluster, once Ray is up: one device of each kind that the run uses, to try the spec on."""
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
