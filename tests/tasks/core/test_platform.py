"""Device ids, and that only a platform's package knows its kind."""

import ast
import re
import subprocess
import sys

import pytest

from support.projects import ROOT
from warptune.tasks.core.devices import Device, is_gpu, most_alike, parse_device
from warptune.tasks.core.platform import UNKNOWN

H100, EPYC, MI250 = "H100 (sm_90, 132 SMs)", "EPYC (Rome) (x86_64-23-49, 64 cores)", "gfx90a68 (gfx90a, 104 CUs)"
KIND = re.compile(r"^(cuda|cpu|hip|opencl|interpreter)$|(CUDA|HIP)_VISIBLE_DEVICES|^\W*(SMs|cores)\)|^sm_$")
MAY_NAME_KINDS = {
    "tasks/core/platform.py": ["cpu", "cuda", "hip", "interpreter", "opencl"],  # the registry
    "tasks/spec/solvers/compiled.py": ["cpu"],  # wt.C, wt.Cuda and wt.OpenCL declare theirs
    "tasks/spec/solvers/launched.py": ["cuda", "opencl"],
    "tasks/core/host.py": ["cpu", "cpu"],  # a folder of /sys, and a cgroup's controller
    "api/dispatch/stopwatches.py": ["cpu"],  # a timer
    "cli/commands/specs.py": ["cuda", "opencl"],  # languages
}


def test_only_a_platforms_package_names_its_kind():
    named = {}
    for folder in ("api", "cli", "orchestrator", "storage", "tasks"):
        for path in (ROOT / folder).rglob("*.py"):
            name = path.relative_to(ROOT).as_posix()
            if not name.startswith(("tasks/platforms/", "tasks/builtins/")):
                texts = (node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant))
                if found := sorted(text for text in texts if isinstance(text, str) and KIND.search(text)):
                    named[name] = found

    assert named == MAY_NAME_KINDS, "ask the device's platform instead"


@pytest.mark.parametrize(
    ("id", "device"),
    [
        (H100, Device("cuda", "H100", "sm_90", 132)),
        (EPYC, Device("cpu", "EPYC (Rome)", "x86_64-23-49", 64)),
        (MI250, Device("hip", "gfx90a68", "gfx90a", 104)),
        ("Gaudi (g3, 64 TPCs)", Device(UNKNOWN, "Gaudi", "g3", 64)),
        ("Tesla V100 (16 GB)", Device("cuda", "Tesla V100 (16 GB)", "sm_90", 132)),
    ],
)
def test_ids_of_ours_and_of_other_tools_are_parsed(id, device):
    assert parse_device(id) == device
    assert is_gpu(id) == (id != EPYC)


def test_a_device_is_most_like_one_of_its_kind_and_then_like_any_gpu():
    assert most_alike([EPYC, MI250, H100], ["A100 (sm_80, 108 SMs)"]) == [H100]
    assert most_alike([EPYC, H100], [MI250]) == [H100]
    assert most_alike([MI250, H100], [EPYC]) == []


def test_a_file_of_our_own_kinds_needs_neither_entry_points_nor_arrays():
    code = (
        "import sys, warptune.table;"
        f"file = warptune.table.read_published({str(ROOT / 'tests/storage/format-1/tree.json')!r});"
        "[file.devices_for(operation, None) for operation in file.operations];"
        "print(sorted({'importlib.metadata', 'numpy'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
