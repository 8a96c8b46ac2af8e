"""The source of running Python code, as text that neither its layout nor the Python version changes."""

import ast
import functools
import linecache
import types
from collections.abc import Container, Iterator
from typing import NamedTuple

Function = ast.Lambda | ast.FunctionDef
_Span = tuple[tuple[int, int], tuple[int, int]]

_NO_EFFECT = {"ctx", "kind", "type_comment", "annotation", "returns"}
_READ_ONLY_KEYS = {"len", "list", "set", "sorted", "tuple", "enumerate", "zip"}
_WRITERS = {"write_text", "write_bytes", "touch", "mkdir", "makedirs", "unlink", "rmtree", "tofile", "to_csv", "dump"}
_WRITERS |= {"save", "savez", "savez_compressed", "savetxt", "save_npz"}
_READ_NO_CONTENT = {"exists", "is_file", "is_dir", "name", "stem", "suffix"}


class DictReading(NamedTuple):
    """What a function reads of a dict: its keys, and the entries that it looks up."""

    lists_keys: bool
    entries: tuple[object, ...]  # the keys that are looked up


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def node_of(code: types.CodeType) -> Function | None:
    """A function's syntax tree. None if it has no file, or the file has changed since it was loaded."""
    parsed = _parse_file(code.co_filename)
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
        if (isinstance(node, ast.Lambda) and code.co_name == "<lambda>" and _is_lambda_of(code, node, spans))
        or (
            isinstance(node, ast.FunctionDef) and node.name == code.co_name and _first_line(node) == code.co_firstlineno
        )
    ]
    return found[-1] if found else None


def file_tree(file: str) -> ast.Module | None:
    parsed = _parse_file(file)
    return parsed[0] if parsed else None


def function_text(node: Function) -> str:
    """A function's syntax as text, without its name, defaults and decorators, which count by their values."""
    given = node.args
    parameters = [*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg]
    return text_of(parameters) + text_of(node.body)


def text_of(node: object) -> str:
    """Like `ast.dump`, without docstrings and the empty fields that each new Python adds."""
    if isinstance(node, list):
        return f"[{','.join(text_of(item) for item in node if not _is_docstring(item))}]"
    if isinstance(node, ast.JoinedStr):
        return "f" + text_of([part for part in node.values if not isinstance(part, ast.Constant) or part.value])
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = sorted((name, value) for name, value in ast.iter_fields(node) if name not in _NO_EFFECT and value != [])
    return f"{type(node).__name__}({','.join(f'{name}={text_of(value)}' for name, value in fields)})"


def bytecode_text(codes: list[types.CodeType]) -> str:
    def text(constant: object) -> str:
        return repr(sorted(map(repr, constant))) if isinstance(constant, frozenset) else repr(constant)

    constants = [[text(item) for item in code.co_consts if not isinstance(item, types.CodeType)] for code in codes]
    return repr(([(code.co_code, code.co_names, code.co_varnames) for code in codes], constants))


def imports_in(tree: ast.AST) -> list[str]:
    """The modules that a syntax tree imports. A relative import gives an empty name."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append("" if node.level else node.module or "")
    return names


def dict_reading(function: ast.AST, name: str) -> DictReading | None:
    """How a function reads the dict `name`. None unless it only lists its keys and looks up constant ones."""
    lists_keys, entries = False, []
    for parent in ast.walk(function):
        for child in ast.iter_child_nodes(parent):
            if not isinstance(child, ast.Name) or child.id != name:
                continue
            match parent:
                case ast.Subscript(slice=ast.Constant(value=key)):
                    entries.append(key)
                case ast.For() | ast.comprehension() if parent.iter is child:
                    lists_keys = True
                case ast.Compare(ops=[ast.In() | ast.NotIn()]) | ast.Attribute(attr="keys"):
                    lists_keys = True
                case ast.Call(func=ast.Name(id=called)) if called in _READ_ONLY_KEYS:
                    lists_keys = True
                case _:
                    return None
    return DictReading(lists_keys, tuple(entries))


def paths_read(function: ast.AST, name: str) -> list[str]:
    """What a function may read through the path `name`: "a/b" for `name / "a" / "b"`, and "" for all of it.

    A path that it writes is an output or a cache, and is left out.
    """
    parents = {child: parent for parent in ast.walk(function) for child in ast.iter_child_nodes(parent)}
    read, written = set(), set()
    for node in parents:
        if not isinstance(node, ast.Name) or node.id != name:
            continue
        parts, is_constant = [], True
        while isinstance(join := parents[node], ast.BinOp) and isinstance(join.op, ast.Div) and join.left is node:
            if is_constant and isinstance(join.right, ast.Constant) and isinstance(join.right.value, str):
                parts.append(join.right.value)
            else:
                is_constant = False
            node = join
        if _is_written(node, parents):
            written.add("/".join(parts))
        elif getattr(parents[node], "attr", "") not in _READ_NO_CONTENT:
            read.add("/".join(parts))
    return sorted(read - written)


def texts_read(function: ast.AST, outer: Container[str]) -> list[str]:
    """A function's constant texts, less paths that it writes, and those that it joins to an `outer` name with `/`."""
    parents = {child: parent for parent in ast.walk(function) for child in ast.iter_child_nodes(parent)}
    read, others = set[str](), set[str]()
    for node, parent in parents.items():
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and "." in node.value:
            path = parent if isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Div) else node
            root: ast.AST = path
            while isinstance(root, ast.BinOp):
                root = root.left
            is_joined = isinstance(root, ast.Name) and root.id in outer
            (others if is_joined or _is_written(path, parents) else read).add(node.value)
    return sorted(read - others)


def _is_written(path: ast.AST, parents: dict[ast.AST, ast.AST]) -> bool:
    """Whether a path is the object or an argument of a call that writes, as in `path.open("a")`."""
    user = parents[path]
    call = parents.get(user) if isinstance(user, ast.Attribute | ast.keyword) else user
    if not isinstance(call, ast.Call):
        return False
    called = getattr(call.func, "attr", getattr(call.func, "id", ""))
    if called in ("str", "fspath"):
        return _is_written(call, parents)
    modes = [*call.args, *(keyword.value for keyword in call.keywords if keyword.arg == "mode")]
    writes = any(isinstance(mode, ast.Constant) and str(mode.value)[:1] in ("w", "a", "x") for mode in modes)
    return called in _WRITERS or (called == "open" and writes)


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _is_lambda_of(code: types.CodeType, node: ast.Lambda, spans: list[_Span]) -> bool:
    body = node.body
    if not spans:  # Python 3.12 gives the return of a constant no place
        same_head = node.lineno == code.co_firstlineno and code.co_varnames == tuple(a.arg for a in node.args.args)
        return same_head and isinstance(body, ast.Constant) and repr(body.value) == repr(code.co_consts[-1])
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    return all(start <= first and last <= end for first, last in spans)


def _first_line(node: ast.FunctionDef) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])


def _parse_file(file: str) -> tuple[ast.Module, set[types.CodeType]] | None:
    linecache.checkcache(file)
    return _parse("".join(linecache.getlines(file)))


@functools.lru_cache(16)
def _parse(text: str) -> tuple[ast.Module, set[types.CodeType]] | None:
    """A file's tree, and the code that it compiles to, which proves that the text is what is running."""
    try:
        tree = ast.parse(text)
        return tree, set(nested_code(compile(tree, "", "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return None
