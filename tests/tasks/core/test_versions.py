import dataclasses
import re
import sys
import tomllib
import types
from unittest import mock

import pytest

from support.projects import ROOT
from warptune.tasks import doctor
from warptune.tasks.builder import compile
from warptune.tasks.builder.fingerprint import is_users_module
from warptune.tasks.compilers.jobs import Compiled
from warptune.tasks.core import versions
from warptune.tasks.core.devices import typical_gpu
from warptune.tasks.core.errors import SetupError, VersionWarning
from warptune.tasks.platforms.cuda import doctor as cuda_doctor
from warptune.tasks.platforms.cuda.compiler import nvrtc
from warptune.tasks.triton import compiler as triton


@pytest.fixture(autouse=True)
def nothing_admitted():
    yield
    for library in (versions.TRITON, versions.NVRTC):
        library.admitted.clear()


@pytest.fixture
def library():
    return dataclasses.replace(versions.TRITON, oldest="3.5", newest="3.9", admitted=set())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", ["3.5.0", "3.7.1+git1234", "3.9", "3.9.12rc1"])
def test_a_tested_version_needs_no_self_test(library, version):
    library.require(version, self_test := mock.Mock())
    assert not self_test.called


def test_a_newer_version_is_tested_and_warned_of_once(library):
    self_test = mock.Mock()
    with pytest.warns(VersionWarning, match="Triton 3.10.0 is newer than the tested 3.5 to 3.9") as caught:
        library.require("3.10.0", self_test), library.require("3.10.0", self_test)
    assert (len(caught), self_test.call_count) == (1, 1)


@pytest.mark.parametrize(
    ("version", "message"),
    [("3.4.9", "too old.*'triton>=3.5'"), ("4.0.0", r"self-test \(KeyError: 'gone'\).*'triton==3.9.\*'")],
)
def test_other_versions_are_refused_each_time(library, version, message):
    for _ in range(2):
        with pytest.raises(SetupError, match=f"cannot use Triton {version}: .*{message}"):
            library.require(version, lambda: {}["gone"])


def test_the_dependencies_and_ci_name_the_same_oldest_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = {
        *project["dependencies"],
        *(one for extra in project["optional-dependencies"].values() for one in extra),
    }
    for library in (versions.TRITON, versions.RAY, versions.NVRTC):
        assert f"{library.packages[0]}>={library.oldest}" in required
        assert re.search(rf"{library.packages[0]}=={library.oldest}\.", (ROOT / ".ci/versions").read_text())


@pytest.mark.slow
def test_doctor_says_whether_a_newer_triton_passed_and_a_pass_is_remembered(monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.99.0")
    with pytest.warns(VersionWarning):
        assert re.fullmatch("triton 3.99.0; newer .* passed the self-test", doctor._triton())

    versions.TRITON.admitted.clear()
    monkeypatch.setattr(triton, "self_test", mock.Mock(side_effect=SetupError("it differs")))
    with pytest.warns(VersionWarning):
        assert triton.toolchain() == "triton 3.99.0"
    monkeypatch.setattr("triton.__version__", "3.99.1")
    assert "3.99.1: it fails the self-test (it differs)" in doctor.examine("Triton", doctor._triton).detail


@pytest.mark.slow
def test_doctor_says_whether_a_newer_nvrtc_passed(monkeypatch):
    def examine():
        return doctor.examine("NVRTC", lambda: cuda_doctor._nvrtc([typical_gpu()]))

    older = dataclasses.replace(versions.NVRTC, oldest="11.0", newest="11.8", admitted=set())
    monkeypatch.setattr(nvrtc, "NVRTC", older)
    monkeypatch.setattr(cuda_doctor, "NVRTC", older)
    with monkeypatch.context() as patch:
        patch.setattr(compile, "compile_apart", mock.Mock(side_effect=[Compiled(b"one"), Compiled(b"other")]))
        assert "different binary each time" in examine().detail
    with pytest.warns(VersionWarning):
        assert examine().detail.endswith("passed the self-test")


def test_a_triton_that_was_built_from_source_is_a_library(monkeypatch, tmp_path):
    for name in ("triton.language.mine", "mine"):
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(__file__=str(tmp_path / "mine.py")))
    assert not is_users_module("triton.language.mine") and is_users_module("mine")
