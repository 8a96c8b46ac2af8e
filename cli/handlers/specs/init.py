"""Runs `init`."""

import importlib.machinery
import importlib.util
import os
import re
import sys
from pathlib import Path
from string import Template

from warptune.cli.terminal.output import Output, warn
from warptune.cli.terminal.text import as_argument, command
from warptune.storage.fileio import reason
from warptune.tasks.core.errors import OptionError, install_hint
from warptune.tasks.core.text import local_path

_TEMPLATES = Path(__file__).parents[2] / "templates"
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,99}")


def run(given: str, language: str, *, as_json: bool) -> None:
    output, base = Output(as_json), local_path(given.removesuffix(".py"))
    _require_usable(base.name, given)
    texts = {
        base.with_suffix(template.suffixes[0]): Template(template.read_text()).substitute(name=base.name)
        for template in sorted(_TEMPLATES.glob(f"{language}.*.in"), reverse=True)
    }
    _write(texts)
    if language == "triton" and importlib.util.find_spec("triton") is None:
        warn(f"note: it needs Triton, which is not installed. {install_hint('triton')}")
    spec, files = f"{base}.py", list(map(str, texts))
    lines = [f"Wrote {' and '.join(files)}.", f"Next: {command('tune', as_argument(spec))}"]
    output.result({"operation": base.name, "spec": spec, "files": files}, lines)


def _require_usable(name: str, given: str) -> None:
    if not _NAME.fullmatch(name):
        raise OptionError(f"{given!r} cannot name an operation. Use letters, digits and underscores, as in my_kernel.")
    libraries = [folder for folder in sys.path if folder not in ("", os.getcwd())]
    is_taken = name in (*sys.stdlib_module_names, "warptune", "cupy", "triton", "torch")
    if is_taken or importlib.machinery.PathFinder.find_spec(name, libraries):
        raise OptionError(f"{name}.py would hide the Python module {name} from programs beside it. Try my_{name}.")


def _write(texts: dict[Path, str]) -> None:
    """Writes all the files or none, and overwrites nothing."""
    written: list[Path] = []
    for path, text in texts.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x") as file:
                written.append(path)
                file.write(text)
        except OSError as error:
            for own in written:
                own.unlink()
            raise OptionError(f"cannot write {path}: {reason(error)}. Choose another name or folder.") from None
