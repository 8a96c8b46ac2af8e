"""Builds an outside program. Its binary is an archive of its sources and of all that the build left beside them."""

import io
import os
import shutil
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

from warptune.tasks.compilers.jobs import Compiled, CompileJob
from warptune.tasks.programs.processes import run_tree, search_path, start_error

MAX_BYTES = 256 << 20


def tool_stamp(command: Sequence[str]) -> str:
    """A stamp that changes when the build's program is replaced, since not every one can tell its version."""
    found = shutil.which(command[0], path=search_path()) if command and not command[0].startswith(".") else None
    return f"{os.stat(found).st_size} {os.stat(found).st_mtime_ns}" if found else ""


def build(job: CompileJob, scratch: Path) -> Compiled:
    """Builds an outside program into an archive. A failure is never cached, since it may depend on anything."""
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as name:
        control, folder = Path(name), Path(name, "build")
        folder.mkdir()
        job.tree.write(folder)
        for source, content in job.tree.files:
            if content.startswith((b"#!", b"\x7fELF")):
                (folder / source).chmod(0o755)
        if job.command:
            finished = run_tree(job.command, folder, control, {"TMPDIR": name}, None)  # the driver has the deadline
            if not finished.exit or finished.exit.code:
                ending = start_error(control) or f"the build {finished.exit or 'was killed'}"
                return Compiled(None, f"{job.shortened(finished.output)}\n{ending}".strip(), repeatable=False)
        return _pack(folder)


def unpack(archive: Path, folder: Path) -> None:
    with tarfile.open(archive) as files:
        # Debian 12's Python has no filters, and they are not needed: `_pack` adds only plain files and folders.
        files.extraction_filter = getattr(tarfile, "data_filter", None)
        files.extractall(folder)


def _pack(folder: Path) -> Compiled:
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file() or path.is_dir()]
    if (size := sum(path.stat().st_size for path in paths)) > MAX_BYTES:
        log = f"the build left {size >> 20} MiB, and the limit is {MAX_BYTES >> 20}. Make it remove what is not run."
        return Compiled(None, log, repeatable=False)
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as files:
        for path in paths:
            files.add(path, str(path.relative_to(folder)), recursive=False)
    return Compiled(archive.getvalue())
