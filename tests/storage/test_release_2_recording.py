"""A recording that the second release made, and the file that it published, stay current. Never write them again."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

from warptune.interception.kernels import Kernel, Launch
from warptune.interception.recording import Recorder
from warptune.interception.serving import Server
from warptune.storage.lookup.published import read_published
from warptune.tasks.builder.builds import make_build
from warptune.tasks.core.devices import Device
from warptune.tasks.core.values import Values
from warptune.tasks.recordings import folder
from warptune.tasks.spec.loading import load_spec
from warptune.tasks.triton import compiler

FOLDER = Path(__file__).with_name("release-2") / "triton"
STORED = json.loads((FOLDER / "tuned.json").read_text())
DEVICE = Device("interpreter", "Triton interpreter", "numpy", 1)


@pytest.fixture
def recording(tmp_path):
    return shutil.copytree(FOLDER / "recording", tmp_path / "recording")


@pytest.fixture(scope="module")
def launch():
    """Gives the program's launch at a size, as `record` and `run` see it."""
    program = runpy.run_path(str(FOLDER / "program.py"))
    kernel = Kernel(program["double"], program["double"], None)
    kernel.is_interpreted = True
    return lambda n, grid=None: Launch(kernel, program["arguments"](n), {"grid": grid or program["grid"](n)})


def record(place, launch):
    said = []
    Recorder(place, said.append).starting(launch, None)(launch.allowed[0])
    assert said == []


def build_of(place, monkeypatch):
    (operation,) = load_spec(place)
    monkeypatch.setattr(compiler, "toolchain", lambda: "triton 3.9.0")
    monkeypatch.setattr(compiler, "settings", tuple)
    return make_build(operation, operation.solvers[0], DEVICE).id


def test_it_loads_with_its_geometries_configs_and_data(recording):
    (operation,) = load_spec(recording)
    own, wider = operation.solvers
    g = Values(operation.shapes[0])
    arguments = operation.arguments(g, np.random.default_rng(0))
    started = own.launch(g, Values(own.configs[2]), arguments)

    assert list(operation.shapes) == [entry["geometry"] for entry in STORED["entries"]]
    assert list(operation.weights.values()) == [2, 1]
    assert list(own.configs) == [{"BLOCK": size, "num_stages": 3, "num_warps": 4} for size in (8, 16, 32)]
    assert len(wider.configs) == 3 * 4 + 2  # a step in each option, and two more blocks
    assert arguments["x"].tolist() == list(range(48))
    assert (started.grid, started.fills, started.named["EVEN"], started.named["by"]) == ([1], {"out": 0}, False, 0.5)


def test_the_same_source_has_the_same_id_and_finds_its_entries(recording, launch):
    (operation,) = load_spec(recording)
    server = Server(read_published(FOLDER / "tuned.json"), "double", STORED["entries"][0]["device"], None)

    assert launch(48).kernel.id == operation.kernel_id == STORED["operations"]["double"]["kernel"]
    assert [server.answer(launch(n)).match for n in (48, 64, 96)] == ["exact", "exact", "predicted"]
    assert {config.kwargs["BLOCK"] for config in server.candidates(launch(96))} == {8, 16}


def test_only_a_launch_with_no_entry_is_a_miss(launch):
    missed = []
    server = Server(
        read_published(FOLDER / "tuned.json"), "double", STORED["entries"][0]["device"], None, missed.append
    )
    for n in (48, 64, 96):
        server.starting(launch(n), None)

    assert missed == ["double"]


def test_results_stay_current_as_sizes_and_calls_are_added(recording, launch, monkeypatch):
    assert build_of(recording, monkeypatch) == STORED["entries"][0]["build"]
    for n in (48, 96):
        record(recording, launch(n))

    assert len(folder.launches_of(recording / "kernels" / "double")) == 3
    assert build_of(recording, monkeypatch) == STORED["entries"][0]["build"]


def test_an_edited_grid_is_recorded_and_makes_results_stale(recording, launch, monkeypatch):
    record(recording, launch(48, lambda meta: (-(-48 // meta["BLOCK"]),)))
    (operation,) = load_spec(recording)
    own = operation.solvers[0]

    assert own.launch(Values(operation.shapes[0]), Values(own.configs[2]), {}).grid == [2]
    assert build_of(recording, monkeypatch) != STORED["entries"][0]["build"]
