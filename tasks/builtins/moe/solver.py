"""An engine's kernel as a solver: which configs are searched, and which they must beat."""

import functools
from typing import Any

import warptune as wt

from . import routing
from .engines import VLLM, Engine, is_amd, untuned_configs
from .launches import launches, require_known_parameters
from .problem import FP8

# All that the engines' defaults and shipped files use. A search keeps to the values of their own tuners, below.
_PARAMS = {
    "BLOCK_SIZE_M": (8, 16, 32, 64, 128, 256),
    "BLOCK_SIZE_N": (16, 32, 64, 128, 256),
    "BLOCK_SIZE_K": (32, 64, 128, 256),
    "GROUP_SIZE_M": (1, 2, 4, 8, 16, 32, 64, 128),
    "num_warps": (1, 2, 4, 8, 16),
    "num_stages": (1, 2, 3, 4, 5, 6, 7, 8),
}
_SEARCHED = {
    "BLOCK_SIZE_N": (32, 64, 128, 256),
    "BLOCK_SIZE_K": (64, 128, 256),
    "GROUP_SIZE_M": (1, 16, 32, 64),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5),
}
# AMD's GPUs have a solver of their own, since Triton refuses their options elsewhere.
_AMD_OPTIONS = {"waves_per_eu": (0, 1, 2, 4), "matrix_instr_nonkdim": (0, 16, 32), "kpack": (1, 2)}  # defaults first
_PARAMS_ON_AMD = _PARAMS | {
    "BLOCK_SIZE_M": (16, 32, 64, 128, 256),
    "GROUP_SIZE_M": (1, 2, 4, 8, 16, 32),
    "num_warps": (1, 2, 4, 8),
    "num_stages": (1, 2),
    **_AMD_OPTIONS,
}
# A matrix_instr_nonkdim of 0 means 32 wherever the tile allows that.
_SEARCHED_ON_AMD = {"GROUP_SIZE_M": (1, 4, 8, 16, 32), "num_stages": (2,), "matrix_instr_nonkdim": (0, 16)}
_DEFAULT = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1, "num_warps": 4}
_MOST_SUMS = 256  # for one thread, which has 255 registers
_NOT_SEARCHED = wt.Skip("the engines' tuners do not try it")


def make_solvers(engine: Engine) -> list[wt.Triton]:
    require_known_parameters(engine)
    return [_solver(engine, for_amd) for for_amd in (False, True)]


def _solver(engine: Engine, for_amd: bool) -> wt.Triton:
    name, title, kernel, alignment = engine.name, engine.title, engine.kernel, engine.alignment
    chooser = str(engine.chooser or "")

    @functools.lru_cache(4096)
    def baselines(g: wt.Values, device: wt.Device) -> list[dict[str, int]]:
        return [
            _as_run(name, one, g, device) for one in (untuned_configs(chooser, title, g, device) if chooser else ())
        ]

    def applies(g: wt.Values, device: wt.Device) -> bool | wt.Skip:
        if is_amd(device) != for_amd:
            return wt.Skip(f"it is {'only' if for_amd else 'not'} for AMD's GPUs")
        return _applies(g, device)

    def valid(g: wt.Values, c: wt.Values, device: wt.Device) -> bool | wt.Skip:
        tried = _is_tried(g, c, device, for_amd)
        return _fits_scales(g, c) if tried or vars(c) in baselines(g, device) else tried

    return wt.Triton(
        name=f"{name}_rocm" if for_amd else name,
        kernel=kernel,
        params=_PARAMS_ON_AMD if for_amd else _PARAMS,
        default=_DEFAULT | {"num_stages": 2},
        baselines=baselines,
        applies=applies,
        valid=valid,
        prepare=functools.partial(routing.tables, alignment),
        launch=lambda g, c, a, device: launches(name, kernel, alignment, g, c, a, device),
    )


