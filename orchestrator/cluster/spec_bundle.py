"""Takes a spec's operations to processes that may not see its files."""

import contextlib
import importlib.util
import linecache
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from warptune.tasks.builder.fingerprint import Fingerprint
from warptune.tasks.core.errors import SpecError, describe_exception
from warptune.tasks.spec.loading import run_spec
from warptune.tasks.spec.operation import Operation
from warptune.tasks.spec.solvers import Python


@dataclass(frozen=True, slots=True)
class SpecBundle:
    """A spec's operations and the user's modules, in a form that can be sent."""

    pickled: bytes | None  # None if they cannot be pickled: the spec is then run again
    spec: tuple[str, bytes] | None  # its path and text
    modules: tuple[tuple[str, bytes], ...]  # the user's own, by path from the import root
    search_path: tuple[str, ...]

    def open(self, folder: Path) -> dict[str, Operation]:
        for name, content in self.modules:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        sys.path += [path for path in (*self.search_path, str(folder)) if path not in sys.path]
        if self.pickled is None:
            assert self.spec is not None
            file, text = self.spec  # Triton reads a kernel's source back, and this node may not have the file
            linecache.cache[file] = (len(text), None, importlib.util.decode_source(text).splitlines(True), file)
            return {operation.name: operation for operation in run_spec(file, text)}
        return {operation.name: operation for operation in pickle.loads(self.pickled)}


def pack(operations: Sequence[Operation], spec: Path | None) -> SpecBundle:
    """Bundles operations with Ray's pickler. `spec` is the file that they came from, if any."""
    from ray import cloudpickle

    functions = [(op.arguments, op.reference, op.gpu_reference, op.check) for op in operations]
    calls = [solver.call for op in operations for solver in op.solvers if isinstance(solver, Python)]
    others = [(op.work, [vars(solver) for solver in op.solvers]) for op in operations]
    names = sorted(Fingerprint(functions, calls, others, with_data=False).modules - {"__main__"})
    # By value, so that editing a helper during the run cannot change what a restarted rank measures.
    loaded = [sys.modules[name] for name in names if name in sys.modules]
    pickled, failure = None, None
    for by_value in (loaded, []):
        with contextlib.ExitStack() as stack:
            for module in by_value:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
            try:
                pickled = cloudpickle.dumps(list(operations))
                break
            except Exception as error:
                failure = error
    if pickled is None and spec is None:
        assert failure is not None
        raise SpecError(
            f"the operation's functions cannot be sent to other processes ({describe_exception(failure)}). "
            "Create that object inside the function that uses it, or put the spec in a file and pass its path."
        )
    text = (str(spec.resolve()), spec.read_bytes()) if spec and pickled is None else None
    return SpecBundle(pickled, text, tuple(_module_files(names).items()), tuple(filter(None, sys.path)))


def _module_files(names: Sequence[str]) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for package in {name.partition(".")[0] for name in names}:
        with contextlib.suppress(ImportError, ValueError, OSError):
            found = importlib.util.find_spec(package)
            # A package with no __init__.py has no origin, and may lie in several folders, of which the first wins.
            folders = [Path(folder) for folder in found.submodule_search_locations or ()] if found else []
            for folder in reversed(folders):
                files |= {str(package / file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*.py")}
            if found and found.origin and not folders:
                files[Path(found.origin).name] = Path(found.origin).read_bytes()
    return files
