"""Matrix product: out[m,n] = op(a)[m,k] * op(b)[k,n], for each matrix of a batch.

Matrices are column-major and dense, as in BLAS, so DeepBench's lists read unchanged. `a_t` says that `a` is stored as
k x m, and `b_t` that `b` is stored as n x k. For a row-major product, swap m with n and a_t with b_t. All three
matrices have one dtype, and sums are kept in float32.

NumPy and CuPy are row-major, so they see every matrix transposed: `out` has the shape (batch, n, m).
"""

import warptune as wt

from . import blocked, library, portable, problem, skinny, tensor_cores, tiled

# All that logs may name, so that their geometries can be listed. The solvers cover the first three.
DTYPES = (
    *("float32", "float16", "bfloat16", "tfloat32", "float64", "complex64", "complex128", "int8", "int32"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
)

gemm = wt.Operation(
    name="gemm",
    fields={
        "m": wt.Field(int, minimum=1),
        "n": wt.Field(int, minimum=1),
        "k": wt.Field(int, minimum=1),
        "a_t": False,
        "b_t": False,
        "batch": wt.Field(int, default=1, minimum=1),
        "dtype": wt.Field(str, default="float32", choices=DTYPES),
    },
    arguments=problem.arguments,
    reference=problem.reference,
    gpu_reference=problem.reference,
    work=problem.work,
    shapes=[  # from DeepBench
        {"m": 35, "n": 700, "k": 2048},
        {"m": 1760, "n": 16, "k": 1760},
        {"m": 3072, "n": 1, "k": 1024},
        {"m": 512, "n": 32, "k": 512, "b_t": True},
        {"m": 1024, "n": 700, "k": 512, "a_t": True},
    ],
    solvers=[tiled.solver, blocked.solver, tensor_cores.solver, skinny.solver, library.solver, portable.solver],
)
