"""Reads a JSON file as people and their tools save it, within limits. Standard library only."""

import json
import re
from itertools import accumulate
from pathlib import Path
from typing import Any

from warptune.storage.atomic import reason
from warptune.tasks.errors import StorageError

MAX_BYTES = 256 << 20
MAX_DEPTH = 64

_ALL_BUT_BRACKETS = re.compile(r'(?:"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++)++', re.DOTALL)


def read_json(path: Path, remedy: str) -> Any:
    try:
        with path.open("rb") as file:
            # A pipe has no size, so the read is limited as well.
            data = None if path.stat().st_size > MAX_BYTES else file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise StorageError(f"cannot read {path}: {reason(error)}. {remedy}") from None
    if data is None or len(data) > MAX_BYTES:
        raise StorageError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB. {remedy}")
    try:
        text = data.decode(json.detect_encoding(data))
        steps = (1 if bracket in "[{" else -1 for bracket in _ALL_BUT_BRACKETS.sub("", text))
        if any(depth > MAX_DEPTH for depth in accumulate(steps)):
            raise StorageError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels. {remedy}")
        return json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise StorageError(
            f"{path}, line {error.lineno}, column {error.colno}: not JSON ({error.msg}). {remedy}"
        ) from None
    except ValueError as error:
        raise StorageError(f"{path} cannot be read as JSON: {reason(error)}. {remedy}") from None


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document = dict(pairs)
    if len(document) < len(pairs):
        for name, value in pairs:
            if value is not document[name] and value != document[name]:
                raise ValueError(f"an object gives {name!r} twice, with different values")
    return document
