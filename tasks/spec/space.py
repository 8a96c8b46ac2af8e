"""A solver's configs, numbered so that a space of any size needs no list."""

import enum
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, cast

from warptune.tasks.core.devices import Device
from warptune.tasks.core.values import Value, Values, as_key, from_key
from warptune.tasks.spec.solvers import Solver

_REMEMBERED = 1 << 16


class Absent(enum.Enum):
    """Stands among a parameter's values for the listed configs that lack it."""

    ABSENT = "absent"


class Space:
    """A solver's configs, numbered: the product of the parameters' values. The last parameter changes fastest.

    `params`: each parameter's values.
    `size`: every index is below this.
    """

    def __init__(self, params: Mapping[str, Sequence[Any]]) -> None:
        self.params = {name: tuple(values) for name, values in params.items()}
        self.size = math.prod(len(values) for values in self.params.values())
        self.count = self.size  # of its configs. Their indices are below `size`
        # By repr, since 1, 1.0 and True are equal but are different macros.
        self._positions = {name: {repr(v): n for n, v in enumerate(values)} for name, values in self.params.items()}
        self.values = lru_cache(_REMEMBERED)(lambda index: Values(self.config(index)))
        self.key = lru_cache(_REMEMBERED)(lambda index: as_key(self.config(index)))
        self.index_of_key = lru_cache(_REMEMBERED)(lambda key: self.index(from_key(key)))

    def __contains__(self, index: int) -> bool:
        return 0 <= index < self.size

    def indices(self) -> Iterator[int]:
        """Every index, in the spec's order."""
        return iter(range(self.size))

    def config(self, index: int) -> dict[str, Value]:
        """The config that has this `index`."""
        chosen = zip(self.params.items(), self.positions(index), strict=True)
        return {name: values[n] for (name, values), n in chosen if values[n] is not Absent.ABSENT}

    def positions(self, index: int) -> list[int]:
        """Where each of a config's values is in its parameter's list."""
        positions = []
        for values in reversed(self.params.values()):
            index, position = divmod(index, len(values))
            positions.append(position)
        return positions[::-1]

    def index(self, config: Mapping[str, Value]) -> int | None:
        """The index of `config`, or None if it is not in this space."""
        if not config.keys() <= self.params.keys():
            return None
        index = 0
        for name, positions in self._positions.items():
            position = positions.get(repr(config.get(name, Absent.ABSENT)))
            if position is None:
                return None
            index = index * len(positions) + position
        return index if index in self else None

    def shuffled(self, seed: str) -> Iterator[int]:
        """Every index once, in a seeded order, with memory only for those drawn so far."""
        rng = random.Random(seed)
        moved: dict[int, int] = {}
        for start in range(self.size):
            drawn = rng.randrange(start, self.size)
            yield moved.get(drawn, drawn)
            moved[drawn] = moved.pop(start, start)


class Listed(Space):
    """Some members of a product. They keep its numbering, so that a search can tell which of them are neighbours."""

    def __init__(self, params: Mapping[str, Sequence[Any]], members: Sequence[int]) -> None:
        super().__init__(params)
        self.members, self.count = members, len(members)
        self._members = frozenset(members)

    @classmethod
    def of(cls, params: Mapping[str, Sequence[Value]], configs: Sequence[Mapping[str, Value]]) -> "Listed":
        """The space of `configs`, which may lack each other's keys. `params` has all of their values."""
        lacking = {name for config in configs for name in params if name not in config}
        product = Space({name: [*values, *[Absent.ABSENT] * (name in lacking)] for name, values in params.items()})
        return cls(product.params, [index for config in configs if (index := product.index(config)) is not None])

    def __contains__(self, index: int) -> bool:
        return index in self._members

    def indices(self) -> Iterator[int]:
        return iter(self.members)

    def shuffled(self, seed: str) -> Iterator[int]:
        return map(self.members.__getitem__, Space({"place": range(self.count)}).shuffled(seed))


def space_of(solver: Solver) -> Space:
    return Listed.of(solver.params, solver.configs) if solver.configs else Space(solver.params)


class Constraint:
    """A solver's space and `valid`. Answers that did not depend on the geometry are remembered for all geometries."""

    def __init__(self, solver: Solver, space: Space, device: Device) -> None:
        self._solver, self._space, self._device = solver, space, device
        self.reads_geometry = False
        self.for_any_geometry = lru_cache(_REMEMBERED)(self._for_any_geometry)
        self.pruning: tuple[object, ...] = ()  # the code behind `is_pruned`
        self.is_pruned: Callable[[Values, Values], bool] = lambda g, c: False

    def prune(self, pruning: tuple[object, ...], is_pruned: Callable[[Values, Values], bool]) -> None:
        """Also leaves out the configs that the kernel's own library would."""
        self.pruning, self.is_pruned, self.reads_geometry = pruning, is_pruned, True

    def allows(self, g: Values, index: int) -> bool:
        if index not in self._space or (self.pruning and self.is_pruned(g, self._space.values(index))):
            return False
        if self._solver.valid is None:
            return True
        if not self.reads_geometry:
            answer = self.for_any_geometry(index)
            if answer is not None:
                return answer
            self.reads_geometry = True
        return not self._solver.refusal(self._device, g, self._space.values(index))

    def _for_any_geometry(self, index: int) -> bool | None:
        """Whether a config is valid, or None if that depends on the geometry."""
        try:
            return not self._solver.refusal(self._device, _UNREADABLE, self._space.values(index))
        except (_GeometryRead, Exception):
            return None


class _GeometryRead(BaseException):
    """`valid` read the geometry. It is no Exception, so that users' own handlers let it through."""


class _Unreadable:
    __slots__ = ()  # or vars(g) would read as empty

    def _refuse(self, *_: object) -> Any:
        raise _GeometryRead

    __getattr__ = __getitem__ = __iter__ = __len__ = __contains__ = __eq__ = __hash__ = __repr__ = _refuse


_UNREADABLE = cast(Values, _Unreadable())
