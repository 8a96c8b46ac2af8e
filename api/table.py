"""Look-up inside a running program. docs/run-time.md describes it."""

from __future__ import annotations

import os
import warnings
from typing import TYPE_CHECKING, Any

from warptune.storage.lookup.published import read_published
from warptune.storage.lookup.resolver import Answer, Legal, Published, as_entry
from warptune.tasks.core.devices import local_devices
from warptune.tasks.core.errors import OptionError, suggest
from warptune.tasks.core.platform import BUILT_IN, DEFAULT_GPU, is_kind, platform_of
from warptune.tasks.core.text import is_address
from warptune.tasks.core.values import as_text

if TYPE_CHECKING:
    from warptune.kernels import Kernel
    from warptune.misses import MissLog
    from warptune.tasks.spec.operation import Operation
    from warptune.validation import CurrentSpec, SpecSource

_REMEMBERED_ANSWERS = 16_384
_REMEMBERED_KERNELS = 1024


class TableWarning(UserWarning):
    """A table works, but not as well as it could."""


def load(
    path: str | os.PathLike[str],
    spec: SpecSource | None = None,
    *,
    device: str | None = None,
    legal: Legal | None = None,
    misses: str | os.PathLike[str] | None = None,
) -> Table:
    """Opens a file that `warptune publish` wrote, or a perf-db, to look configs up in it.

    A perf-db (a folder, or `DB@SNAPSHOT`) answers as the file would that is published from it now. That imports Arrow
    and fits the rules anew, so ship the file with a program.

    `path`: what to open. An `s3://` address imports Arrow too.
    `spec`: a spec's file, a built-in's name or operations, against which answers are checked.
    `device`: a kind on this machine, such as `cuda` or `cpu`, or the name of another device whose results to use.
    `legal`: a function of `(operation, geometry, solver, config)` that says whether a config may be given. Its
        verdicts are remembered.
    `misses`: a shapes file in which to count the geometries that have no usable entry.
    """
    table = Table(open_published(path, lazy=True), spec=spec, device=device, legal=legal, misses=misses)
    if problems := table.problems():
        warnings.warn(" ".join(problems), TableWarning, stacklevel=2)
    return table


