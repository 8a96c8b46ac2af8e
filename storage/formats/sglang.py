"""How SGLang names the file of a fused MoE layer's configs."""

import re
from typing import Unpack

from warptune.storage.db.perfdb import PerfDb
from warptune.storage.formats.filters import Filters
from warptune.storage.formats.moe_configs import Engine, Layer, prepare_configs
from warptune.storage.publish.gate import Release

_NAMED_DTYPES = ("fp8_w8a8", "int8_w8a8", "int8_w8a16", "int4_w4a16", "float32")  # for others it opens the plain file
_UNKNOWN_TRITON = "0.0.0"  # SGLang falls back on the folders of other versions


def prepare_sglang(db: PerfDb, path: str, *, force: bool = False, **filters: Unpack[Filters]) -> Release:
    return prepare_configs(Engine("sglang", "SGLang", _file_of), db, path, force, filters)


def _file_of(layer: Layer) -> str:
    name = f"E={layer.experts},N={layer.size},device_name={re.sub('[ /]', '_', layer.device)}"
    name += f",dtype={layer.dtype}" * (layer.dtype in _NAMED_DTYPES)
    name += f",block_shape={layer.block}" * bool(layer.block) + ",per_channel_quant=True" * layer.per_channel
    return f"configs/triton_{(layer.triton or _UNKNOWN_TRITON).replace('.', '_')}/{name}.json"
