"""Whether the tests can use OpenCL. .ci/opencl provides PoCL, and sets WARPTUNE_TEST_OPENCL."""

import functools
import os

import pytest

needs_pocl = pytest.mark.skipif("WARPTUNE_TEST_OPENCL" not in os.environ, reason="needs pyopencl and PoCL")
TWO_DEVICES = {"POCL_DEVICES": "cpu cpu"}


@functools.cache
def opened(uses_doubles=True):
    from warptune.tasks.platforms.opencl.backend import OpenClBackend

    return OpenClBackend(uses_doubles=uses_doubles)
