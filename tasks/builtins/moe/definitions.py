"""Takes single functions out of an engine's files. Importing those would load most of the engine, and open a GPU."""

import __future__

import ast
import builtins
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from warptune.tasks.core.errors import SpecError, describe_exception

MISSING: Any = object()


class SourceFile:
    """A Python file, of which only the definitions that are asked for, and what they use, are run."""

    def __init__(self, path: Path, site: Path | None, given: Mapping[str, Any], unknown: Any = MISSING) -> None:
        """Names come from `given`, then from the file. Its imports are followed into `site`, or else are `unknown`."""
        self.path, self._site, self._given, self._unknown = path, site, given, unknown
        self._scope: dict[str, Any] = {"__name__": "warptune_engine_source", "__file__": str(path), **given}
        try:
            self._statements = ast.parse(path.read_bytes(), str(path)).body
        except (OSError, SyntaxError, ValueError) as error:
            raise SpecError(f"{path} cannot be read as Python: {describe_exception(error)}") from None

    @property
    def packages(self) -> set[str]:
        """Those that it imports from."""
        nodes = (node for node in self._statements if isinstance(node, ast.ImportFrom))
        return {(node.module or "").partition(".")[0] for node in nodes}

    def function(self, name: str) -> Callable[..., Any] | None:
        is_defined = any(isinstance(node, ast.FunctionDef) and node.name == name for node in self._statements)
        return self.get(name) if is_defined else None

    def get(self, name: str) -> Any:
        if name not in self._scope:
            self._scope[name] = self._unknown  # until it is found, for functions that call themselves
            for node in self._statements:
                self._run_if_it_binds(node, name)
            if self._scope[name] is MISSING:
                del self._scope[name]
        return self._scope.get(name, MISSING)

    def _run_if_it_binds(self, node: ast.stmt, name: str) -> None:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    self._scope[name] = self._imported(node, alias)
        elif name in _bound_by(node):
            for used in {one.id for one in ast.walk(node) if isinstance(one, ast.Name)} - vars(builtins).keys():
                self.get(used)
            self._run(node)

    def _imported(self, node: ast.Import | ast.ImportFrom, alias: ast.alias) -> Any:
        module = (node.module or "") if isinstance(node, ast.ImportFrom) else alias.name
        if module.partition(".")[0] in ("triton", *sys.stdlib_module_names):
            self._run(node)
            return self._scope[alias.asname or alias.name]
        if self._site and isinstance(node, ast.ImportFrom):
            place = (self.path.parents[node.level - 1] if node.level else self._site).joinpath(*module.split("."))
            for file in filter(Path.is_file, (place.with_suffix(".py"), place / "__init__.py")):
                return SourceFile(file, self._site, self._given, self._unknown).get(alias.name)
        return self._unknown

    def _run(self, node: ast.stmt) -> None:
        """Under the file's own name and line numbers, since Triton reads a kernel's source back."""
        flags = __future__.annotations.compiler_flag
        try:
            exec(compile(ast.Module([node], []), str(self.path), "exec", flags, dont_inherit=True), self._scope)
        except Exception as error:
            where = f"{self.path}, line {node.lineno}"
            raise SpecError(f"{where} does not run apart from its package: {describe_exception(error)}") from None


def _bound_by(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef):
        return [node.name]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    return [one.id for one in targets if isinstance(one, ast.Name)]
