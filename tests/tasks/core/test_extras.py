import sys

import pytest

from warptune.tasks.core.errors import install_hint


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """One with no pip, in a checkout whose path needs quoting."""
    monkeypatch.setitem(sys.modules, "pip", None)
    monkeypatch.setattr(sys, "prefix", str(tmp_path / ".venv"))
    monkeypatch.setattr(sys, "executable", "/my env/python")
    monkeypatch.setenv("PATH", "")
    return tmp_path


def test_pip_is_that_of_this_python(environment, monkeypatch):
    (environment / "pip.py").touch()
    monkeypatch.syspath_prepend(environment)
    monkeypatch.delitem(sys.modules, "pip")
    assert install_hint("cuda").endswith("run: '/my env/python' -m pip install 'warptune[cuda]'")


def test_without_pip_it_is_uv_wherever_scripts_run_put_it(environment):
    assert install_hint("cuda").endswith("run: uv pip install 'warptune[cuda]' --python '/my env/python'")
    uv = environment / ".tools/bin/uv"
    uv.parent.mkdir(parents=True)
    uv.touch()
    assert f"run: {uv} pip install" in install_hint("cuda")
