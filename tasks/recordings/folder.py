"""A recording's files. Any number of processes may add to one at once. Needs no NumPy or Triton."""

import contextlib
import json
import keyword
import os
import re
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from warptune.tasks.core.errors import OptionError, SpecError
from warptune.tasks.core.values import Scalar, as_key, digest

FORMAT = 1
SPEC, KERNELS = "spec.py", "kernels"
KERNEL, CALLS, LAUNCH, ARRAYS = "kernel.json", "calls.jsonl", "launch.json", "arrays.npz"
OWN, WIDER = "triton", "wider"  # the solvers: the kernel's own configs, and those of --widen

_HEADER = '''"""Recorded by `warptune record`, which only ever adds lines here.

Delete a line to leave its kernel out. wt.recorded also takes rtol=, atol=, valid=lambda g, c: ... and reference=.
"""

from pathlib import Path

import warptune as wt

kernels = Path(__file__).parent / "kernels"

'''


def create(folder: Path) -> None:
    """Makes an empty recording, unless one is there."""
    try:
        if folder.exists() and not (folder / KERNELS).is_dir() and os.listdir(folder):
            raise OptionError(f"{folder} holds other files, and is no recording. Give a new folder.")
        (folder / KERNELS).mkdir(parents=True, exist_ok=True)
        if not os.access(folder / KERNELS, os.W_OK):
            raise OptionError(f"{folder} cannot be written. Give another folder.")
        with open(folder / SPEC, "x") as file:
            file.write(_HEADER)
    except OSError as error:
        if error.filename != str(folder / SPEC) or not isinstance(error, FileExistsError):
            raise OptionError(f"{folder} cannot hold a recording: {error.strerror}. Give another folder.") from None


def place_of_kernel(folder: Path, name: str, kernel_id: str) -> Path:
    """Where a kernel is or would be. Another kernel of the same name has a part of its id added."""
    name = re.sub(r"\W", "_", name)[:200]  # a program may set any name
    plain, other = folder / KERNELS / name, folder / KERNELS / f"{name}_{kernel_id[-6:]}"
    return other if other.exists() or (plain.exists() and read(plain / KERNEL)["id"] != kernel_id) else plain


def add_kernel(folder: Path, kernel: Mapping[str, Any]) -> Path:
    """Adds a kernel, with its line in the spec, unless it is there."""
    while not (place := place_of_kernel(folder, kernel["name"], kernel["id"])).exists():
        if _add_folder(place, {KERNEL: _document(kernel)}):
            is_free = place.name.isidentifier() and not keyword.iskeyword(place.name)
            variable = (
                place.name if is_free and place.name not in ("wt", "Path", "kernels") else f"_{kernel['id'][-8:]}"
            )
            with open(folder / SPEC, "a", encoding="utf-8") as file:
                start = "" if (folder / SPEC).read_bytes().endswith(b"\n") else "\n"  # as an editor may leave it
                file.write(f"{start}{variable} = wt.recorded(kernels / {json.dumps(place.name, ensure_ascii=False)})\n")
    return place


def place_of_launch(kernel: Path, geometry: Mapping[str, Scalar]) -> Path:
    return kernel / digest(as_key(geometry))


def add_launch(kernel: Path, launch: Mapping[str, Any], arrays: bytes) -> None:
    """Adds a geometry, in place of one that was recorded with other configs or another grid."""
    place, former = place_of_launch(kernel, launch["geometry"]), kernel / f".{uuid.uuid4().hex}"
    with contextlib.suppress(FileNotFoundError, SpecError):  # there is none, or another process is replacing it
        if recorded_with(place) != _recorded_with(launch):
            shutil.rmtree(place.rename(former))
    _add_folder(place, {LAUNCH: _document(launch), ARRAYS: arrays})


def recorded_with(launch: Path) -> tuple[set[str], str | None]:
    """The keys of the kernel's own configs, and the hash of its grid function, when a geometry was recorded."""
    return _recorded_with(read(launch / LAUNCH))


def kernels_in(folder: Path) -> list[Path]:
    return sorted(file.parent for file in (folder / KERNELS).glob(f"[!.]*/{KERNEL}"))


def launches_of(kernel: Path) -> list[Path]:
    return sorted(file.parent for file in kernel.glob(f"[!.]*/{LAUNCH}"))


def calls_of(kernel: Path) -> dict[str, int]:
    """How often each geometry was launched, by its key."""
    calls: dict[str, int] = {}
    for line in (kernel / CALLS).read_bytes().splitlines() if (kernel / CALLS).exists() else ():
        try:
            counted = json.loads(line)
            key = as_key(counted["geometry"])
            calls[key] = calls.get(key, 0) + counted["weight"]
        except (ValueError, LookupError, TypeError):
            continue  # cut short by a crash
    return calls


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for kernel in kernels_in(folder) for file in kernel.glob("[!.]*/*"))


def read(path: Path) -> dict[str, Any]:
    try:
        document: dict[str, Any] = json.loads(path.read_bytes())
        version = document["format"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise damaged(path, error) from None
    if version != FORMAT:
        raise SpecError(f"{path} has the format {version!r}, and this warptune reads {FORMAT}. Upgrade it.")
    return document


def damaged(path: Path, error: Exception) -> SpecError:
    cause = error.strerror if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
    return SpecError(
        f"{path} cannot be read ({cause}). Copy the whole recording, or delete its folder and record again."
    )


def _recorded_with(launch: Mapping[str, Any]) -> tuple[set[str], str | None]:
    return {as_key(config) for plan in launch["plans"] for config in plan.get(OWN, ())}, launch.get("grid_code")


def _document(members: Mapping[str, Any]) -> bytes:
    lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in {"format": FORMAT, **members}.items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def _add_folder(place: Path, files: Mapping[str, bytes]) -> bool:
    """Makes a folder with all of its files at once. False if another process was first."""
    draft = place.with_name(f".{uuid.uuid4().hex}")
    draft.mkdir()
    try:
        for name, content in files.items():
            (draft / name).write_bytes(content)
        draft.rename(place)
    except OSError:
        if place.is_dir():
            return False
        raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return True
