"""Writes the JSON from which an engine's fused MoE layer takes a config for each token count."""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from warptune.storage.db.locations import is_folder, locate
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.formats.filters import Filters, one_device, only
from warptune.storage.publish import gate
from warptune.storage.queries.diff import ChangeKind, diff
from warptune.storage.queries.filters import has_values
from warptune.storage.queries.selection import Selection
from warptune.tasks.core.devices import device_label, parse_device
from warptune.tasks.core.errors import StorageError, suggest
from warptune.tasks.core.records import Entry
from warptune.tasks.core.values import Value, as_key, as_text

_TOKEN_FIELDS = ("m", "tokens", "num_tokens")
_REQUIRED = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M")
# An engine passes a config to its kernel as keywords, so any other would stop it.
_OPTIONAL = ("SPLIT_K", "num_warps", "num_stages", "num_ctas", "waves_per_eu", "matrix_instr_nonkdim", "kpack")
_UNNAMED_DTYPES = ("", "auto", "float16", "bfloat16", "fp16", "bf16")
_QUANTISATION = re.compile(r"[a-z0-9]+_w[0-9]+a[0-9]+")
_FEWEST, _MOST, _WIDEST_GAP = 1, 4096, 4  # of the engines' own files' token counts, which at most double
_BUILT_IN_KERNELS = {  # by the solver of the built-in moe
    "vllm": "vLLM's kernel",
    "sglang": "SGLang's kernel",
    "builtin": "warptune's own kernel",
    "kernel_file": "a kernel from no engine",
}


class Layer(NamedTuple):
    """What an engine names a file by."""

    experts: int
    size: int
    device: str  # as the driver names it
    dtype: str  # empty for 16-bit floats
    block: list[int]  # empty unless scales are by block
    per_channel: bool
    triton: str  # the version that tuned it, if that is known


class Engine(NamedTuple):
    """How one engine's files differ from the other's."""

    name: str  # of its format, and of the built-in's solver
    title: str
    file_of: Callable[[Layer], str]  # below the folder that the engine is given
    added: Callable[[Layer], Mapping[str, int]] = lambda layer: {}  # to each config
    caveats: Callable[[Layer], Iterable[str]] = lambda layer: ()  # where its releases differ


def prepare_configs(engine: Engine, db: PerfDb, path: str, force: bool, filters: Filters) -> gate.Release:
    """Prepares a release for an engine. If `path` is a folder, the file gets the name that the engine looks for."""
    entries, tokens = _one_layer(engine, db, gate.selected(db, Selection(db), path, force=True)[0], filters)
    entries, held_back = gate.hold_back(entries, path, force)  # only this layer's
    if not force:
        gate.require_not_wrong_since(db, entries, path)
        _require_engines_kernel(engine, db, entries)
    layer = _layer(engine, db, entries[0])
    configs = _configs(engine, db, entries, tokens, filters.get("solver"), engine.added(layer))
    name = engine.file_of(layer) if layer.experts and layer.size else None
    in_folder = path.endswith(os.sep) or is_folder(locate(path))
    if in_folder and name is None:
        raise StorageError(
            f"{engine.title}'s name for a file needs the fields E (experts) and N (intermediate size), and "
            f"{entries[0].operation} has {', '.join(entries[0].geometry)}. Add them, or give the whole name with -o."
        )
    file = locate(path) / name if in_folder and name else locate(path)
    changes = diff(
        gate.read_present(file, force, lambda data: _as_entries(_parse(engine, data), entries[0], tokens)), entries
    )
    objections = tuple(change for change in gate.not_held_back(changes, held_back) if change.kind == ChangeKind.REMOVED)
    is_found = name is None or f"/{file}".endswith(f"/{name}")
    misnamed = [] if is_found else [f"{engine.title} finds it only as {name}. Give a folder with -o for that."]
    return gate.Release(
        path=file,
        data=(json.dumps(configs, indent=4) + "\n").encode(),
        entries=len(entries),
        diff=changes,
        objections=objections,
        is_rollback=bool(objections) and gate.is_rollback(db, changes, objections),
        held_back=held_back,
        warnings=[*misnamed, *engine.caveats(layer), *_gaps(engine, list(configs))],
    )


def _one_layer(engine: Engine, db: PerfDb, entries: list[Entry], filters: Filters) -> tuple[list[Entry], str]:
    """Entries that differ only in their token count, and the field that holds it."""
    operation, device, wanted = filters.get("operation"), filters.get("device"), filters.get("geometry", {})
    names = {entry.operation for entry in entries}
    name = only(db, "operation", "--operation", (one for one in names if operation in (None, one)), names)
    chosen = one_device(db, (entry.device for entry in entries if entry.operation == name), device)
    entries = [entry for entry in entries if (entry.operation, entry.device) == (name, chosen)]
    fields = entries[0].geometry
    tokens = next((field for one in _TOKEN_FIELDS for field in fields if field.lower() == one), None)
    if tokens is None or type(fields[tokens]) is not int:
        raise StorageError(
            f"{engine.title} looks configs up by token count, and {name} in {db.path} has no integer field named M, "
            f"tokens or num_tokens: it has {', '.join(fields)}. Rename that field in the spec, and tune again."
        )
    layers = [as_text({field: one for field, one in entry.geometry.items() if field != tokens}) for entry in entries]
    fitting = [pair for pair in zip(layers, entries, strict=True) if has_values(as_key(pair[1].geometry), wanted)]
    only(db, "layer", "--where", (layer for layer, _ in fitting), layers)
    return [entry for _, entry in fitting], tokens


