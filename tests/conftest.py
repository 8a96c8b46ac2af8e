"""Tests run in two lanes: one for those that measure time, and one, at the lowest priority, for all others."""

import os

import pytest

MEASURING = (
    "tests/end_to_end/",
    "tests/docs/",
    "tests/gpu/",
    "tests/api/test_dispatch",
    "tests/orchestrator/monitoring/test_live_status.py",
    "tests/storage/db/test_writer.py",
    "tests/tasks/runner/test_runner.py",
    "tests/tasks/runner/test_watchdog.py",
    "tests/tasks/programs/test_programs.py",
)


def measures_time(item):
    return item.nodeid.startswith(MEASURING) or item.get_closest_marker("gpu")


@pytest.hookimpl(tryfirst=True)  # ahead of xdist, which reads the marks
def pytest_collection_modifyitems(items):
    for item in filter(measures_time, items):
        item.add_marker(pytest.mark.xdist_group("measuring"))


def pytest_runtest_setup(item):
    # There is no way back, but xdist hands out the largest group first.
    if "PYTEST_XDIST_WORKER" in os.environ and not measures_time(item):
        os.nice(19)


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
