"""Triton functions and constants as text, with all that they reach.

Triton's own objects cannot be pickled, and it reads their source from files that a node may lack. The text holds no
path, comment or line number, so it also serves as the code's identity.
"""

import __future__

import ast
import importlib
import inspect
import json
import linecache
import symtable
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from warptune.tasks.core.values import digest
from warptune.tasks.triton import compat

_EVERYWHERE = {"triton", "numpy", *sys.stdlib_module_names}  # packages that are named, not carried
_Definition = ast.FunctionDef | ast.ClassDef


class PackingError(Exception):
    """A kernel uses a value that cannot be sent to the compiling process."""


def pack(name: str, value: object) -> str:
    packer = _Packer()
    encoded = packer.encode(name, value, [])
    return json.dumps([encoded, *packer.definitions])


def unpack(text: str) -> Any:
    encoded, *definitions = json.loads(text)
    return _Unpacker(digest(text), definitions).finish(encoded)


class _Packer:
    def __init__(self) -> None:
        self.definitions: list[dict[str, Any]] = []
        self._positions: dict[int, int] = {}

    def encode(self, name: str, value: Any, attributes: list[ast.Attribute]) -> Any:
        """A value as JSON. Of a module, only the `attributes` that the code mentions are taken."""
        import triton.language as tl

        value = compat.as_compiled(value)
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) in (tuple, list):
            return [type(value).__name__, [self.encode(name, item, []) for item in value]]
        if type(value) is dict:
            return ["dict", [self.encode(name, item, []) for item in value.items()]]
        if isinstance(value, tl.constexpr):
            return ["constexpr", self.encode(name, value.value, [])]
        if type(value) is tl.dtype:
            return ["dtype", value.name]
        if place := _place_in_library(value):
            return ["import", place]
        if isinstance(value, types.ModuleType):
            used = sorted({node.attr for node in attributes if ast.unparse(node.value) == name} & set(dir(value)))
            return ["module", {one: self.encode(f"{name}.{one}", getattr(value, one), attributes) for one in used}]
        if isinstance(value, type) or compat.is_function(value):
            return ["definition", self._define(name, value)]
        raise PackingError(
            f"{name} holds a {type(value).__module__}.{type(value).__name__}, which cannot be sent to a compiler. "
            "Use Python's numbers, strings and tuples, Triton's dtypes, or functions under @triton.jit."
        )

    def _define(self, name: str, thing: Any) -> int:
        if id(thing) not in self._positions:
            self._positions[id(thing)] = len(self.definitions)
            definition = _settings(thing)
            self.definitions.append(definition)
            node, scope = _parse(name, thing), _scope(thing)
            source = ast.unparse(node) + "\n"
            attributes = [one for one in ast.walk(node) if isinstance(one, ast.Attribute)]
            used = sorted(set(_global_names(symtable.symtable(source, name, "exec"))) & scope.keys())
            reached = {one: self.encode(one, scope[one], attributes) for one in used}
            definition.update(name=node.name, source=source, scope=reached)
        return self._positions[id(thing)]


class _Unpacker:
    def __init__(self, title: str, definitions: list[dict[str, Any]]) -> None:
        self._title, self._definitions = title, definitions
        self._made: dict[int, Any] = {}
        self._scopes: dict[int, dict[str, Any]] = {}

    def finish(self, encoded: Any) -> Any:
        value = self._decode(encoded)
        for position, scope in self._scopes.items():  # again, for definitions that refer to one another
            scope.update(self._decode_all(self._definitions[position]["scope"]))
        return value

    def _decode_all(self, named: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._decode(encoded) for name, encoded in named.items()}

    def _decode(self, encoded: Any) -> Any:
        import triton.language as tl

        match encoded:
            case ["tuple" | "list" | "dict" as kind, items]:
                return {"tuple": tuple, "list": list, "dict": dict}[kind](map(self._decode, items))
            case ["constexpr", value]:
                return tl.constexpr(self._decode(value))
            case ["dtype", name]:
                return tl.dtype(name)
            case ["import", [module, name]]:
                return _imported(module, name)
            case ["module", members]:
                module = types.ModuleType(f"carried_{self._title}")
                vars(module).update(self._decode_all(members))
                return module
            case ["definition", position]:
                return self._made.get(position) if position in self._scopes else self._make(position)
        return encoded

    def _make(self, position: int) -> Any:
        import triton

        definition = self._definitions[position]
        module = f"carried_{self._title}_{position}"  # Triton tells functions apart by their module and name
        scope = self._scopes[position] = {"__name__": module}
        scope.update(self._decode_all(definition["scope"]))
        file, source, kind = f"{module}.py", definition["source"], definition["kind"]
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        flags = 0 if kind == "class" else __future__.annotations.compiler_flag
        exec(compile(source, file, "exec", flags, dont_inherit=True), scope)
        made = scope[definition["name"]]
        if kind == "jit":
            made = compat.make_kernel(made, definition)
        self._made[position] = triton.constexpr_function(made) if kind == "constexpr" else made
        return self._made[position]


def _settings(thing: Any) -> dict[str, Any]:
    if compat.is_kernel(thing):
        return {"kind": "jit", **compat.settings_of(thing)}
    return {"kind": "class" if isinstance(thing, type) else "constexpr"}


def _parse(name: str, thing: Any) -> _Definition:
    """A function's syntax tree, without docstrings. Triton has already cut its decorators off."""
    try:
        text = inspect.getsource(thing) if isinstance(thing, type) else compat.source_of(thing)
        # Not dedented: a comment may be indented less than the definition.
        node = ast.parse(f"if 1:\n{text}" if text[0] in " \t" else text).body[0]
        node = node.body[0] if isinstance(node, ast.If) else node
    except (OSError, TypeError, SyntaxError):
        node = None
    if not isinstance(node, _Definition):
        raise PackingError(
            f"the source of {name} cannot be found. Define it with `class`, in a module beside the spec."
        )
    for one in ast.walk(node):
        if isinstance(one, _Definition) and ast.get_docstring(one) is not None:
            one.body = one.body[1:] or [ast.Pass()]
    return node


def _scope(thing: Any) -> Mapping[str, Any]:
    return vars(sys.modules[thing.__module__]) if isinstance(thing, type) else compat.scope_of(thing)


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_referenced() and symbol.is_global())
    for child in table.get_children():
        yield from _global_names(child)


def _place_in_library(value: Any) -> tuple[str, str] | None:
    is_module = isinstance(value, types.ModuleType)
    module = value.__name__ if is_module else getattr(value, "__module__", None)
    name = "" if is_module else getattr(value, "__qualname__", None)
    if not isinstance(module, str) or not isinstance(name, str) or module.partition(".")[0] not in _EVERYWHERE:
        return None
    return (module, name) if compat.as_compiled(_imported(module, name)) is value else None


def _imported(module: str, name: str) -> Any:
    found = importlib.import_module(module)
    return getattr(found, name, None) if name else found
