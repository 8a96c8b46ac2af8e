"""Finds and runs a spec: a Python file, or a built-in's name."""

import importlib
import os
import sys
import types
from pathlib import Path

from warptune.tasks import builtins
from warptune.tasks.core.errors import OptionError, SpecError, describe_exception, install_hint, suggest
from warptune.tasks.spec.operation import Operation

# Not in sys.modules, so that a spec's functions travel to workers by value.
_MODULE_NAME = "__warptune_spec__"


def spec_file(spec: str | Path) -> Path | None:
    """A spec's path, or None for a built-in. A folder, such as a recording, stands for its `spec.py`."""
    if os.path.isfile(inside := Path(spec, "spec.py")) and (spec not in builtins.NAMES or is_recording(inside.parent)):
        return inside
    return None if isinstance(spec, str) and spec in builtins.NAMES else Path(spec)


def is_recording(folder: Path) -> bool:
    return os.path.isdir(folder / "kernels")


def load_spec(spec: str | Path) -> list[Operation]:
    """The operations that `spec` defines, in order."""
    path = spec_file(spec)
    if path is None:
        module = importlib.import_module(f"{builtins.__name__}.{spec}")
        return list(module.load()) if hasattr(module, "load") else _operations_in(module, str(spec))
    if path.suffix in (".c", ".cc", ".cpp", ".cu", ".h"):
        raise SpecError(f"{spec} is a kernel's source. Give the Python spec that names it; `warptune init` writes one.")
    try:
        text = path.read_bytes()
    except OSError as error:
        guess = f"Did you mean {spec}.py? " if os.path.isfile(f"{spec}.py") else ""
        raise SpecError(
            f"{spec}: {error.strerror}. {guess}Give a spec's Python file, or a built-in: {', '.join(builtins.NAMES)}."
        ) from None
    return run_spec(str(path.resolve()), text)


def run_spec(file: str, text: bytes) -> list[Operation]:
    return _operations_in(run_file(file, text), file)


def run_file(file: str, text: bytes) -> types.ModuleType:
    module = types.ModuleType(_MODULE_NAME)
    module.__file__ = file
    folder = str(Path(file).parent)
    if folder not in sys.path:
        sys.path.append(folder)  # last, so that a neighbour named like a library hides nothing
    sys.modules[_MODULE_NAME] = module  # dataclasses look their module up while it runs
    try:
        exec(compile(text, file, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        message = describe_exception(error, file)
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            message += f". {install_hint('triton')}"
        raise SpecError(message if message.startswith(file) else f"{file}: {message}") from error
    finally:
        del sys.modules[_MODULE_NAME]
    return module


def named(operations: list[Operation], name: str | None) -> list[Operation]:
    """The operation that --operation names, or without it all of them."""
    chosen = [operation for operation in operations if name in (None, operation.name)]
    if not chosen:
        names = (operation.name for operation in operations)
        raise OptionError(f"--operation: the spec has no {name!r}. {suggest(str(name), names)}")
    return chosen


def require_distinct_names(operations: list[Operation], where: str) -> None:
    names = [operation.name for operation in operations]
    for name in names:
        if names.count(name) > 1:
            raise SpecError(f"{where}: two operations are named {name!r}. Rename one.")


def _operations_in(module: types.ModuleType, where: str) -> list[Operation]:
    values = vars(module).values()
    found = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    operations = list(dict.fromkeys(item for item in found if isinstance(item, Operation)))
    if not operations and vars(module).get("kernels") == Path(where).parent / "kernels":
        raise SpecError(f"{where} lists no kernel. Record a program that launches one; --all adds plain jit kernels.")
    if not operations:
        other = " For a whole program, use `warptune record`." if "triton" in vars(module) else ""
        raise SpecError(f"{where} defines no operation. Assign one to a name: my_op = wt.Operation(...).{other}")
    require_distinct_names(operations, where)
    return operations
