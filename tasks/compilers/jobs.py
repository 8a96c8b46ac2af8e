"""What a compiler is given, and what it returns."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from warptune.tasks.core.devices import Kind
from warptune.tasks.core.values import digest

MAX_LOG_CHARACTERS = 4000

Macros = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class SourceTree:
    """A source file and the headers that it includes, so that it compiles on a machine that has none of them."""

    main: str  # all paths are relative to the tree's root
    files: tuple[tuple[str, bytes], ...]
    include_folders: tuple[str, ...] = ()

    @cached_property
    def digest(self) -> str:
        """A hash of the contents, in the order that they were found: where a checkout lies must not matter."""
        return digest(Path(self.main).suffix, *(content for _, content in self.files), size=16)

    def write(self, root: Path) -> None:
        for folder in self.include_folders:
            (root / folder).mkdir(parents=True, exist_ok=True)
        for name, content in self.files:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content)


@dataclass(frozen=True, slots=True, kw_only=True)
class CompileJob:
    """All that decides one binary."""

    kind: Kind
    target: str  # `sm_90`; for C, the kind of CPU that must compile it, because of -march=native
    toolchain: str
    tree: SourceTree
    entries: tuple[str, ...]
    flags: tuple[str, ...] = ()  # without -I: see `tree.include_folders`
    macros: Macros = ()
    is_triton: bool = False
    command: tuple[str, ...] | None = None  # builds an outside program; empty for one that needs no build
    is_python: bool = False  # `entries` name an operation and its solver, and `macros` are what its `build` gets
    compiler: str = ""  # one of the platform's `Compiler.others`
    fault: str = ""  # why the spec could give no job for this config, which is then a compile error
    typical_launches: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...] = ()  # grids and blocks; not in the key
    for_debugging: bool = False  # the whole log, and symbols; the same code. Never cached

    def shortened(self, log: str) -> str:
        return log.strip() if self.for_debugging else shorten_log(log)

    def key(self) -> str:
        """The binary cache's key: jobs with one key give one binary."""
        details = repr((self.entries, self.flags, sorted(self.macros)))
        if self.command is not None:
            details = repr((self.command, [name for name, _ in self.tree.files]))
        return digest(self.kind, self.target, self.toolchain, self.tree.digest, details + self.fault, size=16)


@dataclass(frozen=True, slots=True)
class Compiled:
    """A compiler's result."""

    binary: bytes | None  # None if the compiler refused
    log: str = ""
    repeatable: bool = True  # false if the compiler died or was stopped, which is not worth caching


def shorten_log(log: str) -> str:
    """A log's start, where the first error is."""
    log = log.strip()
    return log if len(log) <= MAX_LOG_CHARACTERS else log[:MAX_LOG_CHARACTERS] + "\n[cut]"
