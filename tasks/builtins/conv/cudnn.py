"""The baseline on a GPU where PyTorch is installed: its convolution, which is cuDNN's."""

from collections.abc import Mapping
from typing import Any

import warptune as wt
from warptune.tasks.builtins.torch_views import as_tensor, on_cupy_stream

from .geometry import COMPUTED, is_nhwc


def convolve(g: wt.Values, c: wt.Values, **arrays: Any) -> None:
    """Runs cuDNN's fastest algorithm, found in the first call, in full precision whatever the program has set."""
    import torch

    # Not `cudnn.flags`, which raises in a program that has set an `fp32_precision`. Those came with PyTorch 2.9.
    cudnn = torch.backends.cudnn
    precision = (cudnn.conv, "fp32_precision", "ieee") if hasattr(cudnn, "conv") else (cudnn, "allow_tf32", False)
    wanted = [(cudnn, "enabled", True), (cudnn, "benchmark", True), precision]
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in wanted]
    autocasts = torch.is_autocast_enabled()
    try:
        torch.set_autocast_enabled(False)
        for setting in wanted:
            setattr(*setting)
        with on_cupy_stream():
            convolve_tensors(g, {name: as_tensor(array) for name, array in arrays.items()})
    finally:
        torch.set_autocast_enabled(autocasts)
        for setting in before:
            setattr(*setting)


def convolve_tensors(g: wt.Values, tensors: Mapping[str, Any]) -> None:
    """Convolves with PyTorch, and copies the new tensor that it returns to the output."""
    import torch

    computed = COMPUTED[g.direction]
    x, filters, y = (
        tensor.permute(0, 3, 1, 2) if is_nhwc(g, name) else tensor
        for name in ("x", "filters", "y")
        for tensor in [tensors["out" if name == computed else name]]
    )
    stride, pad, dilation = (g.stride_h, g.stride_w), (g.pad_h, g.pad_w), (g.dilation_h, g.dilation_w)
    if computed == "y":
        y.copy_(torch.conv2d(x, filters, None, stride, pad, dilation, g.groups))
        return
    wanted = (computed == "x", computed == "filters", False)
    backward = torch.ops.aten.convolution_backward.default
    of_x, of_filters, _ = backward(y, x, filters, None, stride, pad, dilation, False, (0, 0), g.groups, wanted)
    x.copy_(of_x) if computed == "x" else filters.copy_(of_filters)
