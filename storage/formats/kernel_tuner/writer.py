"""Writes a cache that Kernel Tuner can continue from: of imported results, or of our own."""

import json
import platform
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Unpack

from warptune.storage.db.perfdb import PerfDb
from warptune.storage.formats.filters import Filters, one_device, only
from warptune.storage.formats.imported import by_speed, imports_in
from warptune.storage.formats.kernel_tuner.reader import HEADER, KERNEL_TUNER
from warptune.storage.queries.filters import has_values
from warptune.storage.queries.selection import current_operations
from warptune.tasks.core.devices import is_gpu, parse_device
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.records import Objective, OperationRecord, Status, Trial
from warptune.tasks.core.values import as_text, from_key, value_order

Entries = dict[str, dict[str, Any]]
_BARRING = (Status.WRONG_RESULT, Status.CRASHED)  # whatever time another trial of the config has


def export_kernel_tuner(
    db: PerfDb, keep: Callable[[list[Trial]], list[Trial]] = list, **filters: Unpack[Filters]
) -> str:
    record, solver = _one_operation(db, filters.get("operation"), filters.get("device")), filters.get("solver")
    trials = [
        trial
        for trial in db.trials(record.name, record.device)
        if record.builds.get(trial.solver) == trial.build
        and ((trial.cache, trial.objective) == (record.cache, Objective.TIME) or trial.status == Status.WRONG_RESULT)
        and trial.config != "{}"
        and trial.status != Status.TOO_SLOW  # it has no time, and did not fail: Kernel Tuner can measure it
    ]
    if not trials:
        raise StorageError(
            f"{db.path} has no trials of {record.name} on {record.device} by a current solver with parameters. "
            "Run `warptune tune` first, without --objective energy."
        )
    solvers = {trial.solver for trial in trials}
    solver = only(db, "solver", "--solver", (name for name in solvers if solver in (None, name)), solvers)
    shapes = {as_text(from_key(key)): key for key in {trial.geometry for trial in trials if trial.solver == solver}}
    fitting = (text for text, key in shapes.items() if has_values(key, filters.get("geometry", {})))
    key = shapes[only(db, "geometry", "--where", fitting, shapes)]
    if db.snapshot is not None:  # Kernel Tuner must not select what was found wrong later either
        trials += PerfDb(db.path).wrong_trials(record.name, record.device)
    own = (t for t in trials if (t.solver, t.build, t.geometry) == (solver, record.builds[solver], key))
    best = keep([rivals[0] for rivals in _rivals(own).values()])
    header, entries = _as_imported(db, best) if solver == KERNEL_TUNER and record.imported else _as_ours(record, best)
    text = _text(header, entries)
    _read_back(db, text, len(best))
    return text


def kernel_tuner_conflicts(db: PerfDb) -> Iterator[str]:
    runs = imports_in(db, KERNEL_TUNER)
    for name, device in sorted({(one.name, one.device) for run in runs.values() for one in run.operations}):
        for (geometry, config), trials in _rivals(t for t in db.trials(name, device) if t.run in runs).items():
            kept, *others = dict.fromkeys(f"{t.time_us} us" if t.time_us else t.status for t in trials)
            if others:
                subject = ", ".join([device, name, as_text(from_key(geometry)), as_text(from_key(config))])
                yield f"{subject}: kept {kept} over {', '.join(others)}"


def _one_operation(db: PerfDb, operation: str | None, device: str | None) -> OperationRecord:
    records = current_operations(db)
    if not records:
        raise StorageError(f"{db.path} holds no results to write. Run `warptune tune` first.")
    keys = [key for key in records if operation in (None, key[0])]
    if keys and device is not None:
        device = one_device(db, (known for _, known in keys), device)
        keys = [key for key in keys if key[1] == device]
    name = only(db, "operation", "--operation", (name for name, _ in keys), (name for name, _ in records))
    return records[name, one_device(db, (known for _, known in keys), device)]


def _rivals(trials: Iterable[Trial]) -> dict[tuple[str, str], list[Trial]]:
    """Groups trials by geometry and config: a wrong result or a crash first, and then the fastest."""
    rivals = defaultdict(list)
    for trial in sorted(trials, key=lambda t: (t.status not in _BARRING, by_speed(t), t.status, t.samples_us)):
        rivals[trial.geometry, trial.config].append(trial)
    return dict(sorted(rivals.items()))


