"""Reads a Hugging Face `config.json` as a mixture-of-experts layer, for the token counts that engines tune."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from warptune.storage.shapes.source import Shape, ShapeFile
from warptune.tasks.core.errors import ShapesError
from warptune.tasks.core.fields import Field

TOKEN_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
_MARK = re.compile(r'\s*\{.*"(?:architectures|model_type)"\s*:', re.DOTALL)
_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config", "ffn_config")
_KEYS = {  # the first that a model has counts
    "E": ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts", "num_routed_experts"),
    "top_k": (
        *("num_experts_per_tok", "experts_per_token", "num_experts_per_token", "top_k_experts"),
        *("moe_top_k", "moe_topk", "moe_k"),
    ),
    "N": (
        *("moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size", "expert_hidden_dim"),
        *("ffn_hidden_size", "intermediate_size"),  # those of the dense layers, in a model that has one of the above
    ),
    "K": ("moe_latent_size", "routed_expert_hidden_size", "hidden_size", "d_model"),
}
_FP8 = "fp8_w8a8"
_MODELOPT = {  # block_n, block_k and per_channel, by quant_algo
    "FP8": (0, 0, False),
    "FP8_PER_CHANNEL_PER_TOKEN": (0, 0, True),
    "FP8_PB_WO": (128, 128, False),
    "FP8_BLOCK_SCALES": (128, 128, False),
}
_SCALE_FIELDS = ("block_n", "block_k", "per_channel")
_SMALLEST_BLOCK = 32  # that vLLM cuts a model's blocks into


def is_model_config(text: str) -> bool:
    try:
        document = json.loads(text) if _MARK.match(text) else {}
    except (ValueError, RecursionError):
        return False  # the reader of JSON says where
    settings = _flattened(document)
    return "architectures" in settings or ("model_type" in settings and any(key in settings for key in _KEYS["K"]))


def read_model_config(source: ShapeFile) -> Iterator[Shape]:
    settings = _flattened(json.loads(source.text))
    if lacking := [name for name in ("M", *_KEYS) if name not in source.fields]:
        raise ShapesError(
            f"{source.name} describes a model, and {source.operation} has no field {lacking[0]} for its MoE layer. "
            "Give it to the built-in moe."
        )
    sizes = {name: _size(source, settings, name) for name in _KEYS}
    tp, ep = (int(Field(int).convert(source.fixed.get(name, 1))) for name in ("tp", "ep"))
    if min(tp, ep) < 1 or (tp % ep and ep % tp):
        raise ShapesError(f"--set: of tp={tp} and ep={ep}, one must be a multiple of the other.")
    parts = max(1, tp // ep)
    for name, noun, by, setting in (("E", "experts", ep, f"ep={ep}"), ("N", "intermediate size", parts, f"tp={tp}")):
        if sizes[name] % by and name not in source.fixed:
            raise ShapesError(
                f"{source.name}: the model's {noun} ({sizes[name]}) cannot be divided into {by} for {setting}. "
                f"Choose another tp or ep, or if your engine pads it, give one rank's share with --set {name}=..."
            )
    layer: dict[str, Any] = sizes | {"E": sizes["E"] // ep, "N": sizes["N"] // parts} | _number_format(source, settings)
    layer["gated"] = settings.get("mlp_hidden_act") != "relu2"
    if parts > 1 and "N" not in source.fixed:
        _require_whole_blocks(source, layer, tp)
    if (shared := settings.get("n_shared_experts")) == 1 and ep == 1 and "E" not in source.fixed:
        fused = f"E={layer['E'] + shared},top_k={layer['top_k'] + shared}"
        source.notes.append(f"{source.name}: if SGLang fuses this model's shared expert, add --set {fused}.")
    for count in TOKEN_COUNTS[:1] if "M" in source.fixed else TOKEN_COUNTS:
        yield source.shape(
            {name: one for name, one in (layer | {"M": count}).items() if name in source.fields}, source.name
        )


def _flattened(document: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """A model's settings, with those of its language model over them."""
    settings = {key: value for key, value in document.items() if value is not None}
    for section in _SECTIONS if depth < len(_SECTIONS) else ():
        if isinstance(document.get(section), dict):
            settings |= _flattened(document[section], depth + 1)
    return settings