def _configs(
    engine: Engine, db: PerfDb, entries: Sequence[Entry], tokens: str, solver: str | None, added: Mapping[str, int]
) -> dict[int, dict[str, Value]]:
    """The configs by token count, in numeric order, since of two equally near keys engines take the first."""
    configs = {}
    for entry in entries:
        where = f"{db.path}: for {as_text(entry.geometry)} the winner is {entry.solver}"
        if solver not in (None, entry.solver):
            raise StorageError(f"{where}, not {solver}. Tune into another perf-db with --solver {solver}.")
        if missing := [name for name in _REQUIRED if name not in entry.config]:
            raise StorageError(
                f"{where}, which lacks {', '.join(missing)}, so {engine.title} cannot use its config. "
                "Tune only a solver with its kernel's parameters."
            )
        for name, value in entry.config.items():
            if name not in (*_REQUIRED, *_OPTIONAL):
                known = suggest(name, [*_REQUIRED, *_OPTIONAL])
                raise StorageError(f"{where}, whose parameter {name} {engine.title}'s kernel does not take. {known}")
            if type(value) is not int:
                raise StorageError(f"{where}, with {name}={value!r}. It needs whole numbers: change the params.")
        if entry.config.get("SPLIT_K", 1) != 1:
            raise StorageError(f"{where}, with a SPLIT_K that no kernel of {engine.title} uses. Tune without it.")
        given = {name: value for name, value in entry.config.items() if name != "SPLIT_K"} | dict(added)
        config = {name: given[name] for name in (*_REQUIRED, *_OPTIONAL) if name in given}
        configs[int(entry.geometry[tokens])] = config
    return dict(sorted(configs.items()))


def _require_engines_kernel(engine: Engine, db: PerfDb, entries: Sequence[Entry]) -> None:
    for entry in entries:
        kernel = entry.solver.removesuffix("_rocm")
        if entry.operation == "moe" and kernel in _BUILT_IN_KERNELS and kernel != engine.name:
            raise StorageError(
                f"{db.path} was tuned on {_BUILT_IN_KERNELS[kernel]}, and its configs may be slow on "
                f"{engine.title}'s. Tune again where {engine.title} is installed, with WARPTUNE_MOE_KERNEL="
                f"{engine.name}, or give --force."
            )


def _layer(engine: Engine, db: PerfDb, entry: Entry) -> Layer:
    values = {field.lower(): value for field, value in entry.geometry.items()}
    dtype = str(values.get("dtype", ""))
    if dtype not in (*_UNNAMED_DTYPES, "float32") and not _QUANTISATION.fullmatch(dtype):
        raise StorageError(
            f"{db.path}: {engine.title} has no dtype {dtype!r}. "
            "Use float16, bfloat16, float32, or its name for a quantisation, such as fp8_w8a8 or int4_w4a16."
        )
    experts, size, *block = (
        one if type(one := values.get(name)) is int else 0 for name in ("e", "n", "block_n", "block_k")
    )
    tuned_on = parse_device(entry.device)
    labels = {device_label(), *(str(run.options.get("device_label", "")) for run in db.runs())}
    name = min((tuned_on.name.removesuffix(f" {label}") for label in labels), key=len)
    device = tuned_on.platform.product_name(name, tuned_on.name.removeprefix(name).strip())
    toolchains = (one.toolchain for one in db.trials(entry.operation, entry.device) if one.build == entry.build)
    triton = re.search(r"(?i)triton (\d+(?:\.\d+)+)", next(toolchains, ""))
    dtype, is_per_channel = "" if dtype in _UNNAMED_DTYPES else dtype, values.get("per_channel") is True
    return Layer(experts, size, device, dtype, block if all(block) else [], is_per_channel, triton[1] if triton else "")


def _as_entries(configs: Mapping[int, dict[str, Value]], like: Entry, tokens: str) -> list[Entry]:
    """What a file holds. It has no times, so the gate can only notice token counts that would go."""
    blank = replace(like, time_us=math.nan, default_time_us=None, energy_uj=None, default_energy_uj=None)
    return [replace(blank, geometry={**like.geometry, tokens: count}, config=one) for count, one in configs.items()]


def _parse(engine: Engine, data: bytes) -> dict[int, dict[str, Value]]:
    try:
        configs = {int(key): config for key, config in json.loads(data).items() if key != "triton_version"}
        if all(isinstance(value, int) for config in configs.values() for value in config.values()):
            return configs
    except (ValueError, AttributeError, RecursionError):
        pass
    raise StorageError(f"it is not {engine.title}'s JSON, which has a config of whole numbers for each token count.")


def _gaps(engine: Engine, counts: Sequence[int]) -> Iterator[str]:
    gaps = [f"between {low} and {high}" for low, high in pairwise(counts) if high > _WIDEST_GAP * low]
    gaps = [f"below {counts[0]}"] * (counts[0] > _WIDEST_GAP * _FEWEST) + gaps
    gaps += [f"above {counts[-1]}"] * (counts[-1] * _WIDEST_GAP <= _MOST)
    if gaps:
        yield (
            f"no token count {' or '.join(gaps)} was tuned. {engine.title} takes the nearest however far it is, "
            "which can be slower than having no file. Tune more, from 1 to 4096."
        )
