"""NumPy's questions about a dtype, answered for ml_dtypes' bfloat16 too, which NumPy takes for two opaque bytes."""

from typing import Any, TypeGuard

import numpy as np


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


def kind_of(dtype: np.dtype[Any]) -> str:
    return "f" if is_bfloat16(dtype) else dtype.kind


def is_number(value: object) -> TypeGuard[np.generic]:
    """Whether it is a sized scalar that a kernel can take."""
    return isinstance(value, np.number | np.bool_) or (isinstance(value, np.generic) and is_bfloat16(value.dtype))


def limits_of(dtype: np.dtype[Any]) -> Any:
    """Like np.finfo."""
    if not is_bfloat16(dtype):
        return np.finfo(dtype)
    import ml_dtypes  # whoever made the dtype has loaded it already

    return ml_dtypes.finfo(dtype)
