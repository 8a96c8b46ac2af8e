"""Writes docs/api.md from the signatures and docstrings of the public API. Run it after changing either.

In a docstring, a line such as "`name`: text" describes a parameter, and goes on in indented lines. A record's field is
described by the comment at the end of its line.
"""

import dataclasses
import functools
import inspect
import pkgutil
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import warptune as wt

PAGE = Path(__file__).parents[1] / "docs/api.md"
WIDTH = 120

# Exported names, and as `module:name` the types that users meet but need not name.
GROUPS = {
    "Tuning": "tune bench TuneResult Winner orchestrator.model.results:Rates Unsolved "
    "orchestrator.model.results:FailureGroup Entry",
    "Following a run": "Observer Progress GeometryProgress RankProgress",
    "Describing an operation": "Operation Field Out Work Values read_array recorded",
    "Solvers": "tasks.spec.solvers:Solver C Cuda Hip OpenCL Launch Triton TritonLaunch Python Command Skip Device",
    "Reading and publishing results": "open Database merge MergeResult diff DiffResult Change publish PublishResult "
    "report Report",
    "Using tuned configs in a program": "load Table Answer Kernel kernels:bind",
    "Using them in a Triton program": "tuned triton_decorator:TunedKernel apply",
    "Choosing at run time": "perf_dispatch dispatch:Dispatched storage.lookup.dispatch_file:DispatchResult",
    "Writing a strategy": "Strategy Search SearchProblem Space Candidate Hint",
    "Errors and warnings": "WarptuneError ClusterError GateError StorageWarning TableWarning",
}
# Users make these, and only warptune calls their methods. Of any other class it is the other way round.
MADE_BY_USERS = "Operation Field Out Work Solver C Cuda OpenCL Launch Triton TritonLaunch Python Command Skip"
INTERNAL = {"Device.platform", "Device.compile_target", "Entry.mark_texts", "Rates.of"}
INTERNAL |= {"Change.cells", "Change.title", "Change.verdict", "Space.positions", "Space.shuffled"}
ONLY_METHODS = {"TunedKernel": ["select"]}  # its others are for Triton

INTRODUCTION = """# Python API

Every public name, with `import warptune as wt`. A heading without `wt.` is a type that you meet but need not name. This
page is made from the docstrings, which `help()` shows too, by `scripts/write_api_reference.py`.
"""
_ITEM = re.compile(r"^((?:`\w+`(?:, )?)+): (.*(?:\n +\S.*)*)\n?", re.M)


class Reference:
    """The page's text, and what its docstrings leave undescribed."""

    def __init__(self) -> None:
        self.gaps: list[str] = []
        self._groups = {title: dict(map(_resolve, names.split())) for title, names in GROUPS.items()}
        self._things = {heading: thing for group in self._groups.values() for heading, thing in group.items()}
        exported = {f"wt.{name}" for name in dir(wt) if name not in ("__version__", "kernels")}
        self.gaps += [f"{name} is in none of the GROUPS" for name in sorted(exported - self._things.keys())]
        self.text = "\n\n".join(block.strip("\n") for block in self._page() if block) + "\n"

    def _page(self) -> Iterator[str]:
        yield INTRODUCTION
        rows = (f"| {title} | {', '.join(map(_link, group))} |" for title, group in self._groups.items())
        yield "\n".join(["| For | Names |", "|---|---|", *rows])
        for title, group in self._groups.items():
            yield f"## {title}"
            for heading, thing in group.items():
                yield f"### {'class ' * inspect.isclass(thing)}`{heading}`"
                if not heading.endswith(thing.__name__):
                    yield f"Another name for {_link(f'wt.{thing.__name__}')}."
                elif not inspect.isclass(thing):
                    yield from self._callable(heading, thing, [thing.__doc__])
                elif thing.__name__ in MADE_BY_USERS.split():
                    yield from self._constructor(heading, thing)
                else:
                    yield from self._class(thing)

    def _constructor(self, heading: str, kind: type) -> Iterator[str]:
        """A base's keywords are described here too, unless it has a heading of its own."""
        bases = [base for base in kind.__mro__[1:-1] if base.__name__ not in self._things]
        shared = [base for base in kind.__mro__[1:-1] if base not in bases]
        known = {name for base in shared for name in inspect.signature(base).parameters}
        yield from self._callable(heading, kind, [one.__doc__ for one in (kind, *bases)], known)
        yield from (f"It also takes the keywords of {_link(base.__name__)}." for base in shared)

    def _callable(self, name: str, function: Any, docs: list[Any], known: Any = frozenset()) -> Iterator[str]:
        """`docs` has its own docstring first. `known` are parameters that another section describes."""
        docs = [inspect.cleandoc(doc or "") for doc in docs]
        items = {names: text for doc in reversed(docs) for names, text in _ITEM.findall(doc)}
        prose = _ITEM.sub("", docs[0])
        described = set(re.findall(r"`(\w+)`", " ".join([prose, *items])))
        parameters = inspect.signature(function).parameters
        own = [one for one in parameters.values() if one.name != "self" and one.name not in known - described]
        self.gaps += [f"{name} does not describe `{one.name}`" for one in own if one.name not in described]
        listed = {one for names in items for one in re.findall(r"\w+", names)}
        self.gaps += [f"{name} describes `{one}`, which it does not take" for one in listed - parameters.keys()]
        yield _signature(name, own, "..." * bool(known))
        yield self._prose(name, prose)
        yield "\n".join(_filled(f"- {names}: {text}", "  ") for names, text in items.items())

    def _class(self, kind: type) -> Iterator[str]:
        name = kind.__name__
        doc = inspect.cleandoc(kind.__doc__ or "")
        yield self._prose(name, "" if doc.startswith(f"{name}(") else _ITEM.sub("", doc))  # Python's own, for a record
        rows = [*_fields(kind), *(f"| {names} | | {' '.join(text.split())} |" for names, text in _ITEM.findall(doc))]
        methods = {}
        for member_name, member in _members(kind).items():
            if isinstance(member, property | functools.cached_property):
                text = " ".join(self._prose(f"{name}.{member_name}", inspect.cleandoc(member.__doc__ or "")).split())
                getter = member.fget if isinstance(member, property) else member.func
                rows.append(_row(member_name, getter.__annotations__.get("return", ""), text))
            elif inspect.isroutine(member):
                methods[member_name] = getattr(kind, member_name)
        if rows:
            yield "\n".join(["| Attribute | Type | Meaning |", "|---|---|---|", *rows])
        for method_name, method in methods.items():
            yield from self._callable(f"{name}.{method_name}", method, [method.__doc__])

    def _prose(self, name: str, text: str) -> str:
        if not text.strip():
            self.gaps.append(f"{name} has no docstring")
        return "\n\n".join(map(_filled, text.strip().split("\n\n")))


