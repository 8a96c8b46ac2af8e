"""The arithmetic that Triton's interpreter lacks: floats that NumPy does not have, and libdevice's functions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

# ml_dtypes' names, by Triton's.
NARROW = {
    "bf16": "bfloat16",
    "fp8e4nv": "float8_e4m3fn",
    "fp8e4b8": "float8_e4m3fnuz",
    "fp8e5": "float8_e5m2",
    "fp8e5b16": "float8_e5m2fnuz",
}
_IN_NUMPY = {
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "pow": "power",
    "div": "divide",
    "divide": "divide",
    "mul": "multiply",
    "sub": "subtract",
    "rcp": "reciprocal",
    "nearbyint": "rint",
    "finitef": "isfinite",
    "isfinited": "isfinite",
}
_SAME_IN_NUMPY = {
    *("abs", "add", "floor", "ceil", "trunc", "rint", "sqrt", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log10"),
    *("log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh", "hypot", "fmod", "copysign", "nextafter", "ldexp"),
    *("isnan", "isinf", "signbit"),
}
_OTHERS: dict[str, Callable[..., Any]] = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp10": lambda x: 10**x,
    "fma": lambda x, y, z: x.astype(np.float64) * y + z,
    "saturatef": lambda x: np.clip(x, 0, 1),
    "round": lambda x: np.trunc(x + np.copysign(np.nextafter(x.dtype.type(0.5), x.dtype.type(0)), x)),
    "llrint": lambda x: np.rint(x).astype(np.int64),
    "erf": np.vectorize(math.erf, otypes=[float]),
    "erfc": np.vectorize(math.erfc, otypes=[float]),
}


def from_bits(bits: Any, name: str) -> Any:
    """The float32 values of a narrow float's bits."""
    return np.asarray(bits).view(_dtype(name)).astype(np.float32)


def to_bits(values: Any, name: str, towards_zero: bool = False) -> Any:
    """Values rounded to a narrow float, as its bits. FP8 saturates, as on a GPU."""
    import ml_dtypes

    dtype, wide = _dtype(name), np.asarray(values, np.float32)
    if dtype.itemsize == 1:
        largest = np.float32(ml_dtypes.finfo(dtype).max)
        wide = np.asarray(np.clip(wide, -largest, largest))
    bits = wide.astype(dtype).view(f"u{dtype.itemsize}")
    return bits - (abs(from_bits(bits, name)) > abs(wide)) if towards_zero else bits


def libdevice(name: str) -> Callable[..., Any]:
    """A function of libdevice, on NumPy arrays."""
    plain = name.removeprefix("fast_").removesuffix("f") if name.startswith("fast_") else name.removesuffix("_rn")
    if plain in _OTHERS:
        return _OTHERS[plain]
    if plain not in _IN_NUMPY and plain not in _SAME_IN_NUMPY:
        raise NotImplementedError(f"the interpreter lacks libdevice's {name}. Run this kernel on a GPU.")
    function: Callable[..., Any] = getattr(np, _IN_NUMPY.get(plain, plain))
    return function


def _dtype(name: str) -> np.dtype[Any]:
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, NARROW[name]))
    return dtype
