"""docs/from-kernel-tuner.md: its script, its spec and its commands."""

import json
import re
import shutil
import sys
from importlib.util import find_spec

import pytest

from support.projects import ROOT
from warptune.tasks.core.values import as_key

EXAMPLE = ROOT / "examples" / "from_kernel_tuner"
PAGE = (ROOT / "docs" / "from-kernel-tuner.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.S | re.M)


def test_the_page_shows_the_files():
    assert blocks("python") == [(EXAMPLE / name).read_text() for name in ("script.py", "spec.py")]


@pytest.mark.skipif(not find_spec("kernel_tuner"), reason="needs kernel-tuner")
def test_script_and_spec_cover_the_same_configs_and_a_cache_comes_along(project):
    shutil.copytree(EXAMPLE, project.folder, dirs_exist_ok=True)
    project.run("script.py", command=[sys.executable])
    theirs = json.loads((project.folder / "cache.json").read_text())
    merge, _show, publish = (line.split()[1:] for block in blocks("sh") for line in block.splitlines())

    project.run(*merge)
    result = project.tune()
    project.run(*publish)

    names = theirs["tune_params_keys"]
    configs = sorted(as_key({name: entry[name] for name in names}) for entry in theirs["cache"].values())
    assert len(configs) == 6 and all(entry["time"] > 0 for entry in theirs["cache"].values())
    for checked in (False, True):
        assert sorted(t.config for t in project.trials() if (t.checked, t.status) == (checked, "ok")) == configs
    assert (result["measured"], result["reused"], [one["solver"] for one in result["selected"]]) == (6, 0, ["tiled"])
    ours = json.loads((project.folder / "ours.json").read_text())
    assert ours["cache"].keys() == theirs["cache"].keys()
    for name in ("device_name", "kernel_name", "problem_size", "tune_params_keys"):
        assert ours[name] == theirs[name]
