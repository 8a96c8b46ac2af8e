"""A program for `doctor`: runs a kernel on the first visible GPU, and says on stdout how that went."""

import sys

import numpy as np

from warptune.tasks.core.errors import SetupError
from warptune.tasks.platforms.cuda.backend import CudaBackend
from warptune.tasks.runner.backend import Comparison


def probe() -> str:
    backend = CudaBackend()
    zeros, ones = (backend.upload(np.full(4096, byte, np.uint8), writable=False) for byte in (0, 1))
    if backend.comparer([Comparison(zeros, zeros), Comparison(zeros, ones)])() != [1]:
        raise SetupError("a test kernel gave a wrong result. Hide this GPU with CUDA_VISIBLE_DEVICES.")
    room = f"{backend.capacity_bytes / 1e9:.3g} GB for arrays"
    return "; ".join([backend.device.id, room, *backend.warnings()])


if __name__ == "__main__":
    try:
        sys.stdout.write(probe())
    except SetupError as error:
        sys.stdout.write(str(error))
        sys.exit(1)
