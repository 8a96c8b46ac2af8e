"""NumPy's questions about a dtype, answered for ml_dtypes' types too, most of which NumPy takes for opaque bytes."""

from typing import Any, TypeGuard

import numpy as np


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


def kind_of(dtype: np.dtype[Any]) -> str:
    return "f" if is_bfloat16(dtype) else dtype.kind


def number_kind(dtype: np.dtype[Any]) -> str:
    """Like `dtype.kind`, for all of ml_dtypes' types too, and with "i" for every integer."""
    if dtype.type.__module__ == "ml_dtypes":
        return "i" if "int" in dtype.type.__name__ else "c" if "complex" in dtype.type.__name__ else "f"
    return "i" if dtype.kind == "u" else dtype.kind


def is_number(value: object) -> TypeGuard[np.generic]:
    """Whether it is a sized scalar that a kernel can take."""
    return isinstance(value, np.number | np.bool_) or (isinstance(value, np.generic) and is_bfloat16(value.dtype))


def is_struct(value: object) -> TypeGuard[np.void]:
    """Whether it is one record, or plain bytes, which a kernel takes by value."""
    return isinstance(value, np.void)


def is_array(argument: object) -> bool:
    """Whether an argument is passed by its address, unlike a number, a struct or None."""
    return argument is not None and not isinstance(argument, np.generic)


def alignment_of(dtype: np.dtype[Any]) -> int:
    """A type's alignment in C. NumPy gives 1 for a struct that was not made with `align=True`."""
    members = (dtype.base.fields or {}).values()
    return max((alignment_of(member[0]) for member in members), default=dtype.base.alignment)


def limits_of(dtype: np.dtype[Any]) -> Any:
    """Like np.finfo. Its `dtype` is that of a complex number's parts."""
    if dtype.type.__module__ != "ml_dtypes":
        return np.finfo(dtype)
    import ml_dtypes  # whoever made the dtype has loaded it already

    return ml_dtypes.finfo(dtype)
