"""Finds and runs a spec: a Python file, or a built-in's name."""

import importlib
import sys
import types
from pathlib import Path

from warptune.tasks import builtins
from warptune.tasks.errors import SpecError, describe_exception
from warptune.tasks.spec import Operation

# Not in sys.modules, so that a spec's functions travel to workers by value.
_MODULE_NAME = "__warptune_spec__"


def load_spec(spec: str | Path) -> list[Operation]:
    """The operations that `spec` defines, in order."""
    path = Path(spec)
    if isinstance(spec, str) and spec in builtins.NAMES:
        names = vars(importlib.import_module(f"{builtins.__name__}.{spec}"))
    elif path.is_file():
        names = _run(path)
    elif path.is_dir():
        raise SpecError(f"{spec} is a folder. Give the path of the spec's Python file.")
    else:
        raise SpecError(f"{spec}: no such file. Give a spec's Python file, or a built-in: {', '.join(builtins.NAMES)}.")

    found = (item for value in names.values() for item in (value if isinstance(value, list | tuple) else [value]))
    operations = list(dict.fromkeys(item for item in found if isinstance(item, Operation)))
    if not operations:
        raise SpecError(f"{spec} defines no operation. Assign one to a name: my_op = wt.Operation(...).")
    require_distinct_names(operations, str(spec))
    return operations


def require_distinct_names(operations: list[Operation], where: str) -> None:
    names = [operation.name for operation in operations]
    for name in names:
        if names.count(name) > 1:
            raise SpecError(f"{where}: two operations are named {name!r}. Rename one.")


def _run(path: Path) -> dict[str, object]:
    file = str(path.resolve())
    module = types.ModuleType(_MODULE_NAME)
    module.__file__ = file
    folder = str(Path(file).parent)
    if folder not in sys.path:
        sys.path.append(folder)  # last, so that a neighbour named like a library hides nothing
    sys.modules[_MODULE_NAME] = module  # dataclasses look their module up while it runs
    try:
        exec(compile(path.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        text = describe_exception(error, file)
        raise SpecError(text if text.startswith(file) else f"{path}: {text}") from error
    finally:
        del sys.modules[_MODULE_NAME]
    return vars(module)
