"""Both matrix products of a mixture-of-experts layer, on the kernel of vLLM or SGLang.

Each of M tokens goes to `top_k` experts. `up` is its product with their gate and up projections, and `down` the product
of the activations with their down projections, times the router's weights. E and N are as one rank sees them.
"""

import warptune as wt

from . import problem

FIELDS: dict[str, wt.Field] = {
    **{name: wt.Field(int, minimum=1) for name in ("M", "E", "N", "K", "top_k")},
    "dtype": wt.Field(str, default="bfloat16", choices=("bfloat16", "float16", problem.FP8)),
    **{name: wt.Field(int, default=0, minimum=0) for name in ("block_n", "block_k")},
    "per_channel": wt.Field(bool, default=False),
    "fp8": wt.Field(str, default="float8_e4m3fn", choices=("float8_e4m3fn", "float8_e4m3fnuz")),
    "gated": wt.Field(bool, default=True),
    "routing": wt.Field(str, default="uniform", choices=("uniform", "skewed")),
    **{name: wt.Field(int, default=1, minimum=1) for name in ("tp", "ep")},
}


def load() -> list[wt.Operation]:
    """The operation, with the kernel that is installed now. Ranks import this package, and need no engine."""
    from .engines import find_engine
    from .solver import make_solvers

    moe = wt.Operation(
        name="moe",
        fields=FIELDS,
        arguments=problem.arguments,
        reference=problem.reference,
        gpu_reference=problem.reference,
        work=problem.work,
        rtol=problem.TOLERANCE,
        atol=problem.TOLERANCE,
        shapes=[
            {"M": tokens, "E": 8, "N": 1792, "K": 4096, "top_k": 2, "tp": 8} for tokens in (1, 64, 1024)
        ],  # Mixtral
        solvers=make_solvers(find_engine()),
    )
    return [moe]
