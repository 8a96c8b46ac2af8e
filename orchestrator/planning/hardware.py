"""Which kinds of device a run uses, and how many ranks its widest trial takes."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from warptune.orchestrator.model.options import Options
from warptune.orchestrator.model.problem import DeviceOperation, Problem
from warptune.orchestrator.planning.planner import Planner
from warptune.orchestrator.scheduling.state import SearchState
from warptune.orchestrator.search.protocol import Candidate
from warptune.tasks.builder.compile import compiler_for
from warptune.tasks.core.devices import Device, Kind, cpu_device, gpus_of, typical_device, typical_gpu
from warptune.tasks.core.errors import OptionError, SetupError, SpecError
from warptune.tasks.core.platform import HOST, Platform, by_preference, platform_of, platforms
from warptune.tasks.spec.command import Command

_OTHER_SOLVERS = "Leave it out, or choose other solvers."
_MOST_SHARING_RANKS = 32
_MOST_CALLS = 100_000  # of a solver's `ranks`; past that, a sample of each geometry's configs


def choose_kinds(
    planner: Planner, choice: str, require: Callable[[Platform], None], note: Callable[[str], None] | None = None
) -> list[Kind]:
    """The kinds of device for --device. `require` raises SetupError for a platform that cannot be used."""
    named = (one for one in platforms() if choice == one.kind or (choice in ("auto", "all") and not one.is_emulated))
    wanted = _likely([one for one in named if planner.can_use(one.kind)])
    if not wanted:
        raise OptionError(
            f"none of the chosen solvers runs on --device {choice}. {_OTHER_SOLVERS}{_without_gpu(planner)}"
        )
    kinds: list[Kind] = []
    problems: dict[Platform, SetupError] = {}
    for platform in by_preference(wanted):
        if platform.measures_energy or not planner.needs_gpu:
            try:
                require(platform)
                kinds.append(platform.kind)
            except SetupError as error:
                problems[platform] = error
        if kinds and choice == "auto":
            break
    if not kinds:
        cause = next(iter(problems.values()), SetupError(f"none of the chosen solvers runs on one. {_OTHER_SOLVERS}"))
        if planner.needs_gpu:
            raise SetupError(f"--objective energy needs an NVIDIA GPU, but {cause}")
        raise SetupError(f"{cause}{_without_gpu(planner)}")
    for platform, problem in problems.items():
        if note and platform.discover():
            note(f"tuning on {platform_of(kinds[0]).noun}, since {problem}")
    planner.note_skipped(kinds)
    return kinds


def _without_gpu(planner: Planner) -> str:
    """Sentences on the devices that need no GPU, and that the chosen solvers run on."""
    emulated = (one.kind for one in platforms() if one.is_emulated and planner.can_use(one.kind))
    on_host = f" Or tune with --device {HOST}." if planner.can_use(HOST) else ""
    return on_host + "".join(f" --device {kind} checks configs with no GPU." for kind in emulated)


def _likely(usable: list[Platform]) -> list[Platform]:
    """Leaves out the platforms that count only where they are present. One that is goes before absent GPUs."""
    found = [one for one in usable if one.only_if_present and one.discover()]
    others = [one for one in usable if not one.only_if_present]
    ahead = [one for one in others if not found or (one.is_ray_gpu and one.discover())]
    return [*ahead, *found, *(one for one in others if one not in ahead)] or usable


def local_devices(planner: Planner, options: Options, note: Callable[[str], None]) -> list[Device]:
    """Each model of device that a run on this machine alone tunes."""
    if options.archs:
        return _absent_gpus(planner, options, note)

    def require(platform: Platform) -> None:
        if (options.compile_only or options.dry_run) and platform.arch_pattern and not platform.discover():
            raise SetupError(f"no {platform.product} was found. Name one with --arch, such as {platform.typical_arch}.")
        platform.require()

    kinds = choose_kinds(planner, options.device, require, note)
    gpus = [device for _, device in gpus_of(kinds)]
    if not gpus and (options.ranks or 0) > (most := max(_MOST_SHARING_RANKS, cpu_device().units)):
        raise OptionError(f"--ranks {options.ranks} is more than this machine can run. Give at most {most}.")
    if gpus and (options.ranks or 0) > len(gpus):
        raise OptionError(
            f"--ranks {options.ranks} needs as many GPUs, and this machine has {len(gpus)}. Lower it, or use --address."
        )
    return [*dict.fromkeys(gpus[: options.ranks]), *([cpu_device()] if HOST in kinds else [])]


def stand_ins(
    planner: Planner, options: Options, expects_gpus: Callable[[], bool], note: Callable[[str], None]
) -> list[Device]:
    """One device of each kind that a cluster's run uses, to try the spec on once Ray is up.

    A run that could use a GPU waits for one, unless it can use the CPU too and the cluster is not going to have any.
    """
    import ray

    gpus = _likely([one for one in platforms() if one.is_ray_gpu and planner.can_use(one.kind)])
    has_choice = options.device in ("auto", "all") and planner.can_use(HOST) and not planner.needs_gpu
    is_open = bool(gpus) and has_choice and not ray.cluster_resources().get("GPU")
    is_without = is_open and not (any(map(_has_compiler, gpus)) and expects_gpus())
    if is_without:
        note(f"tuning on the CPU, since the Ray cluster has no GPU. To wait for one, give --device {gpus[0].kind}.")
    elif is_open and not ray.cluster_resources().get("GPU"):
        note("the Ray cluster has no GPU yet. To tune its CPUs instead, give --device cpu.")

    def require(platform: Platform) -> None:
        if platform.is_ray_gpu and is_without:
            raise SetupError("the Ray cluster has no GPU.")
        if not platform.is_ray_gpu and options.device != platform.kind:
            platform.require()  # Ray cannot tell, so the nodes are taken to be like this machine

    kinds = choose_kinds(planner, options.device, require)
    return [cpu_device() if kind == HOST else typical_device(kind) for kind in kinds]


def _has_compiler(platform: Platform) -> bool:
    try:
        return bool(compiler_for(platform.kind).toolchain())
    except SetupError:
        return False


def _absent_gpus(planner: Planner, options: Options, note: Callable[[str], None]) -> list[Device]:
    gpus = list(map(typical_gpu, dict.fromkeys(options.archs)))
    usable = [one.kind for one in platforms() if planner.can_use(one.kind)]
    if usable == [HOST] and options.device in ("auto", "all") and not planner.needs_gpu:
        note("--arch is not used, since the chosen solvers run only on the CPU.")
        return [cpu_device()]
    for gpu in gpus:
        choose_kinds(planner, gpu.kind, lambda _: None)
        if not (compiler := compiler_for(gpu.kind)).supports(gpu.arch):
            other = gpu.platform.typical_arch
            raise OptionError(f"--arch {gpu.arch}: {compiler.toolchain()} cannot compile for it. Try {other}.")
    return gpus


def widest_cpu_trial(device_ops: Sequence[DeviceOperation], states: Mapping[Problem, SearchState]) -> int:
    """The most CPU ranks that one trial takes. Solvers that were not chosen count if they have a win in `states`."""
    return max((width for one in device_ops if one.device.kind == HOST for width in _widths(one, states)), default=1)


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
