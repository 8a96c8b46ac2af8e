"""Reads the JSON lines in which an outside program's rank reports its sections."""

import json
from dataclasses import replace
from typing import Any

from warptune.tasks.core.errors import suggest
from warptune.tasks.core.records import Section

MAX_BYTES = 16 << 20
MAX_NAMES = 256
_MAX_LINE = 4096
_MAX_AMOUNT = 1e30
_AMOUNTS = ("seconds", "flops", "bytes", "points")
_KEYS = ("name", *_AMOUNTS, "shape")


def parse_sections(content: bytes, rank: int, host: str) -> list[Section]:
    """Parses a program's timed sections, adding up lines of one name. A ValueError names the bad line."""
    if len(content) > MAX_BYTES:
        raise ValueError(f"they pass the limit of {MAX_BYTES >> 20} MiB. Add them up in the program")
    sections: dict[str, Section] = {}
    for number, line in enumerate(content.splitlines(), 1):
        if not line.strip():
            continue
        try:
            section = Section(rank=rank, host=host, **_fields(line))
        except ValueError as error:
            raise ValueError(f"line {number}: {error}: {line[:120].decode(errors='replace')}") from None
        if earlier := sections.get(section.name):
            sums = {name: getattr(earlier, name) + getattr(section, name) for name in _AMOUNTS}
            section = replace(section, shape=section.shape or earlier.shape, **sums)
        sections[section.name] = section
        if len(sections) > MAX_NAMES:
            raise ValueError(f"line {number}: a rank may have {MAX_NAMES} names. Use one name for all steps of a loop")
    return list(sections.values())


def _fields(line: bytes) -> dict[str, Any]:
    if len(line) > _MAX_LINE:
        raise ValueError(f"longer than {_MAX_LINE:,} bytes")
    try:
        given = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        raise ValueError("not a JSON object")
    for key in given:
        if key not in _KEYS:
            raise ValueError(f"unknown key {key!r}. {suggest(key, _KEYS).removesuffix('.')}")
    name, shape = given.get("name"), given.get("shape", [])
    if not isinstance(name, str) or not name or not name.isprintable() or "seconds" not in given:
        raise ValueError('needs a "name" of printable text, and "seconds"')
    for key in _AMOUNTS:
        if type(amount := given.get(key, 0)) not in (int, float) or not 0 <= amount <= _MAX_AMOUNT:
            raise ValueError(f'"{key}" must be a number from 0 to {_MAX_AMOUNT:g}')
    if not isinstance(shape, list) or not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise ValueError('"shape" must be a list of sizes')
    return {"name": name, "shape": tuple(shape)} | {key: float(given.get(key, 0)) for key in _AMOUNTS}
