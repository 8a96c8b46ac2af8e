"""Reads a Kernel Tuner cache: one kernel, device and problem size. A run that is going or killed leaves it open."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from warptune.storage.db.perfdb import UNTIMED
from warptune.storage.formats.imported import ForeignFile, Imported, SkipCounter, as_run, microseconds
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.fields import Field
from warptune.tasks.core.records import OperationRecord, Status, Trial
from warptune.tasks.core.text import escape_surrogates
from warptune.tasks.core.values import Scalar, as_key

KERNEL_TUNER = "kernel-tuner"  # the format, and the `solver` and `build` of its trials
HEADER = "header"  # the key of `Run.options` that holds all of a cache but its entries
FAILURES = {
    "CompilationFailedConfig": Status.COMPILE_ERROR.value,
    "RuntimeFailedConfig": Status.LAUNCH_ERROR.value,
    "InvalidConfig": "invalid",  # it breaks a restriction
    "ErrorConfig": "failed",
}

_MAX_DEPTH = 16
_ENTRIES = re.compile(r'"cache"\s*:\s*\{')
_KEY = re.compile(r'[\s,]*("(?:[^"\\\n]|\\.)*+")\s*:\s*(?=\{)')
_CLOSING = re.compile(r"[\s,}]*")


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheEntry:
    """One config's result in a Kernel Tuner cache."""

    config: dict[str, Scalar]
    status: str
    time_us: float | None  # None unless ok
    samples_us: tuple[float, ...]
    text: str  # as JSON, the entry under its key


@dataclass(frozen=True, slots=True, kw_only=True)
class KernelTunerCache:
    """A parsed cache: its header, and the results of one kernel, device and problem size."""

    kernel: str
    device: str
    geometry: dict[str, Scalar]
    params: dict[str, list[Scalar]]  # the header's lists, and then values that only entries have
    results: list[CacheEntry]  # one per config, in the file's order. Of repeats, the fastest
    header: dict[str, Any]
    notes: list[str]


def is_cache(file: ForeignFile) -> bool:
    return file.text.lstrip().startswith("{") and '"tune_params' in file.text


def parse_cache(file: ForeignFile) -> KernelTunerCache:
    name, text = str(file.path), file.text
    if not is_cache(file):
        raise StorageError(f"{name} is not a Kernel Tuner cache, which is JSON with tune_params: {file.start}.")
    cut, skips = SkipCounter(name), SkipCounter(name, "key")
    try:
        header, entries = _document(name, text, cut)
    except (RecursionError, ValueError):
        raise StorageError(f"{name} nests too deeply, or has an endless number, to be a Kernel Tuner cache.") from None
    names = _parameter_names(name, header)
    results: dict[str, CacheEntry] = {}
    for key, entry in entries:
        if not isinstance(entry, dict) or not all(parameter in entry for parameter in names) or _too_deep(entry):
            skips.add(repr(key[:60]), "an entry without a value for every parameter")
            continue
        result = _result(key, entry, names)
        if other := results.get(config := as_key(result.config)):
            skips.add(repr(key[:60]), "a repeated config; the faster is kept")
            result = min(result, other, key=lambda one: (not one.time_us, one.time_us or 0, one.text))
        results[config] = result
    notes = [*cut.notes(), *skips.notes()]
    if untimed := sum(result.status == UNTIMED for result in results.values()):
        notes.append(f"{name}: the time of {untimed} of its entries is not a positive number, so they cannot win.")
    if not results:
        raise StorageError(" ".join([f"{name} is a Kernel Tuner cache with no results. Let it tune first.", *notes]))
    size = header.get("problem_size", "unknown")
    if size in ("callable", "unknown", None) or (isinstance(size, list) and "callable" in size):
        notes.append(
            f'{name}: its problem_size is "{size}", which is no size, so it shares one geometry with every such cache '
            "of this kernel, and the smallest problem wins. Write the size in each file's header, or merge each "
            "into a perf-db of its own."
        )
    return KernelTunerCache(
        kernel=escape_surrogates(header["kernel_name"]),
        device=escape_surrogates(header["device_name"]) or "unnamed device",
        geometry={"problem_size": "x".join(map(str, size)) if isinstance(size, list) else str(size)},
        params={name: _values_of(name, header, list(results.values())) for name in names},
        results=list(results.values()),
        header=header,
        notes=notes,
    )


