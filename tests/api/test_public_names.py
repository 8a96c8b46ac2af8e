import ast
import inspect
import pkgutil
import subprocess
import sys

import pytest

import warptune as wt

SHARED = {"operation", "db", "timeout", "device", "ranks", "cores", "address", "cold", "observer", "raise_on_interrupt"}
TUNE_ONLY = {"shapes", "solvers", "strategy", "objective", "budget", "time", "shard", "seed", "retune", "cooldown"}


def test_kernels_needs_only_a_plain_import():
    subprocess.run([sys.executable, "-c", "import warptune; warptune.kernels.bind"], check=True)


def test_every_exported_name_resolves():
    assert [name for name in wt.__all__ if getattr(wt, name).__name__ != name] == ["Hip"]
    assert wt.Hip is wt.Cuda


def test_the_released_keywords_are_in_the_signatures():
    assert inspect.signature(wt.bench).parameters.keys() >= SHARED
    assert inspect.signature(wt.tune).parameters.keys() >= SHARED | TUNE_ONLY | {"compile_only", "archs", "dry_run"}


@pytest.mark.parametrize(("function", "keyword"), [("tune", "time_s"), ("tune", "bench"), ("bench", "budget")])
def test_an_unknown_keyword_is_a_type_error(function, keyword):
    with pytest.raises(TypeError, match=keyword):
        getattr(wt, function)("gemm", **{keyword: 1})


def test_a_star_import_leaves_the_built_in_open():
    assert "open" not in wt.__all__
    assert "open" in dir(wt)


def test_no_submodule_has_the_name_of_an_export():
    """Importing it would put the module in the function's place."""
    assert {module.name for module in pkgutil.iter_modules(wt.__path__)} & set(dir(wt)) == {"kernels"}


def test_type_checkers_see_every_export():
    block = next(node for node in ast.parse(inspect.getsource(wt)).body if isinstance(node, ast.If))

    assert {name.asname for line in block.body for name in line.names} == set(dir(wt)) - {"__version__"}
