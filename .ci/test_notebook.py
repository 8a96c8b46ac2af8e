"""What a notebook's user sees, in a real Jupyter kernel on loopback."""

import base64
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import nbformat
import psutil
import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

from support.projects import ROOT, SLEEPY_SPEC, Project, wait_until
from support.ray_cluster import RayCluster
from warptune.tasks.core.formatting import count

EXAMPLE = ROOT / "examples/notebook/matmul.ipynb"


class Notebook(NotebookClient):
    updates = 0

    def run(self, source):
        """Runs a new cell, and gives its outputs as they would be saved."""
        self.nb.cells.append(cell := nbformat.v4.new_code_cell(source))
        self.execute_cell(cell, len(self.nb.cells) - 1)
        return cell.outputs

    def process_message(self, message, cell, index):
        self.updates += message["msg_type"] == "update_display_data"
        return super().process_message(message, cell, index)


@pytest.fixture
def start(tmp_path, monkeypatch, capfd):
    """Starts a kernel in `tmp_path`. Nothing may reach its process's own streams, which are Jupyter's log."""

    @contextmanager
    def started(**environment):
        monkeypatch.delenv("PYTEST_CURRENT_TEST")  # with it, ipykernel would not show what C code prints
        folders = {name: str(tmp_path / name) for name in ("WARPTUNE_CACHE_DIR", "IPYTHONDIR")}
        for name, value in (folders | environment).items():
            monkeypatch.setenv(name, value)
        manager = KernelManager(ip="127.0.0.1", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
        manager.client_class = "jupyter_client.asynchronous.AsyncKernelClient"
        notebook = Notebook(nbformat.v4.new_notebook(), manager, allow_errors=True, timeout=200)
        with notebook.setup_kernel(cwd=tmp_path, cleanup_kc=True):
            capfd.readouterr()
            yield notebook
            assert capfd.readouterr() == ("", "")

    return started


def kinds(outputs):
    """What was printed or raised, and otherwise each output's type."""
    return [output.get("text") or output.get("evalue") or output.output_type for output in outputs]


def text(output):
    return output.data["text/plain"]


def test_the_example_tunes_plots_publishes_and_calls(start):
    cells = [cell for cell in nbformat.read(EXAMPLE, 4).cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells), "store it without outputs"
    with start() as notebook:
        shown = {cell.id: notebook.run(cell.source) for cell in cells}
        again = notebook.run('wt.tune(matmul, shapes=["n=64"], strategy="exhaustive").measured')
        (error,) = notebook.run('wt.tune(matmul, solvers="typo", shapes="n=64")')

    expected = {"source": ["Writing matmul.c\n"], "tune": ["display_data", "execute_result"], "plot": ["display_data"]}
    for name, outputs in shown.items():
        assert kinds(outputs) == expected.get(name, ["execute_result"]), name
    dashboard, result = shown["tune"]
    assert re.search(r"^finished .* 100%  24/24 trials(?s:.*)^n=256 +done .* tiled ROWS=", text(dashboard), re.M)
    assert dashboard.data["text/html"].startswith("<pre") and notebook.updates >= 3
    assert text(result).startswith("TuneResult: finished")
    assert base64.b64decode(shown["plot"][0].data["image/png"]).startswith(b"\x89PNG")
    for name in ("operation", "tune", "load", "predict"):
        assert "<td" in shown[name][-1].data["text/html"], name
    assert text(shown["publish"][0]).startswith("Published 2 configs")
    assert text(shown["call"][0]) == "True"
    assert "match='predicted'" in text(shown["predict"][0])
    assert ": 0 measured, 12 reused" in text(again[0]) and text(again[1]) == "0"
    place, message, note = error.traceback
    assert "--solver is solvers=" in note
    assert 'solvers="typo"' in place and message.startswith("OptionError: --solver: there is no solver 'typo'")
    assert not re.search(r"\bray\b", " ".join(text(one) for one in (dashboard, result, *again)), re.I)


def test_an_interrupt_saves_and_the_same_kernel_goes_on(start, tmp_path):
    project = Project(tmp_path)
    with start() as notebook, ThreadPoolExecutor() as pool:
        notebook.run(SLEEPY_SPEC.replace("GEOMETRIES", "1").replace("STEPS", "10_000"))
        pool.submit(lambda: (wait_until(project.trials), notebook.km.interrupt_kernel()))
        outputs = notebook.run("wt.tune(nap_op, strategy='exhaustive')")
        saved = len(project.trials())
        assert psutil.Process(notebook.km.provisioner.pid).children() == []
        resumed = notebook.run(f"r = wt.tune(nap_op, budget={saved + 2}, progress=False); r.reused, r.measured")

    assert kinds(outputs) == [
        "display_data",
        f"saved {count(saved, 'new trial')} in perfdb. The same call resumes the run.",
    ]
    dashboard, error = outputs
    assert f"{saved} measured" in text(dashboard) and "\nInterrupted after" in text(dashboard)
    assert error.ename == "KeyboardInterrupt"
    assert list(map(text, resumed)) == [f"({saved}, 2)"]


def test_a_joined_ray_says_nothing_of_workers_that_print_and_die(start):
    spec = SLEEPY_SPEC.replace("GEOMETRIES", "1").replace("STEPS", "3")
    noisy = "    print('loud'); os.write(2, b'loud')\n    if c.step == 2: os.abort()\n    time.sleep("
    with closing(RayCluster()) as cluster, start(**cluster.environment) as notebook:
        cluster.add_node(cpus=2)
        notebook.run(spec.replace("    time.sleep(", noisy))
        outputs = notebook.run(f"wt.tune(nap_op, address={cluster.address!r}, ranks=1)")

    assert kinds(outputs) == ["display_data", "execute_result"]
    assert "1 crashed" in text(outputs[0]) and "1 failed trial in .failures" in text(outputs[1])
