import inspect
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
