"""Writes the JSON from which vLLM's fused MoE layer takes a config for each token count."""

import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Unpack

from warptune.storage.db.locations import is_folder, locate
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.formats.filters import Filters, has_values, one_device, only
from warptune.storage.publish import gate
from warptune.storage.queries.diff import ChangeKind, diff
from warptune.storage.queries.selection import Selection
from warptune.tasks.core.devices import parse_device
from warptune.tasks.core.errors import StorageError, suggest
from warptune.tasks.core.records import Entry
from warptune.tasks.core.values import Value, as_key, as_text

_TOKEN_FIELDS = ("m", "tokens", "num_tokens")
_REQUIRED = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M")
# vLLM passes a config to its kernel as keywords, so any other would stop it.
_OPTIONAL = ("SPLIT_K", "num_warps", "num_stages", "num_ctas", "waves_per_eu", "matrix_instr_nonkdim", "kpack")
_UNNAMED_DTYPES = ("", "auto", "float16", "bfloat16", "fp16", "bf16")
_NAMED_DTYPE = re.compile(r"float32|[a-z0-9]+_w[0-9]+a[0-9]+")
_FEWEST, _MOST, _WIDEST_GAP = 1, 4096, 4  # of vLLM's own files' token counts, which at most double


def prepare_vllm(db: PerfDb, path: str, *, force: bool = False, **filters: Unpack[Filters]) -> gate.Release:
    """Prepares a release for vLLM. If `path` is a folder, the file gets the name that vLLM looks for."""
    entries, tokens = _one_layer(db, gate.selected(db, Selection(db), path, force=True)[0], filters)
    entries, held_back = gate.hold_back(entries, path, force)  # only this layer's
    if not force:
        gate.require_not_wrong_since(db, entries, path)
    configs = _configs(db, entries, tokens, filters.get("solver"))
    name, in_folder = _file_name(db, entries[0]), path.endswith(os.sep) or is_folder(locate(path))
    if in_folder and name is None:
        raise StorageError(
            f"vLLM's name for a file needs the fields E (experts) and N (intermediate size), and "
            f"{entries[0].operation} has {', '.join(entries[0].geometry)}. Add them, or give the whole name with -o."
        )
    file = locate(path) / name if in_folder and name else locate(path)
    changes = diff(gate.read_present(file, force, lambda data: _as_entries(data, entries[0], tokens)), entries)
    objections = tuple(change for change in gate.not_held_back(changes, held_back) if change.kind == ChangeKind.REMOVED)
    misnamed = [] if name in (None, file.name) else [f"vLLM finds it only as {name}. Give a folder with -o for that."]
    return gate.Release(
        path=file,
        data=(json.dumps(configs, indent=4) + "\n").encode(),
        entries=len(entries),
        diff=changes,
        objections=objections,
        is_rollback=bool(objections) and gate.is_rollback(db, changes, objections),
        held_back=held_back,
        warnings=[*misnamed, *_gaps(list(configs))],
    )


def _one_layer(db: PerfDb, entries: list[Entry], filters: Filters) -> tuple[list[Entry], str]:
    """Entries that differ only in their token count, and the field that holds it."""
    operation, device, wanted = filters.get("operation"), filters.get("device"), filters.get("geometry")
    names = {entry.operation for entry in entries}
    name = only(db, "operation", "--operation", (one for one in names if operation in (None, one)), names)
    chosen = one_device(db, (entry.device for entry in entries if entry.operation == name), device)
    entries = [entry for entry in entries if (entry.operation, entry.device) == (name, chosen)]
    fields = entries[0].geometry
    tokens = next((field for one in _TOKEN_FIELDS for field in fields if field.lower() == one), None)
    if tokens is None or type(fields[tokens]) is not int:
        raise StorageError(
            f"vLLM looks configs up by token count, and {name} in {db.path} has no integer field named M, tokens or "
            f"num_tokens: it has {', '.join(fields)}. Rename that field in the spec, and tune again."
        )
    layers = [as_text({field: one for field, one in entry.geometry.items() if field != tokens}) for entry in entries]
    fitting = [pair for pair in zip(layers, entries, strict=True) if has_values(as_key(pair[1].geometry), wanted)]
    only(db, "layer", "--where", (layer for layer, _ in fitting), layers)
    return [entry for _, entry in fitting], tokens


