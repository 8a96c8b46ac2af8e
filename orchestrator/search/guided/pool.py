"""Where one solver's candidates come from: a growing random sample that all geometries share, and single steps."""

import random
from collections.abc import Callable, Sequence

import numpy as np

from warptune.orchestrator.search.guided.features import Ints
from warptune.orchestrator.search.sampling import Sampler, strides
from warptune.tasks.spec.space import Space

_MOST_CONFIGS = 4096
_CHECKS = 512  # calls of `valid` that one sample may spend on growing the pool
_MOST_MOVES = 32  # for one parameter


class CandidatePool:
    """A random sample of a space. Each member is valid for the geometry that drew it, though maybe not for others."""

    def __init__(self, space: Space, default: Sequence[int], seed: str) -> None:
        self.space, self._axes = space, strides(space)
        self.anchors = list(default)
        self._rng = random.Random(seed)
        self._members: list[int] = []
        self._allows: Callable[[int], bool] = lambda _: False
        self._sampler = Sampler(space, lambda config: self._allows(config), f"{seed}/sampler", self.anchors)

    def sample(self, count: int, allows: Callable[[int], bool]) -> list[int]:
        self._allows = allows
        self._members += self._sampler.draw(min(count, _MOST_CONFIGS - len(self._members)), _CHECKS)
        start = self._rng.randrange(len(self._members) or 1)
        return (self._members[start:] + self._members[:start])[:count]

    def around(self, config: int) -> list[int]:
        """Configs that differ in one parameter, valid or not."""
        moves = []
        for stride, size in self._axes:
            here = config // stride % size
            others: Sequence[int] = range(size)
            if size > _MOST_MOVES:  # in a long list, neighbouring values tend to be listed side by side
                others = [*others[max(0, here - 4) : here + 5], *self._rng.sample(others, _MOST_MOVES - 8)]
            moves += [config + (there - here) * stride for there in others if there != here]
        return moves

    def positions(self, configs: Sequence[int]) -> Ints:
        """The positions of many configs' values in their lists, as `Space.positions` gives for one."""
        kind = np.int64 if self.space.size < 2**63 else object
        axes = np.array(self._axes, dtype=kind).reshape(-1, 2)
        return np.asarray(np.array(configs, dtype=kind)[:, None] // axes[:, 0] % axes[:, 1], dtype=np.int64)
