"""With this folder on PYTHONPATH, every process of a run finds the stand-in driver and the stand-in for CuPy."""

import ctypes
import os

_load = ctypes.CDLL.__init__


def _load_stand_in(self, name, *arguments, **options):
    _load(self, os.environ["STAND_IN_DRIVER"] if name == "libcuda.so.1" else name, *arguments, **options)


ctypes.CDLL.__init__ = _load_stand_in
