"""2-D convolution: forward, backward-data and backward-weights, with stride, padding, dilation and groups.

Images x[n,c,h,w] and filters[k,c/groups,filter_h,filter_w] give y[n,k,out_h,out_w]. The fields describe that forward
problem, whatever the direction. Each direction computes one tensor, `out`, from the other two: y, the gradient of x, or
the gradient of the filters. Backwards, `y` is the gradient of the output.

In NHWC a tensor has its second axis last. A layout of three parts gives x's, the filters' and y's. As in every
deep-learning library, filters are not flipped.
"""

import warptune as wt

from . import blocked, depthwise, direct, library, problem, tiles
from .geometry import COMPUTED, ITEM_BYTES, LAYOUTS

THREE_BY_THREE = {"filter_h": 3, "filter_w": 3, "pad_h": 1, "pad_w": 1}

conv = wt.Operation(
    name="conv",
    fields={
        **dict.fromkeys(("n", "c", "h", "w", "k", "filter_h", "filter_w"), wt.Field(int, minimum=1)),
        **dict.fromkeys(("pad_h", "pad_w"), wt.Field(int, default=0, minimum=0)),
        **dict.fromkeys(
            ("stride_h", "stride_w", "dilation_h", "dilation_w", "groups"), wt.Field(int, default=1, minimum=1)
        ),
        "direction": wt.Field(str, default="forward", choices=tuple(COMPUTED)),
        "layout": wt.Field(str, default="NCHW", choices=LAYOUTS),
        "dtype": wt.Field(str, default="float32", choices=tuple(ITEM_BYTES)),
    },
    arguments=problem.arguments,
    reference=problem.reference,
    gpu_reference=problem.reference,
    work=problem.work,
    shapes=[  # four layers of ResNet-50, and a depthwise one of MobileNet
        {"n": 8, "c": 64, "h": 56, "w": 56, "k": 256, "filter_h": 1, "filter_w": 1},
        {"n": 8, "c": 128, "h": 28, "w": 28, "k": 128, **THREE_BY_THREE, "layout": "NHWC", "dtype": "float16"},
        {"n": 8, "c": 256, "h": 14, "w": 14, "k": 256, **THREE_BY_THREE, "direction": "backward_data"},
        {"n": 8, "c": 64, "h": 56, "w": 56, "k": 64, **THREE_BY_THREE, "direction": "backward_weights"},
        {"n": 8, "c": 128, "h": 56, "w": 56, "k": 128, **THREE_BY_THREE, "groups": 128},
    ],
    solvers=[  # from the most special to the most general: the first that applies gives the default
        depthwise.solver,
        tiles.pointwise,
        tiles.implicit_gemm,
        direct.solver,
        depthwise.cpu_solver,
        blocked.solver,
        library.solver,
    ],
)