def import_cache(file: ForeignFile) -> Imported:
    cache = parse_cache(file)
    operation = OperationRecord(
        name=cache.kernel,
        device=cache.device,
        fields={"problem_size": Field(str)},
        solvers=(KERNEL_TUNER,),
        builds={KERNEL_TUNER: KERNEL_TUNER},
        default_solver=KERNEL_TUNER,
        default_config={name: values[0] for name, values in cache.params.items()},
        imported=True,
    )
    trials = [
        Trial(
            operation=cache.kernel,
            device=cache.device,
            geometry=as_key(cache.geometry),
            solver=KERNEL_TUNER,
            build=KERNEL_TUNER,
            config=as_key(result.config),
            status=result.status,
            time_us=result.time_us,
            samples_us=result.samples_us,
            detail=result.text,
            checked=False,
        )
        for result in cache.results
    ]
    return as_run(KERNEL_TUNER, {HEADER: cache.header}, (operation,), trials, cache.notes)


def _document(name: str, text: str, cut: SkipCounter) -> tuple[dict[str, Any], list[tuple[str, Any]]]:
    """The header and the entries. They are read one by one, which keeps repeats and survives a cut anywhere."""
    start = _ENTRIES.search(text)
    if not start:
        raise StorageError(f'{name} has no "cache" object: it was cut short, or is not a Kernel Tuner cache.')
    try:
        header = json.loads(text)  # whole, and perhaps saved again with the entries first
    except json.JSONDecodeError:
        try:
            header = json.loads(text[: start.end()] + "}}")
        except json.JSONDecodeError as error:
            raise StorageError(f"{name}, line {error.lineno}: the header is not JSON ({error.msg}). Mend it.") from None
        entries = list(_entries(text, start.end(), cut))
    else:
        entries = list(_entries(text, start.end(), None))
        if isinstance(whole := header.get("cache"), dict) and dict(entries).keys() != whole.keys():
            entries = list(whole.items())
    header.pop("cache", None)
    return header, entries


def _entries(text: str, position: int, cut: SkipCounter | None) -> Iterator[tuple[str, Any]]:
    """Yields a cache's entries. At a broken one it stops, or with `cut` notes it and goes on from the next line."""
    decoder = json.JSONDecoder()
    line, counted = 1, 0
    while position < len(text):
        if (key := _KEY.match(text, position)) and (found := _entry(decoder, text, key)):
            name, entry, position = found
            yield name, entry
            continue
        if cut is None:
            return
        closing = _CLOSING.match(text, position)
        if closing and closing.end() > position:
            position = closing.end()
            continue
        line, counted = line + text.count("\n", counted, position), position
        cut.add(line, "not a whole entry, as when a write is cut short")
        position = text.find("\n", position) + 1 or len(text)


def _entry(decoder: json.JSONDecoder, text: str, key: re.Match[str]) -> tuple[str, Any, int] | None:
    try:
        return json.loads(key[1]), *decoder.raw_decode(text, key.end())
    except json.JSONDecodeError:
        return None


def _parameter_names(name: str, header: dict[str, Any]) -> list[str]:
    names, lists = header.get("tune_params_keys"), header.get("tune_params")
    sound = {
        "device_name": isinstance(header.get("device_name"), str),
        "kernel_name": isinstance(header.get("kernel_name"), str) and header["kernel_name"],
        "tune_params_keys": isinstance(names, list) and names and all(isinstance(one, str) for one in names),
        "tune_params": isinstance(lists, dict) and all(isinstance(one, list) for one in lists.values()),
        "header": not _too_deep(header),
    }
    for key, is_sound in sound.items():
        if not is_sound:
            raise StorageError(f"{name}: {key} is missing, or not as Kernel Tuner writes it. Mend the cache's header.")
    return list(header["tune_params_keys"])


def _result(key: str, entry: dict[str, Any], names: list[str]) -> CacheEntry:
    failure = next((FAILURES[v] for v in entry.values() if isinstance(v, str) and v in FAILURES), None)
    failure = failure or ("failed" if "__error__" in entry else None)
    time_us = None if failure else microseconds(entry.get("time"))
    times = entry["times"] if time_us and isinstance(entry.get("times"), list) else []
    return CacheEntry(
        config={name: _scalar(entry[name]) for name in names},
        status=failure or (Status.OK if time_us else UNTIMED),
        time_us=time_us,
        samples_us=tuple(filter(None, map(microseconds, times))),
        text=json.dumps({key: entry}, sort_keys=True),
    )


def _values_of(name: str, header: dict[str, Any], results: list[CacheEntry]) -> list[Scalar]:
    values = [*map(_scalar, header["tune_params"].get(name, ())), *(result.config[name] for result in results)]
    return list({repr(value): value for value in values}.values())


def _scalar(value: object) -> Scalar:
    """A parameter's value as a scalar. Kernel Tuner allows lists and None, and puts their text into the kernel."""
    return value if isinstance(value, int | str) or (isinstance(value, float) and value - value == 0) else str(value)


def _too_deep(value: object, levels: int = _MAX_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return False
    return not levels or any(_too_deep(v, levels - 1) for v in (value.values() if isinstance(value, dict) else value))
