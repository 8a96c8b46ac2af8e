"""The manual's `cron.sh`, around stand-ins for a night. test_examples.py runs the real `nightly.sh`."""

import fcntl
import subprocess

import pytest

from support.manual import blocks
from support.projects import ROOT


def as_cron_would(folder, night):
    (script,) = (block.code for block in blocks(ROOT / "docs/nightly.md") if block.argument == "cron.sh")
    (folder / "cron.sh").write_text(script)
    (folder / "nightly.sh").write_text(night)
    done = subprocess.run(["/bin/sh", folder / "cron.sh"], env={"PATH": "/usr/bin:/bin"}, cwd="/", capture_output=True)
    return done.returncode, (done.stdout + done.stderr).decode()


@pytest.mark.parametrize(
    ("line", "status", "is_mailed"),
    [
        ("Published 3 configs", 0, False),
        ("1,200 wrong_result in scale, solver tiled", 0, True),
        ("warning: held back", 0, True),
        ("failed: tuned.json was left as it is.", 1, True),
    ],
)
def test_only_trouble_is_mailed(tmp_path, line, status, is_mailed):
    ended, mail = as_cron_would(tmp_path, f"echo '{line}' >&2; exit {status}")

    assert (ended, line in mail, bool(mail)) == (status, is_mailed, is_mailed)


def test_a_night_that_overlaps_says_so_and_leaves_the_log(tmp_path):
    as_cron_would(tmp_path, "echo first")
    with (tmp_path / "nightly.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        status, mail = as_cron_would(tmp_path, "echo second")

    assert (status, "still running" in mail) == (1, True)
    assert [log.read_text() for log in tmp_path.glob("*.log")] == ["first\n"]
