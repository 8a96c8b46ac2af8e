"""One time step of the 3-D acoustic wave equation, in place, at space order 4, 8 or 16."""

from warptune.tasks.builtins.stencil.operation import stencil

__all__ = ["stencil"]
