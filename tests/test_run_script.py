"""Which CUDA `scripts/run` asks uv for."""

import os
import shutil
import subprocess

import pytest

from support.projects import ROOT


def uv_calls(folder, gpus, command="true", has=None):
    (folder / "scripts").mkdir()
    shutil.copy(ROOT / "scripts/run", folder / "scripts")
    tools = folder / ".venv/bin"
    tools.mkdir(parents=True)
    (folder / f".venv/lib/python3.11/site-packages/cupy_{has}-14.2.0.dist-info").mkdir(parents=True)
    smi = f"printf '{gpus}'" if gpus else "echo 'NVIDIA-SMI has failed'; exit 9"
    for name, code in {"nvidia-smi": smi, "uv": 'echo "$@"', "warptune": ""}.items():
        (tools / name).write_text(f"#!/bin/sh\n{code}\n")
        (tools / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tools}:{os.environ['PATH']}"}
    return subprocess.check_output([folder / "scripts/run", command], env=environment, text=True)


@pytest.mark.parametrize(
    ("gpus", "command", "has", "wanted"),
    [
        ("580.65.06, 9.0\n", "true", None, ["cuda"]),
        ("610.2, 12.0\n", "warptune", "cuda13x", ["cuda"]),
        ("570.133.20, 9.0\n", "true", None, ["cuda12"]),
        ("580.65.06, 7.0\n580.65.06, 9.0\n", "warptune", None, ["cuda12"]),
        ("", "true", None, ["no-gpu"]),
        ("", "true", "cuda12x", ["cuda12"]),
        ("", "warptune", None, []),
    ],
)
def test_it_goes_by_the_driver_and_the_oldest_gpu(tmp_path, gpus, command, has, wanted):
    words = uv_calls(tmp_path, gpus, command, has).split()
    assert [word for word in words if word in ("cuda", "cuda12", "no-gpu", "uninstall")] == wanted


def test_after_a_drivers_upgrade_the_other_cupy_goes_first(tmp_path):
    uninstall, sync = uv_calls(tmp_path, "580.65.06, 9.0\n", has="cuda12x").splitlines()
    assert "uninstall" in uninstall and "cupy-cuda12x" in uninstall and "--extra cuda " in sync
