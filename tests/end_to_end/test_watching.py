"""Real runs, followed and stopped from other processes."""

import json
import os
import shlex
import signal
import subprocess
import time

import pexpect
import psutil
import pyte
import pytest

from support.projects import COMMAND, alive, descendants, finish, identities, notes_of, wait_until
from warptune.orchestrator.monitoring.liveness import LivenessTracker
from warptune.orchestrator.monitoring.status import forget

LONG = ("tune", "spec.py", "--strategy", "exhaustive")


def in_terminal(project, *command):
    env = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")} | {"TERM": "xterm"}
    return pexpect.spawn(command[0], list(command[1:]), cwd=project.folder, env=env, dimensions=(24, 80), timeout=120)


def states(project):
    return [run["state"] for run in project.json("show", "--runs")]


def test_watch_follows_a_run_to_its_end_and_show_lists_it(project):
    process = project.with_naps(geometries=2, steps=15).start(*LONG, "--json")
    wait_until(lambda: list(project.folder.glob("perfdb/live/*.json")))
    out, err = project.run("watch")
    result = json.loads(finish(process)[0])

    assert "finished after" in out and "30 measured" in out and f"perfdb@{result['snapshot']}" in out
    assert f":{process.pid} [" in err and "\x1b" not in err
    assert not list(project.folder.glob("perfdb/live/*"))
    (run,) = project.json("show", "--runs")
    assert (run["state"], run["operations"], run["snapshot"]) == ("finished", ["nap"], result["snapshot"])
    assert run["ranks"] == result["ranks"] and run["ranks"][0]["sections"]["timing"] > 0
    assert run["global"].keys() == result["global"].keys()
    assert f"snapshot {result['snapshot']}" in " ".join(project.run("show", "--runs")[0].split())
    assert project.run("stop")[0] == "Nothing is running in perfdb.\n"

    again = project.json(*LONG, "--detach")
    assert (again["running"], again["log"]) == (False, None)


def test_a_detached_run_outlives_its_terminal_and_stops_on_request(project):
    project.with_naps(geometries=40, steps=200)
    shell = in_terminal(project, "bash", "--norc", "-i")
    shell.sendline(shlex.join([*COMMAND, *LONG, "--detach"]))
    shell.expect(r"as process (\d+)\.\s+Log: +(\S+)\s+Watch: .* watch perfdb\s+Stop: .* stop perfdb")
    driver, log = psutil.Process(int(shell.match[1])), project.folder / shell.match[2].decode()
    try:
        shell.close(force=True)
        saved = len(project.trials())
        wait_until(lambda: len(project.trials()) > saved + 5)
        family = [driver, *descendants(driver)]
        (run,) = project.json("watch")["runs"]
        assert (run["state"], run["pid"], run["progress"]["planned"]) == ("running", driver.pid, 8000)

        watcher, screen = in_terminal(project, *COMMAND, "watch"), pyte.Screen(80, 24)
        watcher.expect("geometries done")
        pyte.ByteStream(screen).feed(watcher.before)
        assert f"process {driver.pid}" in screen.display[0] and "/8,000 trials" in screen.display[1]

        out, _ = project.run("stop")
        assert "was interrupted" in out and f"{len(project.trials()):,} measured" in out
        watcher.expect("was interrupted")
        watcher.expect(pexpect.EOF)
        assert watcher.wait() == 0
        wait_until(lambda: not alive(family), 20)
        assert "To resume" in log.read_text()
    finally:
        for process in alive([driver]):
            process.kill()


def test_of_two_runs_the_killed_one_is_dead_and_the_other_can_be_stopped(project):
    project.with_naps(geometries=40, steps=200)
    victim = project.start(*LONG, "--shape", "id=99,ms=100")
    detached = project.json(*LONG, "--detach")  # returns, so the run holds none of its pipes
    driver = psutil.Process(detached["pid"])
    try:
        wait_until(lambda: states(project) == ["running"] * 2)
        watcher = project.start("watch")
        unseen = {victim.pid, driver.pid}
        while unseen:
            unseen.discard(int(watcher.stderr.readline().split()[2].rpartition(":")[2]))
        victim.send_signal(signal.SIGKILL)
        victim.communicate()
        assert sorted(states(project)) == ["dead", "running"]
        for liveness in LivenessTracker(project.folder / "perfdb").look():
            if liveness.status.pid == victim.pid:
                forget(liveness.path)  # as the other run does every few seconds

        assert [run["state"] for run in project.json("stop")["runs"]] == ["interrupted"]
        out, _ = finish(watcher, 1)
        assert " died after " in out and " was interrupted after " in out
    finally:
        victim.kill()
        for process in alive([driver]):
            process.kill()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--shape", "colour=1"], "colour"), (["--dry-run"], "--detach"), (["--db", "spec.py"], "is a file")],
)
def test_detach_refuses_bad_input_in_the_foreground(project, arguments, message):
    out, err = project.with_naps(1, 2).run(*LONG, "--detach", "--json", *arguments, status=2)
    assert out == "" and err.startswith("error: ") and message in err
    assert not (project.folder / "perfdb").exists()


@pytest.fixture
def small_disk(project):
    """A 2 MB tmpfs that goes with its holder. Gives a path to it, and a command line that sees it as `disk`."""
    (project.folder / "disk").mkdir()
    script = "mount -t tmpfs -o size=2m tmpfs disk && echo mounted && cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(f"exec unshare -rm sh -c '{script}'", shell=True, cwd=project.folder, **pipes) as holder:
        if (answer := holder.stdout.readline()) != b"mounted\n":
            pytest.skip(f"cannot mount a tmpfs here: {answer.decode().strip()}")
        enter = ["nsenter", "-t", str(holder.pid), "-U", "-m", "-w", "--preserve-credentials"]
        yield project.folder.joinpath(f"/proc/{holder.pid}/cwd/disk"), [*enter, *COMMAND]


def test_a_full_disk_stops_the_run_with_one_message_and_a_whole_db(project, small_disk):
    disk, command = small_disk
    project.with_naps(geometries=2, steps=100)
    process = project.start(*LONG, "--db", "disk/db", command=command)
    wait_until(lambda: process.poll() is not None or project.trials(disk / "db"))
    family = descendants(process)
    with (disk / "ballast").open("wb", buffering=0) as ballast:
        while process.poll() is None:
            with pytest.raises(OSError, match="No space"):
                while True:
                    ballast.write(bytes(4096))
            time.sleep(0.05)
    out, err = finish(process, 2)

    assert out == "" and err.count("error: ") == 1 and "no space left on device" in err.splitlines()[-1]
    assert family and not alive(family)
    assert not list(disk.rglob("*.tmp"))
    saved = len(project.trials(disk / "db"))

    (disk / "ballast").unlink()
    out, err = project.run(*LONG, "--db", "disk/db", "--json", command=command)
    assert (json.loads(out)["reused"], notes_of(json.loads(out))) == (saved, [])
    assert len(set(identities(project.trials(disk / "db")))) == len(project.trials(disk / "db")) == 200
    assert not list(disk.glob("db/live/*"))
