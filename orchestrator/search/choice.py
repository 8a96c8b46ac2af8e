"""Strategies by name."""

from warptune.orchestrator.search.blind import Exhaustive, Random
from warptune.orchestrator.search.protocol import Search, Strategy


def make_strategy(name: str, search: Search) -> Strategy:
    return Exhaustive(search) if name == "exhaustive" else Random(search)
