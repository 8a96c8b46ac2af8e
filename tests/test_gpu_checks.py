"""How scripts/gpu-checks judges its parts. scripts/rehearse-gpu-checks runs the parts themselves."""

import math
import runpy
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from warptune.tasks.builtins.gemm import gemm
from warptune.tasks.core.fields import make_geometry

checks = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "gpu-checks")))
REPORT = "import sys; sys.path.append('benchmarks'); import targets; targets.report({}, '2 times', '3')"


def part(program, name="one", estimate_s=1, needs=()):
    return checks.Part(name, estimate_s, "", ["-c", program], needs)


def pytest_part(folder, source):
    (folder / "test_it.py").write_text(f"import time, pytest\npytestmark = pytest.mark.gpu\n{source}")
    return checks.Part("tests", 1, "", [*checks.PYTEST.split(), "--disable-plugin-autoload", str(folder)])


def run(folder, *parts, seconds=60):
    return checks.check_all(parts, seconds, folder), (folder / "summary.txt").read_text()


@pytest.mark.parametrize(
    ("given", "status", "ending"),
    [
        (part(REPORT.format(True)), 0, ": passed\nmet: 2 times; target: 3\n"),
        (part(REPORT.format(False)), 1, ": missed a target\nmissed: 2 times; target: 3\n"),
        (part("raise SystemExit(4)"), 1, ": failed (status 4)\n"),
        (part("", needs=("json", "no_such_package")), 3, ": not run (it needs no_such_package)\n"),
    ],
)
def test_verdicts(tmp_path, given, status, ending):
    found, summary = run(tmp_path, given)
    assert found == status and summary.endswith(ending)


def test_parts_go_on_after_a_failure_and_one_that_does_not_fit_is_left(tmp_path, capsys):
    status, summary = run(tmp_path, part("1 / 0"), part("", "long", 1000), part("print('x' * 3)", "last"))
    assert status == 1
    assert [line.split(": ")[1].split(" (")[0] for line in summary.splitlines()] == ["failed", "not run", "passed"]
    assert "ZeroDivisionError" in (log := (tmp_path / "log.txt").read_text()) and "xxx" in log
    assert "For another call: long\n" in capsys.readouterr().out


def test_tests_that_all_skip_are_no_pass(tmp_path):
    status, summary = run(tmp_path, pytest_part(tmp_path, "def test_one(): pytest.skip()"))
    assert status == 3 and "not run (1 skipped" in summary


@pytest.mark.slow
def test_a_part_that_is_cut_off_leaves_its_earlier_failures_in_the_log(tmp_path, request):
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # as a script's background job has it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    source = "def test_one(): assert 6 * 7 == 41\ndef test_two(): time.sleep(600)"
    status, summary = run(tmp_path, pytest_part(tmp_path, source), seconds=5)
    assert status == 1 and "cut off (1 failed" in summary
    assert "assert (6 * 7) == 41" in (tmp_path / "log.txt").read_text()


def test_the_flags_of_the_first_release_still_work(tmp_path, monkeypatch, capsys):
    (shapes := tmp_path / "shapes.csv").touch()
    monkeypatch.setattr("sys.argv", ["gpu-checks", "--gemm", str(shapes), "gemm", "--full", "--dry-run", "triton"])
    assert checks.main() == 0
    gemm_line, triton_line = capsys.readouterr().out.splitlines()
    assert f"--budget 100 --shapes={shapes}" in gemm_line and triton_line.endswith("against_triton.py")
    assert run(tmp_path, part(""), part("", "long", 10**6), seconds=math.inf)[0] == 0


def test_every_file_of_tests_that_need_a_gpu_is_in_one_part():
    parts = [*checks.all_parts(), *checks.amd_parts()]
    named = [word for one in parts for word in one.arguments if word.startswith("tests/")]
    expected = {str(path.relative_to(checks.ROOT)) for path in checks.ROOT.glob("tests/gpu/test_*.py")}
    assert len(named) == len(set(named)) and expected <= set(named)
    assert all((checks.ROOT / name).exists() for name in named)


@pytest.mark.parametrize(("scale", "is_right"), [(1, True), (1.01, False), (None, False)])
def test_a_published_kernel_is_judged_by_what_it_writes(monkeypatch, scale, is_right):
    monkeypatch.syspath_prepend(checks.ROOT / "benchmarks")
    import operations
    import retiming

    def kernel(out, a, b, **sizes):
        if scale:
            out[...] = scale * (b @ a)

    answer = SimpleNamespace(match="exact", solver="test", config={})
    table = SimpleNamespace(select=lambda _, **geometry: answer, kernel=lambda _, **geometry: kernel)
    geometry = make_geometry(gemm.fields, {"m": 5, "n": 3, "k": 7}, "gemm")
    _, fault = operations.call_published(retiming.Cpu(), table, gemm, geometry)
    assert (not fault) == is_right, fault
