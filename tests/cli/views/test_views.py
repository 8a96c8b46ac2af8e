import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pexpect
import pyte
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warptune.cli.handlers.measuring.tune import exit_status
from warptune.cli.terminal import text
from warptune.cli.terminal.layout import width_of, wrap
from warptune.cli.views import dashboard, entries, summary
from warptune.orchestrator.model.results import PlanLine, TuneResult, Unsolved
from warptune.tasks.core import formatting

SCRIPT = str(Path(__file__).with_name("staged_run.py"))
staged = SimpleNamespace(**runpy.run_path(SCRIPT))


def summary_of(result, *, whole=False):
    return "\n".join(summary.summary(result, 80, profile=True, whole=whole))


def with_entry(winner, **changes):
    return replace(winner, entry=replace(winner.entry, **changes))


class Terminal:
    def __init__(self, *arguments, encoding):
        env = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        env |= {"TERM": "xterm", "PYTHONIOENCODING": encoding}
        self.child = pexpect.spawn(sys.executable, [SCRIPT, *arguments], dimensions=(24, 80), env=env, echo=False)
        self.screen = pyte.HistoryScreen(80, 24, history=5000)
        self.stream = pyte.ByteStream(self.screen)

    def wait_for(self, pattern):
        self.child.expect(pattern, timeout=60)
        self.stream.feed(self.child.before + (b"" if pattern is pexpect.EOF else self.child.after))
        return "\n".join(line.rstrip() for line in self.screen.display)

    def scrolled_off(self):
        return "\n".join("".join(line[x].data for x in range(80)).rstrip() for line in self.screen.history.top)


@pytest.mark.parametrize(("encoding", "bar"), [("utf-8", "█░"), ("ascii", "#.")])
@pytest.mark.slow
def test_the_dashboard_of_a_huge_run_redraws_in_place_at_80x24(encoding, bar):
    terminal = Terminal("256", "5000", encoding=encoding)
    terminal.wait_for("note: ")
    for tick in (1, 2, 3):
        terminal.child.sendline()
        shown = terminal.wait_for(rf"50,00{tick}/200,000(?s:.*)geometries done")
    assert terminal.scrolled_off() == ""
    assert shown.startswith("note: skipped [bold]x[/] :smile: \\x1b[2J\\x9b\\u202e ")
    assert shown.count("tuning") == 1
    for expected in (bar, "50,003/200,000 trials", "1:06:37 left", "1,234/s", "12.5/s", "1,000 compile_error"):
        assert expected in shown
    assert re.search(r"\n 200 +node-025 .* restarting\n", shown)
    assert "all 256: 255 working, 1 restarting" in shown
    assert re.search(r"m=1024,n=700,k=2048 +10/40 +12.5 us +2.00x +tiled", shown)

    terminal.child.sendeof()
    last = terminal.wait_for(pexpect.EOF)
    assert terminal.child.wait() == 0
    assert "left" not in terminal.scrolled_off()
    assert "... and 4,900 more" in terminal.scrolled_off()
    assert "publish 'my db' -o tuned.json" in last.replace("\n", "")
    assert not terminal.screen.cursor.hidden


def test_without_a_terminal_progress_is_a_few_plain_lines():
    command = [sys.executable, SCRIPT, "2", "3", "finished", "--json"]
    done = subprocess.run(command, input=b"\n" * 20, capture_output=True, env=os.environ | {"FORCE_COLOR": "1"})
    assert (done.returncode, json.loads(done.stdout)["measured"]) == (0, 120)
    assert b"\x1b" not in done.stderr
    assert re.findall(rb"\[(1:\d\d)\] tuning: \d+/120 trials", done.stderr) == [b"1:00", b"1:06", b"1:13"]


