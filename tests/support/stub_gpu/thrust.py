"""CuPy's sorts come prebuilt, with no source, so NumPy's stand in for them."""

import ctypes
import math

SORT_US = 50.0


def replace(module):
    module.sort = lambda dtype, data, keys, shape, *_: _queue(lambda: _rows(data, dtype, shape).sort())
    module.argsort = _argsort


def _argsort(dtype, order, data, keys, shape, *_):
    def sort():
        _rows(order, "i8", shape)[...] = _rows(data, dtype, shape).argsort(kind="stable")

    _queue(sort)


def _rows(address, dtype, shape):
    import numpy as np

    data = (ctypes.c_char * (math.prod(shape) * np.dtype(dtype).itemsize)).from_address(address)
    return np.frombuffer(data, dtype).reshape(shape)


def _queue(action):
    from support.stub_gpu.hooks import machine

    machine.call("launch")
    machine.queue(machine.stream(), "sort", lambda: action() or SORT_US)
