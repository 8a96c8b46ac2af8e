"""Collects a solver's source file and the headers that it includes.

Includes are followed whatever `#if` surrounds them, since parameters decide those. What is not collected is not
there when the tree compiles, so a missed header is a compile error and never a stale result.
"""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from warptune.tasks.compilers.jobs import SourceTree
from warptune.tasks.core.text import decode
from warptune.tasks.spec.command import Command
from warptune.tasks.spec.solvers import CompiledSolver, Solver

MAX_FILES = 5000
MAX_BYTES = 64 << 20

_INCLUDE = re.compile(rb'^(?:\xef\xbb\xbf)?[ \t]*#[ \t]*include(?:_next)?[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>|\w)', re.M)
_FILE_NAME = re.compile(rb'["<]([\w./+-]{1,200}\.\w{1,8})[">]')
_FOLDER_FLAG = re.compile(r"(?:-I|-isystem|-iquote|--include-path)=?(.*)")
_LINKED_SUFFIXES = (".c", ".cc", ".cpp", ".h", ".hpp", ".cuh", ".s", ".S", ".o", ".a")


class Sources(NamedTuple):
    """A solver's tree, and where it was found."""

    tree: SourceTree
    root: Path

    def relative_flags(self, solver: CompiledSolver, given: Sequence[str]) -> tuple[str, ...]:
        """Flags as they read from the tree's root. Any files and folders in them must be the tree's."""
        folders, flags = _split_flags(solver, given)
        files = {self.root / name for name, _ in self.tree.files}
        if folders != [self.root / folder for folder in self.tree.include_folders] or any(
            isinstance(flag, Path) and flag not in files for flag in flags
        ):
            raise solver.error(
                f"flags must name the same include folders and files for every config and geometry, "
                f"and gave {shlex.join(given)}. Choose among files with #if."
            )
        return tuple(f"./{flag.relative_to(self.root)}" if isinstance(flag, Path) else flag for flag in flags)


def collect_sources(solver: CompiledSolver, given_flags: Sequence[str]) -> Sources:
    main = _absolute(solver.folder, solver.source)
    if not os.path.isfile(main):
        raise solver.error(f"the source file {main} does not exist. Its path is relative to the spec's folder.")
    folders, flags = _split_flags(solver, given_flags)
    named_by_params = " ".join(str(value) for values in solver.params.values() for value in values).encode()
    files: dict[Path, bytes] = {}
    queue = [main, *(flag for flag in flags if isinstance(flag, Path))]
    for path in queue:
        if path not in files:
            files[path] = _as_utf8(_read(solver, path, files))
            queue += _included(files[path], path.parent, folders, named_by_params)

    root = Path(os.path.commonpath([*(path.parent for path in files), *folders]))
    tree = SourceTree(
        str(main.relative_to(root)),
        tuple((str(path.relative_to(root)), content) for path, content in files.items()),
        tuple(str(folder.relative_to(root)) for folder in folders),
    )
    return Sources(tree, root)


def collect_files(solver: Command) -> SourceTree:
    """An outside program's `sources`, byte for byte. A folder counts whole, but for hidden files and caches."""
    files: dict[Path, bytes] = {}
    for source in solver.sources:
        path = _absolute(solver.folder, source)
        if solver.folder not in path.parents or not (os.path.isfile(path) or os.path.isdir(path)):
            raise solver.error(
                f"the source {path} must be a file or a folder inside {solver.folder}. Correct it, or link it there."
            )
        for file in _files_in(path) if path.is_dir() else [path]:
            files[file] = _read(solver, file, files)
    return SourceTree("", tuple(sorted((str(path.relative_to(solver.folder)), data) for path, data in files.items())))


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        yield from (path for name in names if not name.startswith(".") and os.path.isfile(path := Path(parent, name)))


def _split_flags(solver: CompiledSolver, given_flags: Sequence[str]) -> tuple[list[Path], list[str | Path]]:
    """The include folders, and the other flags, in which those that name a file to compile or link are paths."""
    folders: list[Path] = []
    flags: list[str | Path] = []
    given = iter(given_flags)
    for flag in given:
        if match := _FOLDER_FLAG.fullmatch(flag):
            folders.append(_absolute(solver.folder, match[1] or next(given, ".")))
        elif flag.startswith("-L"):
            flags.append(f"-L{_absolute(solver.folder, flag[2:] or next(given, '.'))}")
        elif flag.endswith(_LINKED_SUFFIXES) and os.path.isfile(solver.folder / flag):
            flags.append(_absolute(solver.folder, flag))
        else:
            flags.append(flag)
    searched = [Path(flag[2:]) for flag in flags if isinstance(flag, str) and flag.startswith("-L")]
    return folders, [_archive_of(flag, searched) or flag for flag in flags]


def _archive_of(flag: str | Path, folders: Sequence[Path]) -> Path | None:
    """The user's static library that `-lNAME` means. It becomes part of the binary, so it counts as a source."""
    if isinstance(flag, Path) or not flag.startswith("-l"):
        return None
    candidates = (folder / f"lib{flag[2:]}{suffix}" for folder in folders for suffix in (".so", ".a"))
    found = next(filter(os.path.isfile, candidates), None)
    return found if found and found.suffix == ".a" else None


def _included(content: bytes, own_folder: Path, folders: Sequence[Path], named_by_params: bytes) -> Iterator[Path]:
    for quoted, angled in _INCLUDE.findall(content):
        # `#include MACRO` may mean any file that the text or a parameter names.
        names = [quoted or angled] if quoted or angled else _FILE_NAME.findall(content + named_by_params)
        for name in names:
            places = (
                _absolute(folder, os.fsdecode(name)) for folder in (folders if angled else [own_folder, *folders])
            )
            yield from [path for path in places if os.path.isfile(path)][:1]


def _read(solver: Solver, path: Path, collected: dict[Path, bytes]) -> bytes:
    try:
        if len(collected) >= MAX_FILES or path.stat().st_size + sum(map(len, collected.values())) > MAX_BYTES:
            raise solver.error(
                f"at {path}, its source and headers pass the limit of {MAX_FILES:,} files "
                f"or {MAX_BYTES >> 20} MiB. Install large libraries where the compiler finds them by itself."
            )
        return path.read_bytes()
    except OSError as error:
        raise solver.error(f"cannot read {path}: {error.strerror}. Check its permissions.") from None


def _as_utf8(content: bytes) -> bytes:
    """Converts a UTF-16 or UTF-32 source. Any other stays byte for byte, since the build id hashes it."""
    return decode(content).encode() if content[:2] in (b"\xff\xfe", b"\xfe\xff") else content


def _absolute(folder: Path, name: str | os.PathLike[str]) -> Path:
    return Path(os.path.normpath(folder / name))