@pytest.mark.parametrize(("state", "label", "status"), [("interrupted", "Interrupted", 130), ("partial", "Partial", 0)])
def test_an_unfinished_run_says_how_to_resume(state, label, status):
    command = [sys.executable, SCRIPT, "1", "1", state, "--retune", "--shape", "m=1..8*2", "it's"]
    done = subprocess.run(command, input="", capture_output=True, encoding="utf-8")
    assert (done.returncode, f"\n{label}" in done.stdout) == (status, True)
    saved, resume = done.stderr.splitlines()[-2:]
    assert saved.startswith("Saved 120 new trials in my db")
    assert shlex.split(resume)[1:] == [word for word in command[2:] if word != "--retune" or state == "interrupted"]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.integers(0, 12), st.integers(0, 30), st.integers(1, 200), st.integers(0, 50))
def test_the_dashboard_fits_any_terminal(ranks, geometries, width, height):
    lines = dashboard.screen(staged.progress(ranks, geometries, 0), width, height)
    assert len(lines) <= height
    assert all(line.isprintable() and width_of(line) <= width for line in lines)


def test_the_summary_fits_80_columns_and_keeps_configs_whole_when_piped():
    result = staged.result(9, 3, "finished")
    wide = replace(result.winners[0], geometry="m=1024000,n=700000,k=2048,a_t=true,b_t=true,batch=16")
    for winners in (result.winners, (wide, *result.winners)):
        shown = summary_of(replace(result, winners=winners))
        assert all(line.isprintable() and width_of(line) <= 80 for line in shown.splitlines())
        assert re.search(r"1.25 ms +2.00x \(1.95-2.05\) +0.80x +31,234 +1,234 +125\n", shown)
        assert re.sub(r"\s", "", shown).count(staged.BEST.replace(" ", "")) == len(winners) + 1
    assert summary_of(result, whole=True).count(staged.BEST) == 4
    for expected in (
        "tied with 1 other config",
        "3 crashed in gemm, solver tiled",
        "node-001: NVIDIA",
        "Over 20% of the time: timing (55%), compile (25%).",
        "120 measured, 7 reused, 321 compiled",
    ):
        assert expected in shown


def test_means_are_geometric_and_say_what_they_cover():
    tuned = replace(with_entry(staged.winner(0), time_us=1, default_time_us=8), tuned_us=1, baselines_us={"blas": 4})
    library = with_entry(tuned, solver="blas", config={}, time_us=1, default_time_us=2)
    library = replace(library, tuned_us=2, baselines_us={"blas": 1, "naive": 10})
    shown = summary_of(TuneResult(winners=(tuned, library)))
    assert re.search(r"vs default +vs blas +vs naive\nselected +4.00x +2.00x +10.0x \(of 1\)\n", shown)
    assert re.search(r"best tuned config +2.83x +1.41x +5.00x \(of 1\)\n", shown)
    assert "blas; 10.0x vs naive; best tuned config 2.00 us" in shown


@pytest.mark.parametrize(
    ("default_us", "interval", "expected"),
    [
        (2500, (1.9, 2.1), "2.00x (1.90-2.10)"),
        (1260, (0.98, 1.03), "tie (0.98-1.03)"),
        (1250, (1.0, 1.0), "is default"),
        (2500, None, "2.00x"),
        (None, None, "-"),
    ],
)
def test_a_speed_up_inside_the_noise_is_a_tie(default_us, interval, expected):
    entry = replace(staged.winner(0).entry, default_time_us=default_us, speedup_interval=interval)
    assert entries.against_default(entry) == expected


def test_unsolved_geometries_are_listed_and_set_the_status():
    failed = Unsolved(operation="gemm", device="d", geometry={"m": 3}, reason="all 4 configs crashed")
    faulty = replace(failed, bad_spec=True)
    assert "gemm m=3 on d\n    all 4 configs crashed" in summary_of(TuneResult(unsolved=(failed,)))
    assert [exit_status(TuneResult(unsolved=some)) for some in ((), (failed,), (failed, faulty))] == [0, 1, 2]
    assert exit_status(TuneResult(state="interrupted", unsolved=(faulty,))) == 130