class Table:
    """A published file's answers, as `load` gives them. Safe to share among threads."""

    def __init__(
        self,
        published: Published,
        *,
        spec: SpecSource | None = None,
        device: str | None = None,
        legal: Legal | None = None,
        misses: str | os.PathLike[str] | None = None,
    ) -> None:
        if device is not None and not isinstance(device, str):
            raise OptionError(f"device must be 'cuda', 'cpu' or a part of a device's name, not {device!r}.")
        if legal is not None and not callable(legal):
            raise OptionError(f"legal must be a function of (operation, geometry, solver, config), not {legal!r}.")
        if misses is not None and not isinstance(misses, str | os.PathLike):
            raise OptionError(f"misses must be the name of a file, such as 'misses.jsonl', not {misses!r}.")
        # As a part of a name, "CPU" or "GPU" could fit another machine's device.
        kind = (device or "").strip().casefold()
        device = _gpu_kind() if kind == "gpu" else kind if is_kind(kind) else device
        self._published, self._device, self._legal = published, device, legal
        self._specs: dict[str, CurrentSpec] = {}
        self._log: MissLog | None = None
        if device is not None:
            published.devices_for("", device)  # an unclear name fails now, not at the first look-up
        if spec is not None:
            from warptune.validation import current_specs

            self._specs = current_specs(spec, published)
        if misses is not None:
            from warptune.misses import MissLog

            self._log = MissLog(misses, [*published.operations, *self._specs], _warn)
        # Misses that must be counted are kept apart, so that a hit costs one look in one dict.
        self._answers: dict[tuple[object, ...], Answer] = {}
        self._counted: dict[tuple[object, ...], Answer] = {}
        self._kernels: dict[tuple[object, ...], Kernel] = {}
        self._doubted: set[str] = set()  # the operations that have had their one warning

    def select(self, operation: str | Operation, /, **geometry: object) -> Answer:
        """The solver and config to use, as an `Answer`. A repeated question is answered from memory.

        `operation`: a name, or an `Operation`.
        `geometry`: a value for each field that has no default. A dtype stands for its name.
        """
        key = (operation, *geometry, *geometry.values())
        try:
            return self._answers[key]
        except KeyError:
            pass
        except TypeError:  # a value that cannot be hashed
            key = None  # type: ignore[assignment]
        return self._select(key, _name_of(operation), geometry)

    def kernel(self, operation: str | Operation, /, **geometry: object) -> Kernel:
        """The selected config, compiled, as a `Kernel`. The table must have been loaded with its spec.

        `operation`, `geometry`: as for `select`.
        """
        if not self._specs:
            raise OptionError("a kernel needs its spec. Give it when loading: wt.load(path, spec=...).")
        operation = _name_of(operation)
        if operation not in self._specs:
            raise OptionError(f"the spec has no operation {operation!r}. {suggest(operation, self._specs)}")
        answer = self.select(operation, **geometry)
        key = (operation, *answer.geometry.values())
        return self._kernels.get(key) or _remember(self._kernels, key, self._bind(answer), _REMEMBERED_KERNELS)

    def problems(self) -> list[str]:
        """A device that the file lacks, or what the spec finds wrong with the entries that this table would use."""
        file, device = self._published, self._device
        if device and not is_kind(device) and file.device_named(device) not in file.devices:
            return [f"{file.name} has no device {device!r}, so all get the default. {suggest(device, file.devices)}"]
        return [
            problem
            for name, spec in self._specs.items()
            for problem in spec.problems(file, file.devices_for(name, device, spec))
        ]

    def flush(self) -> None:
        """Writes the counts of misses now. That also happens every few seconds of missing, and at exit."""
        if self._log:
            self._log.flush()

    def __repr__(self) -> str:
        from warptune.tasks.core.formatting import count

        return f"<Table {self._published.name}: {count(len(self._published.index), 'entry')}>"

    def _repr_html_(self) -> str:
        from warptune.tasks.core.display import entries_summary
        from warptune.tasks.core.formatting import count, short_geometry

        file = self._published
        entries = (
            (entry, short_geometry(entry.geometry, file.operations[entry.operation].on(entry.device).fields))
            for entry in map(as_entry, file.index.values())
        )
        return entries_summary(f"Table {file.name}: {count(len(file.index), 'entry')}", entries, len(file.index)).html()

    def _select(self, key: tuple[object, ...] | None, operation: str, geometry: dict[str, object]) -> Answer:
        answer = self._counted.get(key) if key else None
        if answer is None:
            given = {name: _plain(value) for name, value in geometry.items()}
            answer = self._published.lookup(operation, given, self._device, self._specs.get(operation), self._legal)
            if answer.doubt and operation not in self._doubted:
                untuned = f"{operation} has no entry for {as_text(answer.geometry)}."
                warnings.warn(
                    f"{untuned} {answer.doubt} Give spec= or legal= when loading.", TableWarning, stacklevel=3
                )
                self._doubted.add(operation)
            if key:
                is_counted = self._log and answer.match != "exact"
                _remember(self._counted if is_counted else self._answers, key, answer, _REMEMBERED_ANSWERS)
        if self._log and answer.match != "exact":
            self._log.count(operation, answer.geometry)
        return answer

    def _bind(self, answer: Answer) -> Kernel:
        from warptune.kernels import bind
        from warptune.validation import local_device

        if not answer.is_legal:
            raise OptionError(f"{answer.operation} has no legal config here. {answer.why}")
        spec, device = self._specs[answer.operation], local_device(answer.device)
        build = spec.build_on(answer.solver, device)
        return bind(spec.operation, answer.solver, answer.config, answer.geometry, device, build)


def open_published(path: str | os.PathLike[str], *, lazy: bool) -> Published:
    """Reads a published file, here or on S3, or publishes a perf-db in memory. `lazy` is as for `read_published`."""
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"wt.load takes the path of a published file or a perf-db, not {path!r:.80}.")
    name = os.fspath(path)
    if not (is_address(name) or os.path.isdir(name if os.path.lexists(name) else name.rpartition("@")[0])):
        return read_published(path, lazy=lazy)
    from warptune.database.access import downloaded
    from warptune.database.publishing import published_in_memory

    data = downloaded(name)
    return published_in_memory(name) if data is None else read_published(name, lazy=lazy, data=data)


def _name_of(operation: object) -> str:
    name = operation if isinstance(operation, str) else getattr(operation, "name", None)
    if not isinstance(name, str):
        raise OptionError(f"the operation must be a name or a wt.Operation, not {operation!r}.")
    return name


def _plain(value: object) -> object:
    """A field's value, with a dtype of NumPy, CuPy or PyTorch as its name. Imports none of them."""
    if isinstance(value, type) and value.__module__ == "numpy":
        return value.__name__
    is_dtype = any(kind.__name__ == "dtype" for kind in type(value).__mro__)
    return str(value).removeprefix("torch.") if is_dtype else value


def _remember(memory: dict[Any, Any], key: object, value: Any, most: int) -> Any:
    if len(memory) >= most:
        memory.clear()  # tracking use would slow every hit
    memory[key] = value
    return value


def _warn(text: str) -> None:
    warnings.warn(text, TableWarning, stacklevel=2)


def _gpu_kind() -> str:
    """What `device="gpu"` means: the first kind of which this machine has one."""
    return next((kind for kind in BUILT_IN if platform_of(kind).is_ray_gpu and local_devices([kind])), DEFAULT_GPU)