def _resolve(name: str) -> tuple[str, Any]:
    """A name's heading, and what it stands for."""
    if ":" not in name:
        return f"wt.{name}", getattr(wt, name)
    thing = pkgutil.resolve_name(f"warptune.{name}")
    return thing.__name__ if inspect.isclass(thing) else f"warptune.{name.replace(':', '.')}", thing


def _members(kind: type) -> dict[str, Any]:
    names = ONLY_METHODS.get(kind.__name__, vars(kind))
    return {name: vars(kind)[name] for name in names if name[0] != "_" and f"{kind.__name__}.{name}" not in INTERNAL}


def _fields(kind: type) -> Iterator[str]:
    if dataclasses.is_dataclass(kind) or issubclass(kind, tuple):
        fields = re.findall(r"^    ([a-z]\w*): (.+?)(?: = .*?)?(?:  # (.*))?$", inspect.getsource(kind), re.M)
        yield from (_row(*field) for field in fields if field[0] in kind.__annotations__)


def _row(name: str, kind: object, meaning: str) -> str:
    kind = kind if isinstance(kind, str) else inspect.formatannotation(kind)
    plain = re.sub(r"\b[a-z][\w.]*\.(?=[A-Z])|\"", "", kind).replace("|", r"\|")
    return f"| `{name}` | `{plain}` | {meaning[:1].upper()}{meaning[1:].removesuffix('.')} |".replace("|  |", "| |")


def _signature(name: str, parameters: list[inspect.Parameter], more: str) -> str:
    """Without annotations, whose aliases would mean nothing to a reader."""
    plain = [one.replace(annotation=one.empty, default=_shown(one.default)) for one in parameters]
    inside = ", ".join(filter(None, [str(inspect.Signature(plain))[1:-1], more]))
    return f"```py\n{textwrap.fill(f'{name}({inside})', WIDTH, subsequent_indent='    ', break_on_hyphens=False)}\n```"


def _shown(default: Any) -> Any:
    """A default whose `repr` is what a user would write."""
    if default is inspect.Parameter.empty:
        return default
    if inspect.isroutine(default):
        text = f"{default.__module__}.{default.__name__}"
    elif isinstance(default, str | Path):
        text = f'"{default}"'
    else:
        text = {"<factory>": "{}", "Ellipsis": "..."}.get(repr(default), repr(default))
    return type("Shown", (), {"__repr__": lambda _: text})()


def _filled(text: str, indent: str = "") -> str:
    text = re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", " ".join(text.split()))
    return textwrap.fill(text, WIDTH, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False)


def _link(heading: str) -> str:
    """A class's heading says so, or `wt.report` and `wt.Report` would share an anchor."""
    is_class = heading.rpartition(".")[2][0].isupper()
    return f"[`{heading}`](#{'class-' * is_class}{heading.replace('.', '').lower()})"


if __name__ == "__main__":
    reference = Reference()
    PAGE.write_text(reference.text)
    sys.exit("\n".join(reference.gaps) or None)