def test_a_dry_run_lists_each_solver():
    line = PlanLine(operation="gemm", device="d", solver="tiled", space=1800, geometries=75, trials=3000)
    shown = "\n".join(summary.plan(TuneResult(plan=(line, replace(line, solver="blas", trials=75))), 80))
    assert re.search(r"gemm on d\n.*\ntiled +1,800 +75 +3,000\nblas(?s:.*)3,075 trials would be measured", shown)


@pytest.mark.parametrize(
    ("time_us", "expected"),
    [(0.0421, "0.0421 us"), (9.996, "10.0 us"), (999.6, "1.00 ms"), (12_345, "12.3 ms"), (4e9, "4,000 s"), (None, "-")],
)
def test_times_have_three_digits(time_us, expected):
    assert formatting.microseconds(time_us) == expected


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text(), st.integers(1, 40))
def test_wrapping_loses_nothing_and_passes_no_control_code(anything, width):
    joined = "".join(wrap(anything, width, whole=False))
    assert joined.isprintable()
    assert joined.replace(" ", "") == text.printable(anything).replace(" ", "")


def test_a_printed_command_gives_the_shell_the_same_words():
    words = ["a b", "it's", "m=1..8*2", "$(id)", "new\nline\\'7", "\x1b[2J", os.fsdecode(b"\xff1"), ""]
    command = text.shell_command(["printf", r"%s\0", *words])
    assert command.isprintable()
    assert subprocess.check_output(["bash", "-c", command]).split(b"\0")[:-1] == list(map(os.fsencode, words))


def test_geometries_that_time_did_not_reach_are_counted_and_the_others_listed():
    late = Unsolved(operation="gemm", device="d", geometry={"m": 1}, reason="--time ran out before its turn")
    shown = summary_of(TuneResult(unsolved=(*[late] * 50, replace(late, geometry={"m": 2}, reason="it is too big"))))
    assert "50 geometries for which --time ran out\ngemm m=2 on d\n    it is too big" in shown
    assert "m=1" not in shown


def test_lost_nodes_and_ranks_stay_in_view_at_80_columns():
    progress, reason = staged.progress(40, 30, 0), "its node was lost, " * 4 + "for good"
    *ranks, silent, gone = progress.ranks
    ranks += [replace(silent, silent_s=45.0), replace(gone, left=True, activity=f"left: {reason}")]
    progress = replace(progress, ranks=tuple(ranks[::-1]), failures={}, nodes=3, nodes_in_use=2)

    shown = " ".join(" ".join(dashboard.screen(progress, 80, 23)).split())

    for expected in ("on 39 ranks", "2 of 3 nodes in use, 1 rank silent, 1 rank gone", "silent for 0:45: m=38", reason):
        assert expected in shown
    assert "2 of 3 nodes in use, 1 rank silent" in dashboard.one_line(progress)
    listed = re.findall(r"^ *(\d+) +node-", "\n".join(dashboard.screen(progress, 200, 99)), re.M)
    assert listed == list(map(str, range(40)))


def test_a_run_that_queues_says_what_for_and_its_log_says_when(capsys):
    waiting = replace(staged.progress(0, 0, 0), phase="starting", waiting_for="2 free GPUs")
    log = dashboard.PlainLines()

    log.progress(waiting), log.note("w1 joined")

    assert "waiting for 2 free GPUs" in dashboard.screen(waiting, 80, 23)[1]
    lines = re.findall(r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d (.*)", capsys.readouterr().err, re.M)
    assert lines == ["[1:00] starting, waiting for 2 free GPUs", "note: w1 joined"]


def test_stored_parameters_are_listed_by_number_and_a_specs_own_order_is_kept():
    assert formatting.choice("s", {"P1": 0, "P10": 0, "P2": 0}) == "s P1=0,P2=0,P10=0"
    assert formatting.choice("s", {"z": 0, "a": 0}) == "s z=0,a=0"


def test_copied_trials_do_not_read_as_a_resumed_run():
    assert "7 reused (5 from identical binaries)" in summary_of(replace(staged.result(1, 1, "finished"), copied=5))
