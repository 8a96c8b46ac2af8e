"""Runs first in each Python process of a program under `record` or `run`. That Python may be old, or lack warptune."""

import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


class _AfterTriton:
    """An import hook, which lets the usual ones find Triton, and acts once it has been loaded."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        finders = (one for one in sys.meta_path if name == "triton" and one is not self and hasattr(one, "find_spec"))
        spec: Any = next(filter(None, (one.find_spec(name, path, target) for one in finders)), None)
        if spec is not None and spec.origin:
            load = spec.loader.exec_module

            def exec_module(module: "Any") -> None:
                load(module)
                _on_triton_import()

            spec.loader.exec_module = exec_module
        return spec


def _program() -> "Any":
    """Imports the warptune that started the program, and none of the packages that lie beside it."""
    if "warptune" not in sys.modules:
        root = os.path.dirname(os.path.dirname(_HERE))
        spec: Any = importlib.util.spec_from_file_location("warptune", os.path.join(root, "__init__.py"))
        sys.modules["warptune"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["warptune"])
    return importlib.import_module("warptune.interception.program")


def _on_triton_import() -> None:
    if not _IS_SUPPORTED:
        sys.stderr.write("warptune: the program's Python is older than 3.11, so its kernels are left alone.\n")
    else:
        _program().on_triton_import()


def _run_the_hidden_one() -> None:
    """Runs the program's own sitecustomize, if it has one."""
    others = [path for path in sys.path if os.path.abspath(path) != _HERE]
    spec: Any = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.origin and not spec.origin.endswith(os.path.join("startup", "sitecustomize.py")):
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


_IS_SUPPORTED = sys.hexversion >= 0x030B0000
if __name__ == "sitecustomize":
    if "WARPTUNE_PROGRAM" in os.environ:
        sys.meta_path.insert(0, _AfterTriton())
        if _IS_SUPPORTED:
            _program().on_python_start()
    _run_the_hidden_one()
