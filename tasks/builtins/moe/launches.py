"""Launches a kernel for both products, with what its engine's own caller would give each parameter."""

from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl

import warptune as wt
from warptune.tasks.core.errors import SpecError

from .engines import KERNEL, SGLANG, VARIABLE, Engine, is_amd
from .problem import FP8, products
from .routing import Alignment

# Features that a plain layer does not use: biases, integer types, fused epilogues, LoRA, and opt-in paths.
_UNUSED: dict[str, Any] = {
    **dict.fromkeys(("a_desc", "b_bias_ptr", "bias_ptr", "add_mask_ptr")),
    **dict.fromkeys(("stride_bbe", "stride_bbn", "stride_bias_e", "stride_bias_n"), 0),
    **dict.fromkeys(("use_int8_w8a8", "use_int8_w8a16", "HAS_BIAS", "USE_TD", "USE_TMA_A", "C_IS_SORTED"), False),
    **dict.fromkeys(("c_sorted", "FUSE_ADD_TO_OUTPUT", "MASK_OUTPUT", "FUSE_SUM_ALL_REDUCE", "FUSE_SWIGLU"), False),
    **dict.fromkeys(("USE_GDC", "GDC_EARLY", "HAS_SWIGLU_ALPHA"), False),
    **dict.fromkeys(("SPLIT_K", "ROUTER_TOPK", "A_OUTPUT_SLICES"), 1),
    **dict.fromkeys(("A_OUTPUT_SLICE_WIDTH", "A_OUTPUT_SLICE_K"), 0),
    **dict.fromkeys(("SWIGLU_ALPHA", "SWIGLU_LIMIT"), 0.0),
}
_USED = """
    a_ptr b_ptr b_desc c_ptr a_scale_ptr b_scale_ptr topk_weights_ptr sorted_token_ids_ptr expert_ids_ptr
    num_tokens_post_padded_ptr N K EM num_valid_tokens stride_am stride_ak stride_be stride_bk stride_bn stride_cm
    stride_cn stride_asm stride_ask stride_bse stride_bsk stride_bsn group_n group_k MUL_ROUTED_WEIGHT top_k
    compute_type use_fp8_w8a8 per_channel_quant per_out_ch_quant naive_block_assignment even_Ks filter_expert SWAP_AB
    swap_ab USE_TMA_B BLOCK_SIZE_M BLOCK_SIZE_N BLOCK_SIZE_K GROUP_SIZE_M
"""


def require_known_parameters(engine: Engine) -> None:
    """Even one with a default is refused: the engine may give it another value, and so run other code."""
    if unknown := [name for name in engine.kernel.arg_names if name not in (*_UNUSED, *_USED.split())]:
        raise SpecError(
            f"{KERNEL} of {engine.title} takes {', '.join(unknown)}, which this warptune cannot give a value. "
            f"Upgrade warptune, or set {VARIABLE} to a release or a file that it knows."
        )


def launches(
    name: str, kernel: Any, alignment: Alignment, g: wt.Values, c: wt.Values, a: Mapping[str, Any], device: wt.Device
) -> list[wt.TritonLaunch]:
    from triton.tools.tensor_descriptor import TensorDescriptor

    is_fp8, pairs, launched = g.dtype == FP8, g.M * g.top_k, []
    family = 0 if is_amd(device) else device.capability // 10
    swaps = is_fp8 and family == 9 and c.BLOCK_SIZE_M < 64 <= c.BLOCK_SIZE_N
    for product, (rows, columns, depth) in products(g).items():
        x, w, x_scale, w_scale = (a.get(f"{product}_{part}") for part in ("x", "w", "x_scale", "w_scale"))
        length = alignment.length(g, c.BLOCK_SIZE_M)
        if name != SGLANG and rows < c.BLOCK_SIZE_M:
            length = min(length, pairs * c.BLOCK_SIZE_M)
        is_even = depth % c.BLOCK_SIZE_K == 0
        has_tma = "USE_TMA_B" in kernel.arg_names and family in (9, 10) and g.block_k > 0
        has_tma = has_tma and is_even and columns % c.BLOCK_SIZE_N == 0
        values = {
            "a_ptr": x,
            "b_ptr": w,
            "b_desc": TensorDescriptor.from_tensor(w, [1, c.BLOCK_SIZE_N, c.BLOCK_SIZE_K]) if has_tma else None,
            "c_ptr": a[product],
            "a_scale_ptr": x_scale,
            "b_scale_ptr": w_scale,
            "topk_weights_ptr": a["topk_weights"],
            "sorted_token_ids_ptr": a["sorted_ids"],
            "expert_ids_ptr": a["expert_ids"],
            "num_tokens_post_padded_ptr": a["padded"],
            "N": columns,
            "K": depth,
            "EM": length,
            "num_valid_tokens": pairs,
            **_strides(x, "stride_am", "stride_ak"),
            **_strides(w, "stride_be", "stride_bn", "stride_bk"),
            "stride_cm": columns,
            "stride_cn": 1,
            **_strides(x_scale, "stride_asm", "stride_ask"),
            **_strides(w_scale, "stride_bse", "stride_bsn", "stride_bsk"),
            "group_n": g.block_n,
            "group_k": g.block_k,
            "use_fp8_w8a8": is_fp8,
            "per_channel_quant": g.per_channel,
            "per_out_ch_quant": g.per_channel,
            "MUL_ROUTED_WEIGHT": product == "down",
            "top_k": pairs // rows,
            "compute_type": tl.float16 if g.dtype == "float16" else tl.bfloat16,
            "naive_block_assignment": alignment.is_skipped(g),
            "filter_expert": g.ep > 1,
            "even_Ks": is_even,
            "SWAP_AB": swaps,
            "swap_ab": swaps,
            "USE_TMA_B": has_tma,
            **_UNUSED,
        }
        grid = triton.cdiv(length, c.BLOCK_SIZE_M) * triton.cdiv(columns, c.BLOCK_SIZE_N)
        named = {one: values[one] for one in kernel.arg_names if one not in c}
        launched.append(wt.TritonLaunch(kernel, grid, **named, **c))
    return launched


def _strides(array: Any, *names: str) -> dict[str, int]:
    """Zeros for an array that is absent or has fewer axes, as the scales of whole tensors do."""
    is_whole = array is not None and array.ndim == len(names)
    return dict(zip(names, array.stride() if is_whole else [0] * len(names), strict=True))