def _configs(db: PerfDb, entries: Sequence[Entry], tokens: str, solver: str | None) -> dict[int, dict[str, Value]]:
    """The configs by token count, in numeric order, since of two equally near keys vLLM takes the first."""
    configs = {}
    for entry in entries:
        where = f"{db.path}: for {as_text(entry.geometry)} the winner is {entry.solver}"
        if solver not in (None, entry.solver):
            raise StorageError(f"{where}, not {solver}. Tune into another perf-db with --solver {solver}.")
        if missing := [name for name in _REQUIRED if name not in entry.config]:
            raise StorageError(
                f"{where}, which lacks {', '.join(missing)}, so vLLM cannot use its config. "
                "Tune only a solver with vLLM's parameters."
            )
        for name, value in entry.config.items():
            if name not in (*_REQUIRED, *_OPTIONAL):
                known = suggest(name, [*_REQUIRED, *_OPTIONAL])
                raise StorageError(f"{where}, whose parameter {name} vLLM's kernel does not take. {known}")
            if type(value) is not int:
                raise StorageError(f"{where}, with {name}={value!r}. vLLM needs whole numbers: change the params.")
        config = {name: entry.config[name] for name in (*_REQUIRED, *_OPTIONAL) if name in entry.config}
        configs[int(entry.geometry[tokens])] = config
    return dict(sorted(configs.items()))


def _file_name(db: PerfDb, entry: Entry) -> str | None:
    values = {field.lower(): value for field, value in entry.geometry.items()}
    if not all(type(values.get(field)) is int for field in ("e", "n")):
        return None
    device = re.sub(r"[\s/]+", "_", parse_device(entry.device).name)
    name = f"E={values['e']},N={values['n']},device_name={'NVIDIA_H200' if 'H200' in device.split('_') else device}"
    if (dtype := str(values.get("dtype", ""))) not in _UNNAMED_DTYPES:
        if not _NAMED_DTYPE.fullmatch(dtype):
            raise StorageError(
                f"{db.path}: vLLM has no dtype {dtype!r}. "
                "Use float16, bfloat16, float32, or its name for a quantisation, such as fp8_w8a8 or int4_w4a16."
            )
        name += f",dtype={dtype}"
    block = [values.get(field) for field in ("block_n", "block_k")]
    is_blocked = all(type(size) is int and size for size in block)
    return f"{name},block_shape=[{block[0]},{block[1]}].json" if is_blocked else f"{name}.json"


def _as_entries(data: bytes, like: Entry, tokens: str) -> list[Entry]:
    """What a file holds. It has no times, so the gate can only notice token counts that would go."""
    configs = _parse(data)
    blank = replace(like, time_us=math.nan, default_time_us=None, energy_uj=None, default_energy_uj=None)
    return [replace(blank, geometry={**like.geometry, tokens: count}, config=one) for count, one in configs.items()]


def _parse(data: bytes) -> dict[int, dict[str, Value]]:
    try:
        configs = {int(key): config for key, config in json.loads(data).items() if key != "triton_version"}
        if all(type(value) is int for config in configs.values() for value in config.values()):
            return configs
    except (ValueError, AttributeError, RecursionError):
        pass
    raise StorageError("it is not vLLM's JSON, which has a config of whole numbers for each token count.")


def _gaps(counts: Sequence[int]) -> Iterator[str]:
    gaps = [f"between {low} and {high}" for low, high in pairwise(counts) if high > _WIDEST_GAP * low]
    gaps = [f"below {counts[0]}"] * (counts[0] > _WIDEST_GAP * _FEWEST) + gaps
    gaps += [f"above {counts[-1]}"] * (counts[-1] * _WIDEST_GAP <= _MOST)
    if gaps:
        yield (
            f"no token count {' or '.join(gaps)} was tuned. vLLM takes the nearest however far it is, "
            "which can be slower than having no file. Tune more, from 1 to 4096."
        )