def _as_run(engine: str, config: dict[str, Any], g: wt.Values, device: wt.Device) -> dict[str, int]:
    """An engine's config as its kernel gets it, with Triton's own defaults, and the nearest values that we have."""
    params = _PARAMS_ON_AMD if is_amd(device) else _PARAMS
    unset = {name: values[0] for name, values in _AMD_OPTIONS.items()}
    config = {"num_warps": 4, "num_stages": 2 if is_amd(device) else 3} | unset | config
    if engine == VLLM and g.block_k:
        config["BLOCK_SIZE_K"] = min(config["BLOCK_SIZE_K"], g.block_n, g.block_k)
    return {name: min((abs(one - config[name]), one) for one in values)[1] for name, values in params.items()}


def _applies(g: wt.Values, device: wt.Device) -> bool | wt.Skip:
    if g.top_k > g.E * g.ep:
        return wt.Skip("top_k is more than there are experts")
    if bool(g.block_n) != bool(g.block_k) or (g.block_k and g.per_channel):
        return wt.Skip("scales are by block, with both block_n and block_k, or per_channel, or neither")
    if g.dtype != FP8:
        return not (g.block_k or g.per_channel) or wt.Skip(f"block_n, block_k and per_channel need dtype={FP8}")
    if not is_amd(device) and device.capability < 89:
        return wt.Skip("FP8 needs sm_89 or newer")
    native = "float8_e4m3fnuz" if device.arch.startswith("gfx94") else "float8_e4m3fn"
    return g.fp8 == native or wt.Skip(f"this GPU's FP8 is another type: add --set fp8={native}")


def _fits_scales(g: wt.Values, c: wt.Values) -> bool | wt.Skip:
    """A kernel takes one scale for each step along K, and SGLang's one for each tile that is no wider than a block."""
    fits_k = g.block_k % c.BLOCK_SIZE_K == 0 and (not g.block_n or g.block_n >= c.BLOCK_SIZE_K)
    fits_n = g.block_n % c.BLOCK_SIZE_N == 0 or g.block_n < c.BLOCK_SIZE_N
    return (fits_k and fits_n) or wt.Skip("a tile would cross a block of scales")


def _are_options_tried(g: wt.Values, c: wt.Values, device: wt.Device) -> bool:
    """Two of AMD's options shape the matrix instructions of gfx9, and the engines tune them only for 16-bit types."""
    has_choice = device.arch.startswith("gfx9") and g.dtype != FP8
    can_size = has_choice and min(c.BLOCK_SIZE_M, c.BLOCK_SIZE_N) > 16
    can_pack = has_choice and not device.arch.startswith("gfx95")  # Triton ignores kpack from there on
    return bool((can_size or not c.matrix_instr_nonkdim) and (can_pack or c.kpack == 1))


def _is_tried(g: wt.Values, c: wt.Values, device: wt.Device, amd: bool) -> bool | wt.Skip:
    for name, values in (_SEARCHED_ON_AMD if amd else _SEARCHED).items():
        if c[name] not in values and not (name == "BLOCK_SIZE_K" and c[name] == g.block_k):
            return _NOT_SEARCHED
    if c.BLOCK_SIZE_M < 16 or (amd and not _are_options_tried(g, c, device)):
        return _NOT_SEARCHED
    if max(64, 2 * g.M - 1) < c.BLOCK_SIZE_M:  # up to 64 rows, since Hopper's fastest instruction needs that many
        return wt.Skip("no expert can have that many tokens")
    if _MOST_SUMS * c.num_warps * (64 if amd else 32) < c.BLOCK_SIZE_M * c.BLOCK_SIZE_N:
        return wt.Skip("its sums do not fit in registers")
    stage_bytes = (c.BLOCK_SIZE_M + c.BLOCK_SIZE_N) * c.BLOCK_SIZE_K * (1 if g.dtype == FP8 else 2)
    fits = not device.shared_bytes or stage_bytes * (c.num_stages - 1) <= device.shared_bytes
    return fits or wt.Skip("its tiles do not fit in shared memory")
