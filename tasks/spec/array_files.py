"""`wt.read_array`: a spec's inputs and answers, from .npy, .npz and raw binary files."""

import inspect
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import numpy.typing as npt

from warptune.tasks.core.errors import SpecError, describe_exception, suggest
from warptune.tasks.spec import loading
from warptune.tasks.spec.solvers import callers_folder

MAX_BYTES = 1 << 30  # every process of a run holds a copy

_NPY, _ZIP, _LFS = b"\x93NUMPY", (b"PK\x03\x04", b"PK\x05\x06"), b"version https://git-lfs"
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")


def read_array(
    path: str | os.PathLike[str],
    name: str | None = None,
    *,
    dtype: npt.DTypeLike | None = None,
    shape: int | Sequence[int] | None = None,
) -> npt.NDArray[Any]:
    """Reads an input or an answer from a file, as a read-only array.

    Call it at the top of the spec. The array is then part of each function that uses it: it travels to other nodes, and
    a change of its values makes trials stale.

    `path`: an .npy, .npz or raw file, relative to the spec.
    `name`: which array of an .npz.
    `dtype`: needed for a raw file, and for types that .npy files do not name, such as bfloat16.
    `shape`: to give the array.
    """
    file = callers_folder(__name__) / path
    if _is_called_by_a_run():
        raise SpecError(
            f"{file} is read inside a function, where other nodes would lack it and edits would go unnoticed. "
            "Call wt.read_array at the top of the spec, and use its result in the function."
        )
    try:
        array = _read(file, name, None if dtype is None else np.dtype(dtype))
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        array = array if shape is None else array.reshape(shape)
    except SpecError as error:
        raise SpecError(f"{file}: {error}") from None
    except OSError as error:
        raise SpecError(f"cannot read {file}: {error.strerror or error}. Its path is relative to the spec.") from None
    except Exception as error:  # NumPy, zipfile and zlib each have several of their own
        raise SpecError(
            f"{file}: {describe_exception(error).removesuffix('.')}. "
            "It must be a whole file of numbers, not of Python objects, that fits dtype= and shape=."
        ) from None
    array.flags.writeable = False
    return array


def _read(file: Path, name: str | None, dtype: np.dtype[Any] | None) -> npt.NDArray[Any]:
    if file.exists() and not file.is_file():
        raise SpecError("it is not a regular file. Name one.")
    with file.open("rb") as stream:
        start, size = stream.read(len(_LFS)), file.stat().st_size
        stream.seek(0)
        if not start or start == _LFS:
            raise SpecError("it is a Git LFS pointer. Run `git lfs pull`." if start else "it is empty. Save it again.")
        if start.startswith(_ZIP):
            return _as_declared(_member(stream, name), dtype)
        if name is not None:
            raise SpecError(f"it is no .npz archive, so it has no array {name!r}. Leave the name out.")
        _require_small(size)
        if start.startswith(_NPY):
            return _as_declared(np.lib.format.read_array(stream, allow_pickle=False), dtype)
        return _raw(stream, file.suffix.lower(), size, dtype)


def _member(stream: IO[bytes], name: str | None) -> npt.NDArray[Any]:
    with zipfile.ZipFile(stream) as archive:
        members = {one.filename.removesuffix(".npy"): one for one in archive.infolist()}
        if name is None and len(members) == 1:
            (name,) = members
        if name is None or name not in members:
            fault = "name one of its arrays after the path" if name is None else f"it has no array {name!r}"
            raise SpecError(f"{fault}. {suggest(name or '', members)}")
        _require_small(members[name].file_size)
        with archive.open(members[name]) as member:
            return np.lib.format.read_array(member, allow_pickle=False)


def _raw(stream: IO[bytes], suffix: str, size: int, dtype: np.dtype[Any] | None) -> npt.NDArray[Any]:
    if suffix in (".npy", ".npz"):
        raise SpecError(f"it does not start as an {suffix} file does. Save it again with np.save or np.savez.")
    if suffix in _TEXT_SUFFIXES:
        raise SpecError("text is not read. Convert it with np.loadtxt and np.save.")
    if dtype is None:
        raise SpecError("a raw file does not say what it holds. Give dtype=, as in dtype=np.float32.")
    if not dtype.itemsize or size % dtype.itemsize:
        raise SpecError(f"its {size:,} bytes are no whole number of {dtype} values. Check dtype=, and the file.")
    return np.frombuffer(stream.read(), dtype)


def _as_declared(array: npt.NDArray[Any], dtype: np.dtype[Any] | None) -> npt.NDArray[Any]:
    if array.dtype.type is np.void and not array.dtype.names:  # as np.save writes bfloat16 and float8
        if dtype is None or dtype.itemsize != array.itemsize:
            raise SpecError(
                f"it holds {array.itemsize}-byte values of a type that it does not name. "
                "Give dtype=, as in dtype=ml_dtypes.bfloat16."
            )
        return array.view(dtype)
    if dtype is not None and dtype.newbyteorder("=") != array.dtype.newbyteorder("="):
        raise SpecError(f"it holds {array.dtype}, not {dtype}. Leave dtype= out, and convert the result with astype.")
    return array


def _require_small(size: int) -> None:
    if size > MAX_BYTES:
        raise SpecError(f"{size:,} bytes pass the limit of {MAX_BYTES >> 30} GiB. Tile a part of it in `arguments`.")


def _is_called_by_a_run() -> bool:
    """Whether a run is calling the spec's functions, as opposed to a spec or a script being loaded."""
    frame = inspect.currentframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("warptune.tasks.") and module != __name__:
            return module != loading.__name__
        frame = frame.f_back
    return False
