import ctypes.util
import subprocess
import sys

import pytest

from warptune.tasks.runner.messages import PostMortem
from warptune.tasks.runner.watchdog import read_post_mortem

RANK = """
import ctypes, os, pathlib, resource, sys
from warptune.tasks.runner.watchdog import Watchdog
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
libc = ctypes.PyDLL(sys.argv[2])  # keeps the interpreter's lock, so that no Python handler could run
box = Watchdog(pathlib.Path(sys.argv[1]))
box.take_over_signals()
box.working_on(4)
box.start(7)
"""


def post_mortem(tmp_path, ending, killed=False):
    command = [sys.executable, "-c", RANK + ending, tmp_path / "box", ctypes.util.find_library("c")]
    assert subprocess.run(command, timeout=60, capture_output=True).stderr == b""
    death = read_post_mortem(tmp_path / "box", killed)
    assert list(tmp_path.iterdir()) == []
    return death


@pytest.mark.parametrize(
    ("ending", "status", "detail"),
    [
        ("box.arm(30, True); libc.strlen(None)", "crashed", "Segmentation fault"),
        ("box.arm(30, True); libc.exit(0)", "crashed", "exit()"),
        ("box.arm(0.05, True); libc.sleep(50)", "timeout", "after 0.05 s"),
        ("box.arm(0.05, False); libc.sleep(50)", "too_slow", "slower than the leader"),
        ("box.arm(0.1, True); box.disarm(); libc.usleep(200000); box.abandon('it strayed')", "crashed", "it strayed"),
    ],
)
def test_a_death_is_explained(tmp_path, ending, status, detail):
    death = post_mortem(tmp_path, ending)
    assert (death.problem, death.job, death.first, death.status) == (4, 7, True, status)
    assert detail in death.detail


def test_a_silent_rank_leaves_doubt(tmp_path):
    death = post_mortem(tmp_path, "box.start(8); os._exit(1)", killed=True)
    assert (death.job, death.first, death.doubtful) == (8, False, True)


def test_a_rank_that_left_no_files_blames_nobody(tmp_path):
    assert read_post_mortem(tmp_path / "box", killed=False) == PostMortem()