def _size(source: ShapeFile, settings: Mapping[str, Any], name: str) -> int:
    key = next((key for key in _KEYS[name] if key in settings), None)
    value = source.fixed.get(name, settings.get(key or ""))
    if name in source.fixed:
        return int(Field(int).convert(value))
    if isinstance(value, list) and value:  # by layer or by modality, with the text's first
        value = value[0]
    if name == "E" and (key is None or value in (0, 1)):
        raise ShapesError(
            f"{source.name}: {str(settings.get('model_type', 'this'))[:60]} is no mixture-of-experts model: it has no "
            f"count of experts, such as {' or '.join(_KEYS[name][:3])}. If it is one, give a rank's with --set E=..."
        )
    if type(value) is not int or value < 1:
        fault = f"{key} is {value!r:.40}, not a whole number" if key else f"it has none of {', '.join(_KEYS[name])}"
        raise ShapesError(f"{source.name}: {fault}. Correct it, or add --set {name}=...")
    return value


def _number_format(source: ShapeFile, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The dtype and the kind of scales. A model that is given another dtype has no scales of its own."""
    wanted = source.fixed.get("dtype")
    given = settings.get("quantization_config") or settings.get("compression_config")
    if not given:  # engines serve a float32 model in 16 bits
        return {"dtype": "float16" if settings.get("dtype", settings.get("torch_dtype")) == "float16" else "bfloat16"}
    try:
        # A model that is otherwise FP8 may store its experts in four bits.
        experts = given.get("store_dtype") or given.get("expert_dtype") or settings.get("expert_dtype")
        scales = None if "fp4" in str(experts) else _fp8_scales(given)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ShapesError(f"{source.name}: its quantization_config is malformed. Correct or remove it.") from None
    if scales is None and wanted is None:
        name = str(experts or given.get("quant_algo") or given.get("quant_method"))[:40]
        raise ShapesError(
            f"{source.name}: its experts' quantisation ({name}) is not known to have FP8 weights and activations, "
            "and engines run another kernel for other kinds. To tune it unquantised or in FP8, add "
            f"--set dtype=bfloat16 or --set dtype={_FP8}."
        )
    if scales is None or wanted not in (None, _FP8):
        return {}
    return {"dtype": _FP8, **dict(zip(_SCALE_FIELDS, scales, strict=True))}


def _fp8_scales(given: Mapping[str, Any]) -> tuple[int, int, bool] | None:
    """An FP8 model's `_SCALE_FIELDS`, or None for another quantisation."""
    if algorithm := given.get("quant_algo"):
        return _MODELOPT.get(algorithm.upper())
    method, block, per_channel = given.get("quant_method"), given.get("weight_block_size"), False
    if "config_groups" in given:
        groups = [one for one in given["config_groups"].values() if one.get("weights")]
        group = max(groups, key=lambda one: "expert" in str(one.get("targets")))
        sides = group["weights"], group.get("input_activations") or {}
        if any((side.get("type"), side.get("num_bits")) != ("float", 8) for side in sides):
            return None
        if sides[0].get("strategy") == "group":  # MXFP8
            return None
        block, per_channel = sides[0].get("block_structure"), sides[0].get("strategy") == "channel"
    elif method not in ("fp8", "fbgemm_fp8"):
        return None
    block_n, block_k = map(int, block.split("x") if isinstance(block, str) else block or (0, 0))
    return block_n, block_k, per_channel or method == "fbgemm_fp8"


def _require_whole_blocks(source: ShapeFile, layer: Mapping[str, Any], tp: int) -> None:
    blocks = [int(Field(int).convert(source.fixed.get(name, layer.get(name, 0)))) for name in ("block_n", "block_k")]
    if uneven := [block for block in blocks if block > 0 and layer["N"] % block]:
        smaller = math.gcd(*blocks, layer["N"], layer["K"])
        for_vllm = f" vLLM 0.35 makes smaller blocks: for it, add --set block_n={smaller},block_k={smaller}."
        raise ShapesError(
            f"{source.name}: tp={tp} leaves each rank an intermediate size of {layer['N']}, which cannot be "
            f"divided into the model's blocks of {uneven[0]}. Choose a smaller tp, or divide the experts too, with ep."
            + for_vllm
            * (smaller >= _SMALLEST_BLOCK)
        )
