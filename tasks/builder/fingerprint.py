"""A hash of what a spec's functions do: their code, and the constants, data and helpers that they reach.

Comments, layout, docstrings, the file's place and the Python version do not count.
"""

import ast
import ctypes
import dis
import enum
import functools
import importlib.util
import inspect
import numbers
import os
import re
import sys
import sysconfig
import types
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from warptune.tasks.builder import data, syntax
from warptune.tasks.core.errors import SpecWarning
from warptune.tasks.core.values import digest

T = TypeVar("T")

_INSTALLED = tuple({os.path.realpath(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib")})
_LIBRARIES = ("warptune", "triton", "torch")  # often built from source, outside site-packages
_MAX_DEPTH = 100
# Where libraries' objects keep the user's code: Triton's kernels, np.vectorize, CuPy's kernels.
_HOLDS_CODE = (
    *("fn", "pyfunc", "code", "options"),
    *("operation", "preamble", "map_expr", "reduce_expr", "post_map_expr"),
)


def is_users_module(name: str | None) -> bool:
    """Whether a module lies outside the installed libraries, so that it may change and workers may lack it."""
    module = sys.modules.get(name or "")
    if module is None or name == "__main__":
        return True
    return _is_users_file(name or "", _home(getattr(module, "__file__", None), getattr(module, "__path__", ())))


def reads_geometry(function: object) -> bool:
    """Whether a function of (g, ...) may use `g`. If not, all geometries can share its result."""
    if not inspect.isfunction(function) or not (code := function.__code__).co_argcount:
        return True
    name, steps = code.co_varnames[0], (step for step in dis.get_instructions(code) if "FAST" in step.opname)
    if name in code.co_cellvars or {"locals", "vars", "eval", "exec"} & set(code.co_names):
        return True
    return any(name in (step.argval if isinstance(step.argval, tuple) else [step.argval]) for step in steps)


class _UsedPath(NamedTuple):
    """A path, and the paths at or below it that a function may read."""

    path: Path
    read: list[Path]


class Fingerprint:
    """A hash of Python functions and values, and of the user's code that they reach."""

    def __init__(self, *things: object, with_data: bool = True, with_strides: bool = False) -> None:
        self._with_data = with_data  # or files and libraries' objects are not read
        self._with_strides = with_strides  # of NumPy's views, which kernels otherwise get as dense copies
        self._file: str | None = None  # of the function that is being described
        self.libraries: set[str] = set()  # installed packages that the code uses
        self.modules: set[str] = set()  # the user's own modules that it uses
        self._own = {getattr(thing, "__module__", None) for thing in things if inspect.isfunction(thing)}
        self._seen: dict[int, tuple[int, object]] = {}  # holds each, so that its id is not reused
        self._visited: set[tuple[str, frozenset[str]]] = set()
        self._packages: set[str] = set()
        self.digest = digest(*(self._describe(thing, 0) for thing in things))

    def _describe(self, thing: Any, depth: int, attributes: frozenset[str] = frozenset()) -> str:
        """A value as text to hash. `attributes` are the names that the code which uses it mentions."""
        if thing is None or isinstance(thing, numbers.Number | str | bytes | range | slice | enum.Enum):
            return repr(thing)
        if isinstance(thing, os.PathLike):
            thing = _UsedPath(Path(thing), [Path(thing)])
        if isinstance(thing, _UsedPath):
            contents = [self._read(data.content_of, path, self._file) or "" for path in thing.read]
            return digest(*contents) if any(contents) else thing.path.name
        if depth > _MAX_DEPTH:
            return "deep"
        inner = functools.partial(self._describe, depth=depth + 1, attributes=attributes)
        if isinstance(thing, types.ModuleType):
            return self._module(thing, depth, attributes)
        if isinstance(thing, ctypes.CDLL):
            return digest(os.path.basename(thing._name or ""), _own_binary(thing._name))
        if isinstance(thing, tuple | list | dict):
            self._report_paths(thing.values() if isinstance(thing, dict) else thing)
        if isinstance(thing, tuple):
            return digest(*map(inner, thing))
        if id(thing) in self._seen:
            return f"again {self._seen[id(thing)][0]}"
        self._seen[id(thing)] = len(self._seen), thing
        if isinstance(thing, list | set | frozenset):
            return digest(*(map(inner, thing if isinstance(thing, list) else sorted(thing, key=repr))))
        if isinstance(thing, dict | types.MappingProxyType):
            return digest(*(inner(part) for item in thing.items() for part in item))
        if hasattr(type(thing), "dtype") and hasattr(type(thing), "tobytes"):
            content = inner(thing.tolist()) if thing.dtype.hasobject else thing.tobytes()
            layout = [*["Fortran"] * _is_column_major(thing), *(_place_of_view(thing) if self._with_strides else ())]
            return digest(str(thing.dtype), repr(thing.shape), content, *layout)
        return digest(*map(inner, self._parts(thing, depth)))

    def _parts(self, thing: Any, depth: int) -> list[object]:
        if type(thing).__module__.startswith("triton."):
            from warptune.tasks.triton.compat import as_compiled

            thing = as_compiled(thing)  # so that TRITON_INTERPRET changes no build
        if isinstance(thing, functools.partial):
            return [thing.func, thing.args, thing.keywords]
        if isinstance(thing, types.MethodType):
            return [thing.__func__, thing.__self__]
        if isinstance(thing, property):
            return [thing.fget]
        if inspect.isfunction(thing) and self._follows(thing.__globals__.get("__name__")):
            return [self._function(thing, depth)]
        if (wrapped := inspect.getattr_static(thing, "__wrapped__", None)) and not isinstance(thing, type):
            return [thing.__wrapped__ if isinstance(wrapped, types.MemberDescriptorType) else wrapped]
        if isinstance(thing, type) and self._follows(thing.__module__):
            members = {name: member for name, member in vars(thing).items() if name not in _CLASS_NOISE}
            return [thing.__bases__, members]
        if isinstance(thing, functools.cached_property):
            return [thing.func]
        if isinstance(thing, type) or inspect.isroutine(thing) or type(thing).__name__ == "ufunc":
            module = getattr(thing, "__module__", None) or ("numpy" if type(thing).__name__ == "ufunc" else "builtins")
            self._follows(module)
            owner = getattr(thing, "__self__", None)  # np.add.reduce is not np.maximum.reduce
            is_method = owner is not None and not isinstance(owner, types.ModuleType)
            return [module.partition(".")[0], getattr(thing, "__name__", ""), owner if is_method else None]
        if type(thing).__name__ == "NpzFile":
            return [self._read(data.arrays_of, thing)]
        if self._follows(type(thing).__module__) or isinstance(thing, types.SimpleNamespace | Mapping):
            slots = {name: getattr(thing, name, None) for name in getattr(type(thing), "__slots__", ())}
            return [type(thing), getattr(thing, "__dict__", slots)]
        held = [getattr(thing, name, None) for name in _HOLDS_CODE if name in dir(thing)]
        if (state := self._read(data.state_of, thing, holds_code=bool(held))) is not None:
            return [type(thing).__name__, state]
        return [type(thing).__name__, re.sub(r"0x[0-9a-fA-F]{6,}|[0-9a-f]{10,}", "", repr(thing)), *held]

    def _read(self, read: Callable[..., T], *arguments: object, **named: object) -> T | None:
        """Calls a reader of data. Data that cannot be tracked gives a warning, and None."""
        try:
            return read(*arguments, **named) if self._with_data else None
        except data.Untracked as what:
            advice = "Run with --retune when that data changes."
            warnings.warn(f"the build cannot track {what}. {advice}", SpecWarning, stacklevel=1)
            return None

    def _part_read(self, node: ast.AST | None, name: str, value: object) -> object:
        """Of a path, the files that the function may read through it."""
        if node and isinstance(value, os.PathLike):
            return _UsedPath(Path(value), [Path(value, below) for below in syntax.paths_read(node, name)])
        if node and isinstance(value, str) and self._with_data and "." in value and syntax.paths_read(node, name):
            self._report_paths([value])
        return value

    def _report_paths(self, values: Iterable[object]) -> None:
        self._read(data.refuse_text_paths, values, self._file)

    def _function(self, function: types.FunctionType, depth: int) -> str:
        codes, node = list(syntax.nested_code(function.__code__)), syntax.node_of(function.__code__)
        steps = [step for code in codes for step in dis.get_instructions(code)]
        attributes = frozenset(name for code in codes for name in code.co_names)
        used = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")} - {"__file__"}
        scope = function.__globals__
        if "globals" in used:  # it picks a helper by name
            used |= {name for name, value in scope.items() if inspect.isfunction(value)}
        reached: list[object] = [function.__defaults__, function.__kwdefaults__, tuple(vars(function).items())]
        reached += [
            self._part_read(node, name, _entries_read(node, name, scope[name])) for name in sorted(used & scope.keys())
        ]
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        reached += [self._part_read(node, name, _contents(cell)) for name, cell in cells]
        names = syntax.imports_in(node) if node else [step.argval for step in steps if step.opname == "IMPORT_NAME"]
        imports = [self._imported(name or scope.get("__package__") or "") for name in names]
        outer, self._file = self._file, scope.get("__file__")
        described = [self._describe(value, depth + 1, attributes) for value in reached]
        self._report_paths(syntax.texts_read(node, {*scope, *function.__code__.co_freevars}) if node else ())
        self._file = outer
        return digest(syntax.function_text(node) if node else syntax.bytecode_text(codes), *imports, *described)

    def _module(self, module: types.ModuleType, depth: int, attributes: frozenset[str]) -> str:
        if not self._follows(module.__name__):
            return digest(module.__name__, _own_binary(vars(module).get("__file__")))
        members = vars(module)
        names = attributes & members.keys()
        if not names or attributes & {"getattr", "vars", "__dict__"}:  # which of them it uses cannot be told
            names = frozenset(name for name in members if not name.startswith("__"))
        visit = (module.__name__, attributes)
        if visit in self._visited:
            return module.__name__
        self._visited.add(visit)
        return digest(*(name + self._describe(members[name], depth + 1, attributes) for name in sorted(names)))

    def _imported(self, name: str) -> str:
        """A hash of an import inside a function, which may not have run yet. All of a user's package counts."""
        package = name.partition(".")[0]
        if package in self._packages:
            return name
        self._packages.add(package)
        try:
            spec = importlib.util.find_spec(package)
        except (ImportError, ValueError):
            spec = None
        folders = list(spec.submodule_search_locations or ()) if spec else []
        if spec is None or not _is_users_file(package, _home(spec.origin, folders)):
            self.libraries.add(package)
            return digest(name, _own_binary(spec.origin if spec else None))
        self.modules.add(package)
        files = (
            [file for folder in folders for file in sorted(Path(folder).rglob("*.py"))] if folders else [spec.origin]
        )
        trees = [tree for file in files if (tree := syntax.file_tree(str(file)))]
        further = (self._imported(other) for tree in trees for other in syntax.imports_in(tree) if other)
        return digest(*map(syntax.text_of, trees), *further)

    def _follows(self, module: str | None) -> bool:
        if is_users_module(module):
            self.modules.add(module or "")
            return True
        self.libraries.add((module or "").partition(".")[0])
        return module in self._own or (module or "").startswith("warptune.tasks.builtins.")


_CLASS_NOISE = {
    *("__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__static_attributes__", "_abc_impl"),
    *("__annotations__", "__annotate_func__", "__dataclass_fields__", "__dataclass_params__", "__slotnames__"),
}


def _home(file: str | None, folders: Iterable[str]) -> str:
    """A module's file. For a folder with no __init__.py, where that would be."""
    return file or next((os.path.join(folder, "__init__.py") for folder in folders), "")


def _is_users_file(module: str, file: str) -> bool:
    """Whether a module's file is the user's own. Triton and PyTorch are libraries wherever they lie."""
    return file.endswith(".py") and module.partition(".")[0] not in _LIBRARIES and not _is_installed(file)


def _is_installed(file: str) -> bool:
    path = os.path.realpath(file)
    return path.startswith(_INSTALLED) or bool({"site-packages", "dist-packages"} & set(Path(path).parts))


def _own_binary(file: str | None) -> bytes:
    """The content of a shared library that the user builds, which has no version to go by."""
    is_own = file and file.endswith(".so") and not _is_installed(file) and os.access(file, os.R_OK)
    return Path(file).read_bytes() if file and is_own else b""


def _entries_read(node: ast.AST | None, name: str, value: object) -> object:
    """The part of a dict that a function reads, so that a change to another entry does not count."""
    reading = syntax.dict_reading(node, name) if node and type(value) is dict else None
    if reading is None or not isinstance(value, dict):
        return value
    return tuple(value) if reading.lists_keys else (), tuple(value.get(key) for key in reading.entries)


def _is_column_major(array: Any) -> bool:
    """Whether an array is in Fortran order, in which a kernel sees its elements differently."""
    return bool(getattr(getattr(array, "flags", None), "fnc", False))


def _place_of_view(array: Any) -> list[str]:
    """A NumPy view's strides, and where it starts in the array that owns its memory."""
    base: Any = getattr(array, "base", None)
    if not getattr(array, "ndim", 0) or not hasattr(base, "__array_interface__"):
        return []
    start, origin = (one.__array_interface__["data"][0] for one in (array, base))
    return [repr((array.strides, start - origin))]


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None
