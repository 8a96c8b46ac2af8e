import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "benchmarks" / "durability.py"


@pytest.mark.slow
def test_kills_crowds_and_damage_lose_nothing_in_silence():
    command = [sys.executable, SCRIPT, "--kills", "8", "--writers", "8", "--runs", "1", "--faults", "30", "--seed", "1"]

    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert [line.split()[:2] for line in done.stdout.splitlines()[:3]] == [
        ["8", "kills"],
        ["8", "writers"],
        ["30", "flips"],
    ]
