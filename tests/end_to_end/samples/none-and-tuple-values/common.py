import numpy as np
import triton
import triton.language as tl

import warptune as wt


@triton.jit
def k(y, x, bias, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + at, mask=at < n).to(tl.float32)
    if bias is not None:
        v += tl.load(bias + at, mask=at < n)
    tl.store(y + at, v.to(y.dtype.element_ty), mask=at < n)


def op(name, T=np.float32, params=(), extra=(), **kw):
    return wt.Operation(
        name=name,
        fields={"n": int},
        shapes=[{"n": 256}],
        arguments=lambda g, r: {"y": wt.Out(g.n, T), "x": r.random(g.n).astype(T), **dict(extra), "n": np.int32(g.n)},
        reference=lambda g, a: {"y": a["x"]},
        solvers=[
            wt.Triton(
                name="t",
                kernel=k,
                params={"BLOCK": [128], **dict(params)},
                grid=lambda g, c: triton.cdiv(g.n, c.BLOCK),
                **kw,
            )
        ],
    )
