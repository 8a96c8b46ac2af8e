"""The k largest or smallest values of each row of x[rows,length], best first, and their places in the row.

As in torch.topk, NaN ranks above infinity, -0 equals +0, and which of several equal values are picked is left open.
"""

import warptune as wt

from . import problem, solvers

topk = wt.Operation(
    name="topk",
    fields={
        "rows": wt.Field(int, minimum=1),
        "length": wt.Field(int, minimum=1),
        "k": wt.Field(int, minimum=1),
        "largest": True,
    },
    arguments=problem.arguments,
    reference=problem.reference,
    check=problem.check,
    work=problem.work,
    shapes=[
        {"rows": 1, "length": 10_000, "k": 10},
        {"rows": 1, "length": 1_000_000, "k": 100, "largest": False},  # nearest neighbours
        {"rows": 1, "length": 10_000_000, "k": 1000},  # retrieval
        {"rows": 64, "length": 128_256, "k": 50},  # sampling from a vocabulary
        {"rows": 4096, "length": 256, "k": 8},  # routing to experts
    ],
    solvers=[solvers.sort, solvers.single_block, solvers.multi_block, solvers.warp, solvers.filtering, solvers.library],
)
