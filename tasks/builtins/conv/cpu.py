"""The C solvers."""

import warptune as wt

from .geometry import Verdict, defines, has_matrices, is_covered, is_depthwise, is_small, products

BLOCKED_DEFAULT = {"vectors": 2, "columns": 6, "block": 128, "block_k": 128}
FLAGS = ["-O2"]  # they are vectorised by hand, and -O3 only takes longer to compile
WIDEST_VECTOR_BYTES = 64


def blocked_valid(g: wt.Values, c: wt.Values) -> Verdict:
    """Every geometry compiles its own binaries, so configs that cannot differ much are left out."""
    _, rows, channels, depth = products(g)
    if (c.block > 128 and max(rows, channels) <= 128) or (c.block_k > 128 and depth <= 128):
        return wt.Skip("a smaller block holds the whole product")
    return c.vectors * c.columns in (12, 24) or wt.Skip("the tile suits neither 16 vector registers nor 32")


def depthwise_workspace(g: wt.Values, c: wt.Values) -> int:
    return int(WIDEST_VECTOR_BYTES * (2 * g.filter_h * g.filter_w + (g.h + 2 * g.pad_h) * (g.w + 2 * g.pad_w)))


CPU_SOLVERS = [
    wt.C(
        name="depthwise_cpu",
        source="depthwise.c",
        entry="conv",
        flags=FLAGS,
        applies=lambda g: is_covered(g) and is_depthwise(g),
        defines=defines,
        workspace=depthwise_workspace,
    ),
    wt.C(
        name="blocked",
        source="blocked.c",
        entry="conv",
        flags=FLAGS,
        applies=lambda g: is_covered(g) and has_matrices(g) and is_small(g),
        params={"vectors": [2, 3, 4], "columns": [3, 4, 6], "block": [128, 384], "block_k": [128, 256]},
        default=BLOCKED_DEFAULT,
        valid=blocked_valid,
        defines=defines,
        workspace=lambda g, c: 4 * c.block * (c.block + 2 * c.block_k),
    ),
]
