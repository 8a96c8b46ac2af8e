"""The content of the data that a spec holds: libraries' objects, random generators, files and folders."""

import collections
import functools
import hashlib
import io
import mmap
import os
import random
import re
import stat
import sys
import tempfile
import types
from collections.abc import Iterable, Iterator, ValuesView
from pathlib import Path
from typing import Any

from warptune.tasks.core.values import digest

MAX_BYTES = 1 << 30  # of a file, or of a folder's files
MAX_FILES = 10_000

_OUTPUT_FOLDER = re.compile(
    r"(?i)(?:.*[-_.])?(?:out|outputs?|build|caches?|tmp|temp|scratch|logs?|results|perfdb)(?:[-_].*)?"
)
_MARKS_OUTPUT = re.compile(r"warptune-format-[0-9]+|CACHEDIR\.TAG|pyvenv\.cfg")
_DATA_FILE = re.compile(
    r"[^\n\0]{1,999}\.(?:np[yz]|bin|raw|dat|[ct]sv|txt|json|mtx|pth?|pkl|h5|hdf5|mat|parquet|safetensors|png|jpe?g|wav)"
)
_REPR_IS_WHOLE = {"dtype", "finfo", "iinfo", "device", "Device", "Stream", "Version"}  # or they hold no data
_HOLD_NO_DATA = {"warptune", "triton", "cupy", "cupy_backends", "numba", "cffi", "_cffi_backend", "mpi4py", "ray"}
_UNSEEDED_BITS = 96  # NumPy draws 128 bits from the system
_first_states: dict[int, tuple[object, object]] = {}  # by id; holds each generator, so that its id is not reused


class Untracked(Exception):
    """Some data cannot be hashed. The message names it and says why."""


def state_of(thing: Any, *, holds_code: bool) -> object:
    """A library object's data, as arrays and plain values. None if it has none that its `repr` leaves out."""
    kind = type(thing)
    bases = {f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in kind.__mro__}
    module = sys.modules.get(kind.__module__)
    if any(thing is member for member in list(getattr(module, "__dict__", {}).values())):
        return None  # the library's own, as its global generator is
    try:
        if bases & {"random.Random", "numpy.Generator", "numpy.RandomState", "numpy.BitGenerator", "torch.Generator"}:
            return _first_states.setdefault(id(thing), (thing, _generator_state(thing)))[1]
        if "torch.Tensor" in bases:
            return _tensor_state(thing)
        if "scipy._spbase" in bases or "scipy.spmatrix" in bases:  # without what SciPy has only cached
            return thing.shape, sorted((name, part) for name, part in vars(thing).items() if name[0] != "_")
        if "pandas.NDFrame" in bases:
            columns = thing.items() if thing.ndim == 2 else [(thing.name, thing)]
            return thing.index.to_numpy(), [(name, str(one.dtype), one.to_numpy()) for name, one in columns]
        package = kind.__module__.partition(".")[0]
        if package in sys.stdlib_module_names:
            return _standard_state(thing)
        if "warptune.Summarised" in bases:  # its `repr` shows only the first rows
            return _pickled_state(thing)
        if holds_code or package in _HOLD_NO_DATA or any(base.__name__ in _REPR_IS_WHOLE for base in kind.__mro__):
            return None
        return _pickled_state(thing)
    except Untracked:
        raise
    except Exception as error:
        raise Untracked(f"a {kind.__name__} of {kind.__module__}, whose content cannot be read ({error})") from None


def content_of(path: Path, code_file: str | None) -> str:
    """A hash of a file, or of a folder's files. Empty if there is nothing. `code_file` is the file that uses it."""
    try:
        mode = path.stat().st_mode if path.exists() else 0
        if stat.S_ISREG(mode):
            files = [] if path.suffix == ".log" else [path]
        elif stat.S_ISDIR(mode):
            _require_input_folder(path.resolve(), code_file)
            files = list(_files_in(path))
        else:
            return ""
        stats = [file.stat() for file in files]
        if sum(one.st_size for one in stats) > MAX_BYTES:
            raise Untracked(f"{path}, which is over {MAX_BYTES >> 20} MiB")
        hashes = [
            f"{file.relative_to(path)} {_file_hash(file.resolve(), one.st_size, one.st_mtime_ns, one.st_ctime_ns)}"
            for file, one in zip(files, stats, strict=True)
        ]
    except (OSError, ValueError) as error:
        raise Untracked(f"{path}, which cannot be read ({error})") from None
    return digest(*hashes) if hashes else ""


