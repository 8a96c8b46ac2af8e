"""Which part of a job a `--shard` does."""

import re
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from warptune.storage.shapes import Shape
from warptune.tasks.core.errors import OptionError
from warptune.tasks.core.values import Values, as_key
from warptune.tasks.spec.operation import Operation


class Part(NamedTuple):
    """One of `parts` equal parts, from 0."""

    position: int
    parts: int

    def holds(self, solver: str, config_key: str) -> bool:
        return self.parts == 1 or zlib.crc32(f"{solver}{config_key}".encode()) % self.parts == self.position

    def of(self, amount: int) -> int:
        return (amount + self.parts - 1 - self.position) // self.parts


WHOLE = Part(0, 1)


def parse_shard(text: str | None) -> Part:
    match = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", str(text or "1/1"))
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise OptionError(f"--shard must be I/N with I from 1 to N, as in 2/8, not {text!r}.")
    return Part(int(match[1]) - 1, int(match[2]))


def share(workload: Mapping[Operation, Sequence[Shape]], shard: Part) -> dict[tuple[str, str], Part]:
    """The shard's geometries, by operation and key, each with its part of their configs.

    Whole geometries are dealt back and forth, heaviest first. With more shards than geometries, several share one.
    So a part depends on the job alone, and not on the order of its shapes.
    """
    weighed = []
    for operation, shapes in workload.items():
        for shape in shapes:
            work = operation.work_of(Values(shape.geometry))
            weighed.append((-work.flops - work.bytes, operation.name, as_key(shape.geometry)))
    geometries = [(name, key) for _, name, key in sorted(weighed)]
    if len(geometries) < shard.parts:
        turn, position = divmod(shard.position, len(geometries))
        return {geometries[position]: Part(turn, len(range(position, shard.parts, len(geometries))))}
    turns = (shard.position, 2 * shard.parts - 1 - shard.position)
    return {geometry: WHOLE for position, geometry in enumerate(geometries) if position % (2 * shard.parts) in turns}
