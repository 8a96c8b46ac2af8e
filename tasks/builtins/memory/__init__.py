"""Memory bandwidth: fill, saxpy and reduce, in four dtypes, from 4 KiB to 1 GiB."""

from warptune.tasks.builtins.memory.operations import fill, reduce, saxpy

__all__ = ["fill", "reduce", "saxpy"]