def _as_imported(db: PerfDb, trials: list[Trial]) -> tuple[dict[str, Any], Entries]:
    runs = imports_in(db, KERNEL_TUNER)
    headers = [runs[run].options[HEADER] for run in sorted({trial.run for trial in trials})]
    names = headers[0]["tune_params_keys"]
    entries = {}
    for trial in trials:
        ((key, entry),) = json.loads(trial.detail).items()
        theirs = runs[trial.run].options[HEADER]["tune_params_keys"]
        if set(theirs) != set(names):
            raise StorageError(
                f"{db.path} has caches of {trial.operation} with different parameters ({', '.join(names)}; and "
                f"{', '.join(theirs)}), which one cache cannot hold. Merge each kind into its own perf-db."
            )
        entries[key if theirs == names else _key(entry, names)] = entry
    listed = {name: [value for header in headers for value in header["tune_params"].get(name, ())] for name in names}
    return headers[0] | {"tune_params": _lists(listed, entries)}, entries


def _as_ours(record: OperationRecord, trials: list[Trial]) -> tuple[dict[str, Any], Entries]:
    solver, geometry = trials[0].solver, from_key(trials[0].geometry)
    configs = [from_key(trial.config) for trial in trials]
    names = list(record.parameters.get(solver) or (record.default_config if solver == record.default_solver else ()))
    names = names if set(names) == set(configs[0]) else list(configs[0])
    if any(config.keys() != configs[0].keys() for config in configs):
        raise StorageError(
            f"the configs of {solver!r} lack each other's parameters, which a Kernel Tuner cache cannot hold. "
            "Give every config every parameter, or use another format."
        )
    pairs = sorted(zip(configs, trials, strict=True), key=lambda pair: [value_order(pair[0][name]) for name in names])
    entries = {_key(config, names): {name: config[name] for name in names} | _outcome(trial) for config, trial in pairs}
    sizes = [geometry[name] for name, field in record.fields.items() if field.type is int and field.default is None]
    header = {
        # Kernel Tuner's name for a CPU is that of the machine that it runs on.
        "device_name": parse_device(record.device).name if is_gpu(record.device) else platform.processor(),
        "kernel_name": record.name,
        "problem_size": sizes[0] if len(sizes) == 1 else sizes,
        "tune_params_keys": names,
        "tune_params": {
            name: sorted(values, key=value_order)
            for name, values in _lists({name: [] for name in names}, entries).items()
        },
        "objective": ["time"],
    }
    return header, entries


def _outcome(trial: Trial) -> dict[str, Any]:
    overheads = {"compile_time": 0, "verification_time": 0, "benchmark_time": 0}  # Kernel Tuner adds these up
    if trial.status == Status.OK and trial.time_us:
        return {"time": trial.time_us / 1000, "times": [sample / 1000 for sample in trial.samples_us], **overheads}
    failure = "CompilationFailedConfig" if trial.status == Status.COMPILE_ERROR else "RuntimeFailedConfig"
    return {"__error__": failure, **overheads}


def _key(values: Mapping[str, Any], names: list[str]) -> str:
    return ",".join(str(values[name]) for name in names)


def _lists(listed: Mapping[str, list[Any]], entries: Entries) -> dict[str, list[Any]]:
    return {
        name: list({repr(value): value for value in [*values, *(entry[name] for entry in entries.values())]}.values())
        for name, values in listed.items()
    }


def _text(header: Mapping[str, Any], entries: Entries) -> str:
    """Writes a cache. The entries come last, and it ends in two braces on two lines, which Kernel Tuner cuts off."""
    start = "".join(f"{json.dumps(name)}: {json.dumps(value)},\n" for name, value in header.items())
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in entries.items())
    return "{\n" + start + '"cache": {\n' + lines + "}\n}"


def _read_back(db: PerfDb, text: str, configs: int) -> None:
    """Checks that no two configs share a key: Kernel Tuner finds a config by the text of its values."""
    if (found := len(json.loads(text)["cache"])) != configs:
        raise StorageError(
            f"{db.path}: Kernel Tuner would find only {found} of {configs} configs, since it joins values with commas "
            "and cannot tell 1 from '1'. Give the parameters values whose texts differ."
        )
