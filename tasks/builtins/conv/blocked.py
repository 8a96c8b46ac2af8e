"""The general C solver, on one core."""

import warptune as wt

from .geometry import defines, has_matrices, is_covered, is_small, products

DEFAULT = {"vectors": 2, "columns": 6, "block": 128, "block_k": 128}


def valid(g: wt.Values, c: wt.Values) -> bool | wt.Skip:
    """Leaves out configs that cannot differ much, since every geometry compiles its own binaries."""
    _, rows, channels, depth = products(g)
    if (c.block > 128 and max(rows, channels) <= 128) or (c.block_k > 128 and depth <= 128):
        return wt.Skip("a smaller block holds the whole product")
    return c.vectors * c.columns in (12, 24) or wt.Skip("the tile suits neither 16 vector registers nor 32")


solver = wt.C(
    name="blocked",
    source="blocked.c",
    entry="conv",
    flags=["-O2"],  # it is vectorised by hand, and -O3 only takes longer to compile
    applies=lambda g: is_covered(g) and has_matrices(g) and is_small(g),
    params={"vectors": [2, 3, 4], "columns": [3, 4, 6], "block": [128, 384], "block_k": [128, 256]},
    default=DEFAULT,
    valid=valid,
    defines=defines,
    workspace=lambda g, c: 4 * c.block * (c.block + 2 * c.block_k),
)
