"""A hash of what a spec's functions do: their code, and the constants and helpers that they reach.

Comments, layout, docstrings, the file's place and the Python version do not count.
"""

import ast
import dis
import enum
import functools
import importlib.util
import inspect
import linecache
import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from warptune.tasks.values import digest

_INSTALLED = tuple({os.path.realpath(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib")})
_MAX_DEPTH = 40


def is_users_module(name: str | None) -> bool:
    """Whether a module lies outside the installed libraries, so that it may change and workers may lack it."""
    module = sys.modules.get(name or "")
    if module is None or name == "__main__":
        return True
    return _is_users_file(name or "", getattr(module, "__file__", None))


class Fingerprint:
    def __init__(self, *things: object) -> None:
        self.libraries: set[str] = set()  # installed packages that the code uses
        self.modules: set[str] = set()  # the user's own modules that it uses
        self._own = {getattr(thing, "__module__", None) for thing in things if inspect.isfunction(thing)}
        self._seen: dict[int, object] = {}
        self.digest = digest(*(self._describe(thing, 0) for thing in things))

    def _describe(self, thing: Any, depth: int, attributes: frozenset[str] = frozenset()) -> str:
        """`attributes` are the names that the code which uses `thing` mentions."""
        if thing is None or isinstance(thing, int | float | complex | str | bytes | range | slice | enum.Enum):
            return repr(thing)
        if isinstance(thing, os.PathLike):
            return Path(thing).name
        if depth > _MAX_DEPTH:
            return "deep"
        inner = functools.partial(self._describe, depth=depth + 1, attributes=attributes)
        if isinstance(thing, types.ModuleType):
            if not self._follows(thing.__name__):
                return thing.__name__
            members = vars(thing)
            rest = functools.partial(inner, attributes=attributes - members.keys())
            return repr([(name, rest(members[name])) for name in sorted(attributes & members.keys())])
        if isinstance(thing, tuple):
            return digest(*map(inner, thing))
        if id(thing) in self._seen:
            return "again"
        self._seen[id(thing)] = thing
        if isinstance(thing, list | set | frozenset):
            return digest(*(map(inner, thing if isinstance(thing, list) else sorted(thing, key=repr))))
        if isinstance(thing, dict | types.MappingProxyType):
            return digest(*(inner(part) for item in thing.items() for part in item))
        if hasattr(thing, "dtype") and hasattr(thing, "tobytes") and not isinstance(thing, type):
            content = inner(thing.tolist()) if thing.dtype.hasobject else thing.tobytes()
            return digest(str(thing.dtype), repr(thing.shape), content)
        return digest(*map(inner, self._parts(thing, depth)))

    def _parts(self, thing: Any, depth: int) -> list[object]:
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
        if isinstance(thing, type) or inspect.isroutine(thing) or type(thing).__name__ == "ufunc":
            self._follows(getattr(thing, "__module__", None) or "builtins")
            return [getattr(thing, "__name__", "")]
        if self._follows(type(thing).__module__) or isinstance(thing, types.SimpleNamespace | Mapping):
            slots = {name: getattr(thing, name, None) for name in getattr(type(thing), "__slots__", ())}
            return [type(thing), getattr(thing, "__dict__", slots)]
        return [type(thing).__name__, re.sub(r"0x[0-9a-fA-F]{6,}|[0-9a-f]{10,}", "", repr(thing))]

    def _function(self, function: types.FunctionType, depth: int) -> str:
        codes = list(_nested(function.__code__))
        steps = [step for code in codes for step in dis.get_instructions(code)]
        attributes = frozenset(name for code in codes for name in code.co_names)
        used = sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")} - {"__file__"})
        reached: list[object] = [function.__defaults__, function.__kwdefaults__]
        reached += [function.__globals__[name] for name in used if name in function.__globals__]
        reached += [_contents(cell) for cell in function.__closure__ or ()]
        imports = [self._imported(step.argval) for step in steps if step.opname == "IMPORT_NAME" and step.argval]
        described = [self._describe(value, depth + 1, attributes) for value in reached]
        return digest(_source_of(function.__code__) or _bytecode_of(codes), *imports, *described)

    def _imported(self, name: str) -> str:
        """For an import inside a function, which may not have run yet: all of a user's module counts."""
        package = name.partition(".")[0]
        try:
            spec = importlib.util.find_spec(package)
        except (ImportError, ValueError):
            spec = None
        if spec is None or not spec.origin or not _is_users_file(package, spec.origin):
            self.libraries.add(package)
            return name
        self.modules.add(package)
        origin = Path(spec.origin)
        files = sorted(origin.parent.rglob("*.py")) if spec.submodule_search_locations else [origin]
        return digest(*(file.read_bytes() for file in files))

    def _follows(self, module: str | None) -> bool:
        if is_users_module(module):
            self.modules.add(module or "")
            return True
        self.libraries.add((module or "").partition(".")[0])
        return module in self._own


_CLASS_NOISE = {
    *("__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__static_attributes__", "_abc_impl"),
    *("__annotations__", "__annotate_func__", "__dataclass_fields__", "__dataclass_params__", "__slotnames__"),
}


def _is_users_file(module: str, file: str | None) -> bool:
    if not file or not file.endswith(".py") or module.partition(".")[0] == "warptune":
        return False
    path = os.path.realpath(file)
    return not path.startswith(_INSTALLED) and not {"site-packages", "dist-packages"} & set(Path(path).parts)


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _bytecode_of(codes: list[types.CodeType]) -> str:
    """For code with no file, or whose file has changed since it was loaded."""

    def text(constant: object) -> str:
        return repr(sorted(map(repr, constant))) if isinstance(constant, frozenset) else repr(constant)

    constants = [[text(item) for item in code.co_consts if not isinstance(item, types.CodeType)] for code in codes]
    return repr(([(code.co_code, code.co_names, code.co_varnames) for code in codes], constants))


def _source_of(code: types.CodeType) -> str | None:
    linecache.checkcache(code.co_filename)
    parsed = _parse("".join(linecache.getlines(code.co_filename)))
    if parsed is None or code not in parsed[1]:
        return None
    spans = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if line is not None and end_line is not None and column is not None and end_column is not None
        if (line, column) != (end_line, end_column)
    ]
    # Several lambdas may share a line: the right one is the innermost whose body holds all of the code's spans.
    found = [
        node
        for node in ast.walk(parsed[0])
        if (isinstance(node, ast.Lambda) and code.co_name == "<lambda>" and spans and _holds(node.body, spans))
        or (
            isinstance(node, ast.FunctionDef) and node.name == code.co_name and _first_line(node) == code.co_firstlineno
        )
    ]
    return f"{code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}{_body(found[-1])}" if found else None


def _holds(node: ast.expr, spans: list[tuple[tuple[int, int], tuple[int, int]]]) -> bool:
    start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    return all(start <= first and last <= end for first, last in spans)


def _first_line(node: ast.FunctionDef) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])


def _body(node: ast.Lambda | ast.FunctionDef) -> str:
    if isinstance(node, ast.Lambda):
        return ast.unparse(node.body)
    return "\n".join(map(ast.unparse, node.body[1:] if ast.get_docstring(node) is not None else node.body))


@functools.lru_cache(16)
def _parse(text: str) -> tuple[ast.Module, set[types.CodeType]] | None:
    """A file's tree, and the code that it compiles to, which proves that the text is what is running."""
    try:
        tree = ast.parse(text)
        return tree, set(_nested(compile(tree, "", "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return None
