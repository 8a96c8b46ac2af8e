"""Finds an engine's kernel, and asks the engine's own code which configs it would use without tuning."""

import functools
import importlib.metadata
import importlib.util
import inspect
import json
import os
import re
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import warptune as wt
from warptune.tasks.core.devices import device_label
from warptune.tasks.core.errors import SpecError, describe_exception, install_hint

from .definitions import SourceFile
from .problem import FP8
from .routing import Alignment

VARIABLE, KERNEL = "WARPTUNE_MOE_KERNEL", "fused_moe_kernel"
VLLM, SGLANG, OWN, OTHER = "vllm", "sglang", "builtin", "kernel_file"
# By engine, for newer releases first: the kernel's file, and the file that chooses configs.
_FILES = {
    VLLM: [("model_executor/layers/fused_moe/fused_moe.py",) * 2],
    SGLANG: [
        (
            "kernels/ops/moe/fused_moe_triton_kernels.py",
            "srt/layers/moe/moe_runner/triton_utils/fused_moe_triton_config.py",
        ),
        *(
            (f"{folder}/fused_moe_triton_kernels.py", f"{folder}/fused_moe_triton_config.py")
            for folder in ("srt/layers/moe/moe_runner/triton_utils", "srt/layers/moe/fused_moe_triton")
        ),
    ],
}


@dataclass(frozen=True, eq=False)
class Engine:
    name: str  # of the solver
    title: str  # with its version, for messages
    kernel: Any
    alignment: Alignment
    chooser: Path | None = None  # the file that chooses configs. Shipped ones lie beside it


def find_engine() -> Engine:
    """The engine that the environment names, or else the first that is installed, or else our own kernel."""
    if not importlib.util.find_spec("triton"):
        raise SpecError(f"moe needs Triton. {install_hint('triton')}")
    wanted = os.environ.get(VARIABLE, "")
    if wanted and wanted not in (*_FILES, OWN):
        return _named(Path(wanted).absolute())
    for name in _FILES:
        if wanted in ("", name) and (package := _installed(name)):
            return _in_package(name, package)
    if wanted in _FILES:
        raise SpecError(f"{VARIABLE} is {wanted}, which is not installed. Install it, or give its folder instead.")
    from .kernel import fused_moe_kernel

    return Engine(OWN, "warptune", fused_moe_kernel, Alignment())


def _installed(name: str) -> Path | None:
    """A package's folder. One without __init__.py is only a checkout that lies in the current folder."""
    found = importlib.util.find_spec(name)
    return Path(found.origin).parent if found and found.origin else None


def _named(path: Path) -> Engine:
    for name, layouts in _FILES.items():
        for package in (path, path / name, path / "python" / name, *path.parents):
            kernels = [package / kernel for kernel, _ in layouts]
            if path in kernels or (path.is_dir() and package not in path.parents and any(map(Path.is_file, kernels))):
                return _in_package(name, package)
    if not path.is_file():
        raise SpecError(
            f"{VARIABLE} is {path}, which is no file and holds no engine. "
            f"Give {VLLM}, {SGLANG}, {OWN}, an engine's folder, or a Python file that defines {KERNEL}."
        )
    packages = SourceFile(path, None, {}).packages
    name = next((name for name in _FILES if name in packages), OTHER)
    return _engine(name, str(path), path, _installed(name), path)


def _in_package(name: str, package: Path) -> Engine:
    versions = (one.version for one in importlib.metadata.distributions(name=name, path=[str(package.parent)]))
    title = f"{name} {next(versions, None) or f'in {package}'}"
    for kernel, chooser in _FILES[name]:
        if (package / kernel).is_file():
            return _engine(name, title, package / kernel, package, package / chooser)
    raise SpecError(f"{title} has no {_FILES[name][0][0]}. Set {VARIABLE} to the file that defines {KERNEL}.")


def _engine(name: str, title: str, file: Path, package: Path | None, chooser: Path) -> Engine:
    import triton
    import triton.language as tl

    kernel: Any = SourceFile(file, package and package.parent, {"triton": triton, "tl": tl}).function(KERNEL)
    if not hasattr(kernel, "arg_names"):
        raise SpecError(f"{file} defines no {KERNEL} under @triton.jit. Set {VARIABLE} to the file that does.")
    aligner = file.with_name("moe_align_block_size.py")
    alignment = Alignment(
        has_one_remote_group=name == SGLANG,
        is_short_for_few_tokens=not aligner.is_file() or b"numel() < num_experts" in aligner.read_bytes(),
        is_skipped_for_few_tokens="naive_block_assignment" in kernel.arg_names,
    )
    return Engine(name, title, kernel, alignment, chooser if chooser.is_file() else None)


def is_amd(device: wt.Device) -> bool:
    return device.arch.startswith("gfx")


def untuned_configs(chooser: str, title: str, g: wt.Values, device: wt.Device) -> list[dict[str, Any]]:
    """The config that an engine ships for the nearest token count, if it has a file, and then its default."""
    source = _chooser(chooser, device)
    block = [g.block_n, g.block_k] if g.block_n and g.block_k else None
    values = {"M": g.M, "E": g.E, "N": g.N, "K": g.K, "topk": g.top_k, "block_shape": block, "is_marlin": False}
    values |= {"dtype": FP8 if g.dtype == FP8 else None, "per_channel_quant": g.per_channel}

    def ask(name: str) -> Any:
        function = source.function(name)
        names = inspect.signature(function).parameters.keys() & values.keys() if function else ()
        return function and function(**{one: values[one] for one in names})

    try:
        shipped = _shipped(source.path.with_name("configs"), ask("get_config_file_name") or "")
        nearest = shipped and shipped[min(shipped, key=lambda count: abs(count - g.M))]
        return [dict(one) for one in (nearest, ask("get_default_config")) if one]
    except Exception as error:
        raise SpecError(f"the untuned configs of {title} cannot be worked out: {describe_exception(error)}") from None


def _shipped(folder: Path, name: str) -> dict[int, Any]:
    """SGLang has a folder for each Triton, and takes the newest if the installed one's lacks the file."""
    import triton

    versions = sorted(folder.glob("triton_*"), key=lambda one: [*map(int, re.findall(r"\d+", one.name))], reverse=True)
    for place in (folder, folder / f"triton_{triton.__version__.replace('.', '_')}", *versions):
        if (place / name).is_file():
            return {int(key): one for key, one in json.loads((place / name).read_bytes()).items() if key.isdigit()}
    return {}


class _Unset:
    """Stands for an engine's settings, none of which is on."""

    def __getattr__(self, name: str) -> "_Unset":
        return self

    def __call__(self, *arguments: object, **named: object) -> "_Unset":
        return self

    def __bool__(self) -> bool:
        return False


@functools.lru_cache(8)
def _chooser(path: str, device: wt.Device) -> SourceFile:
    """The file, with this device in place of what the engine would ask PyTorch."""
    name = device.platform.product_name(device.name.removesuffix(device_label()).strip(), device_label())
    amd = is_amd(device)
    platform = _Unset()
    vars(platform).update(is_rocm=lambda: amd, is_cuda=lambda: not amd, get_device_name=lambda *_: name)
    given = {
        "current_platform": platform,
        "is_hip": lambda: amd,
        "get_device_name": lambda *_: name,
        "get_device_name_as_file_name": lambda *_: re.sub(r"[\s/]+", "_", name),
        "_get_cuda_shared_memory_per_block_optin": lambda: None if amd else device.shared_bytes,
    }
    return SourceFile(Path(path), None, types.MappingProxyType(given), _Unset())