def refuse_text_paths(values: Iterable[object], code_file: str | None) -> None:
    """Most text is no path, so none is hashed as one. The first that plainly names a data file is reported."""
    folders = "", os.path.dirname(code_file or "")
    for text in (value for value in values if isinstance(value, str) and _DATA_FILE.fullmatch(value)):
        if any(os.path.isfile(os.path.join(folder, text)) for folder in folders):
            raise Untracked(f"{text}, whose path is text and not a pathlib.Path made outside the function")


def arrays_of(archive: Any) -> dict[str, object]:
    """The arrays in what `np.load` gives for an .npz file."""
    try:
        return dict(archive)
    except Exception as error:
        raise Untracked(f"{archive!r}, whose content cannot be read ({error})") from None


def _generator_state(generator: Any) -> object:
    """Callers keep the first state that they see, since each call of the spec's functions advances it."""
    if isinstance(generator, random.Random):
        return repr(generator.getstate())
    bits = getattr(generator, "bit_generator", getattr(generator, "_bit_generator", generator))
    entropy = getattr(getattr(bits, "seed_seq", None), "entropy", None)
    if isinstance(entropy, int) and entropy >> _UNSEEDED_BITS:
        raise Untracked(f"a NumPy generator that has no seed, or one of over {_UNSEEDED_BITS} bits")
    return bits.state if hasattr(bits, "state") else bits.get_state()


def _tensor_state(tensor: Any) -> object:
    torch, plain = sys.modules["torch"], tensor.detach().cpu()
    if plain.layout != torch.strided:
        sparse = plain.to_sparse().coalesce()
        return str(plain.layout), tuple(plain.shape), sparse.indices(), sparse.values()
    values = (plain.dequantize() if plain.is_quantized else plain).resolve_conj().resolve_neg().reshape(-1)
    dense = values.clone(memory_format=torch.contiguous_format) if values.stride() != (1,) else values
    place = tensor.stride(), tensor.storage_offset()
    return str(plain.dtype), tuple(plain.shape), place, dense.view(torch.uint8).numpy()


def _standard_state(thing: Any) -> object:
    if isinstance(thing, collections.deque | collections.UserList | ValuesView):
        return list(thing)
    if isinstance(thing, io.BytesIO | io.StringIO):
        return thing.getvalue()
    if isinstance(thing, memoryview | mmap.mmap):
        return digest(bytes(memoryview(thing)))
    if isinstance(thing, io.IOBase) and getattr(thing, "mode", "") in ("r", "rb"):
        name = getattr(thing, "name", None)
        return Path(name) if isinstance(name, str) and os.path.isfile(name) else None
    if isinstance(thing, types.GeneratorType) or type(thing).__module__ == "sqlite3":
        raise Untracked(f"a {type(thing).__name__}, whose content cannot be read without using it")
    return None


def _pickled_state(thing: Any) -> object:
    """The parts that `pickle` would write. Its bytes would depend on the hash seed, and on which parts are shared."""
    reduced = thing.__reduce_ex__(4)
    if isinstance(reduced, str):
        return None
    _, arguments, *rest = reduced
    parts = [part for part in arguments if part is not type(thing)]
    parts += [list(part) if isinstance(part, Iterator) else part for part in rest[:3] if part is not None]
    return parts or None


def _require_input_folder(folder: Path, code_file: str | None) -> None:
    """Refuses a folder whose files change for other reasons than a change of the input."""
    inside = [Path.cwd(), Path(tempfile.gettempdir()), *([Path(code_file)] if code_file else [])]
    if any(one.resolve().is_relative_to(folder) for one in inside):
        raise Untracked(f"the files in {folder}, which is a working folder; name each, as in FOLDER / 'x.npy'")
    if _is_output(folder):
        raise Untracked(f"the files in {folder}, which looks like a folder for output")


def _is_output(folder: Path) -> bool:
    cache = os.environ.get("WARPTUNE_CACHE_DIR")
    if _OUTPUT_FOLDER.fullmatch(folder.name) or (cache and Path(cache).resolve() == folder.resolve()):
        return True
    return any(map(_MARKS_OUTPUT.fullmatch, os.listdir(folder)))


def _files_in(folder: Path) -> Iterator[Path]:
    entries = 0
    for parent, folders, names in os.walk(folder, followlinks=True):
        entries += len(folders) + len(names)
        if entries > MAX_FILES:
            raise Untracked(f"{folder}, which holds over {MAX_FILES:,} files")
        folders[:] = sorted(name for name in folders if _may_be_input(name) and not _is_output(Path(parent, name)))
        yield from (file for name in sorted(names) if _may_be_input(name) and (file := Path(parent, name)).is_file())


def _may_be_input(name: str) -> bool:
    return not (name.startswith(".") or name.endswith(".log") or name == "__pycache__")


@functools.lru_cache(MAX_FILES)
def _file_hash(file: Path, *stamp: int) -> str:
    """Each solver's build asks again, so a file is read only when its size or times have changed."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
