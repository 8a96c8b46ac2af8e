"""Chooses among implementations inside a running program. See docs/perf-dispatch.md."""

from warptune.dispatch.decorator import Dispatched, perf_dispatch
from warptune.dispatch.signatures import DispatchError

__all__ = ["DispatchError", "Dispatched", "perf_dispatch"]
