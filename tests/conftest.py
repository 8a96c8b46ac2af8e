"""What all tests share: their order, the marks of whole files, and the check of skips."""

import compileall
import os
import re
import signal
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import warptune

SLOW_FOLDERS = ("tests/end_to_end/", "tests/docs/test_examples.py")
EXTENDED = (  # minutes of real clusters, the manual's pages and kills, which .ci/run adds to the usual tests
    "tests/end_to_end/test_cluster.py",
    "tests/docs/test_examples.py::test_every_block",
    "tests/storage/db/test_durability.py",
)
SHARED = Path(__file__).parents[2] / "shared"
EXPECTED_SKIPS = (  # by their reasons, besides any of a test that is marked `gpu`
    "root can write anywhere",
    "needs two cores",
    "needs GCC",
    "needs nvcc",  # .ci/nvcc runs these
    *(() if "ROCM_PATH" in os.environ else ("needs hiprtc",)),  # .ci/hip runs these
    "one process cannot have both NVIDIA's driver and the stub",
    *(() if find_spec("torch") else ("could not import 'torch'",)),  # .ci/torch runs these
    *(() if "WARPTUNE_TEST_BUCKET" in os.environ else ("needs an S3 server",)),  # .ci/s3 runs these
    *(() if "WARPTUNE_TEST_OPENCL" in os.environ else ("needs pyopencl and PoCL",)),  # .ci/opencl runs these
    *(() if SHARED.exists() else (r"needs \.\./shared",)),
)


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail on a skip that tests/conftest.py does not list")


def pytest_configure(config):
    # A shell's background job ignores SIGINT, and so would the programs that the tests interrupt.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    # Hundreds of processes import the package. Under PYTHONDONTWRITEBYTECODE each would compile it anew.
    if "PYTEST_XDIST_WORKER" not in os.environ:
        compileall.compile_dir(Path(warptune.__file__).parent, quiet=2)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", False)  # so that pytest keeps its rewritten asserts
        return (yield)


@pytest.hookimpl(tryfirst=True)  # ahead of xdist and -m, which read the marks
def pytest_collection_modifyitems(items):
    """A file stays in one process, which makes its fixtures once. All that may time on a real GPU take turns."""
    for item in items:
        if item.nodeid.startswith(SLOW_FOLDERS + EXTENDED):
            item.add_marker(pytest.mark.slow)
        if item.nodeid.startswith(EXTENDED):
            item.add_marker(pytest.mark.extended)
        on_gpu = item.get_closest_marker("gpu") or item.nodeid.startswith("tests/docs/test_examples.py")
        item.add_marker(pytest.mark.xdist_group("gpu" if on_gpu else item.path.stem))
    items.sort(key=lambda item: not item.nodeid.startswith(SLOW_FOLDERS))  # short files last, so processes end together


def pytest_collection_finish():
    """Hypothesis draws on the constants of the imported modules. Even derandomised, it would vary with test order."""
    if providers := sys.modules.get("hypothesis.internal.conjecture.providers"):
        providers._get_local_constants = providers.Constants  # which makes an empty set


def _fail_unexpected_skip(report, node):
    if report.skipped and node.config.getoption("strict_skips") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not (node.get_closest_marker("gpu") or re.match("|".join(EXPECTED_SKIPS), reason)):
            report.outcome, report.longrepr = "failed", f"An unexpected skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _fail_unexpected_skip((yield), item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_unexpected_skip((yield), collector)


@pytest.fixture(autouse=True)
def own_binary_cache(tmp_path_factory, monkeypatch):
    """No test sees the user's cache, or another test's."""
    folder = tmp_path_factory.mktemp("binaries")
    monkeypatch.setenv("WARPTUNE_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(params=["stub", pytest.param("real", marks=pytest.mark.gpu)])
def any_gpu(request, monkeypatch):
    """Runs a test on the stub GPU, and on a real one. Says which."""
    from support import gpus, stub_gpu

    if request.param == "stub":
        stub_gpu.install(monkeypatch)
    elif gpus.WHY_NOT:
        pytest.skip(gpus.WHY_NOT)
    return request.param
