"""How vLLM names the file of a fused MoE layer's configs."""

import re
from collections.abc import Iterator
from typing import Unpack

from warptune.storage.db.perfdb import PerfDb
from warptune.storage.formats.filters import Filters
from warptune.storage.formats.moe_configs import Engine, Layer, prepare_configs
from warptune.storage.publish.gate import Release

_NAMED_DTYPES = ("fp8_w8a8", "fp8_w8a16", "int8_w8a16", "int4_w4a16", "float32")  # for others it opens the plain file
_NEED_SPLIT_K = ("int8_w8a16", "int4_w4a16")  # their kernel's caller does not fill it in


def prepare_vllm(db: PerfDb, path: str, *, force: bool = False, **filters: Unpack[Filters]) -> Release:
    return prepare_configs(Engine("vllm", "vLLM", _file_of, _added, _caveats), db, path, force, filters)


def _added(layer: Layer) -> dict[str, int]:
    return {"SPLIT_K": 1} if layer.dtype in _NEED_SPLIT_K else {}


def _caveats(layer: Layer) -> Iterator[str]:
    if _added(layer):
        yield "the configs have SPLIT_K, which vLLM 0.35 needs and 0.11.0 stops at. For such an old release, remove it."
    if (old := layer.device.replace(" ", "_")) != (new := _device_name(layer)) and "/" not in old:
        yield f"vLLM 0.35 calls this GPU {new}, and 0.11.0 calls it {old}. For such an old release, rename the file."


def _device_name(layer: Layer) -> str:
    device = re.sub(r"[\s/]+", "_", layer.device)
    return "NVIDIA_H200" if "H200" in device.split("_") else device


def _file_of(layer: Layer) -> str:
    name = f"E={layer.experts},N={layer.size},device_name={_device_name(layer)}"
    name += f",dtype={layer.dtype}" * (layer.dtype in _NAMED_DTYPES)
    return f"{name},block_shape=[{layer.block[0]},{layer.block[1]}].json" if layer.block else f"{name}.json"
