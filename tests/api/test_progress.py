"""`progress=` in a script. .ci/test_notebook.py has it in a notebook."""

import os
import re
import sys

import pexpect
import pyte
import pytest

import warptune as wt
from support.projects import Project

SCRIPT = """
import warptune as wt

class Printer:
    def note(self, text): pass
    def progress(self, progress): print(progress.phase)

try:
    wt.tune("spec.py", strategy="exhaustive", progress=True, observer=Printer())
except KeyboardInterrupt as interrupt:
    print(interrupt)
"""


@pytest.mark.parametrize(("keywords", "lines"), [({}, 0), ({"progress": False}, 0), ({"progress": True}, 1)])
def test_a_script_is_quiet_unless_it_asks_and_then_a_pipe_gets_plain_lines(keywords, lines, tmp_path, capfd):
    Project(tmp_path).with_naps(1, 2)
    wt.tune(tmp_path / "spec.py", db=tmp_path / "db", device="cpu", dry_run=True, **keywords)

    out, err = capfd.readouterr()
    assert (out, re.sub(r"[\d:-]+", "0", err)) == ("", "0 0 [0] starting\n" * lines)


@pytest.mark.parametrize("function", [wt.tune, wt.bench])
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"progress": print}, "observer="),
        ({"observer": print}, "the methods note and progress"),
        ({"db": None}, "must be a folder"),
    ],
)
def test_a_keyword_of_the_wrong_kind_is_refused_before_the_spec_is_read(function, keywords, message):
    with pytest.raises(wt.WarptuneError, match=message):
        function("missing.py", **keywords)


def test_a_notebook_shows_the_keywords_of_the_flags_that_an_error_names():
    with pytest.raises(wt.WarptuneError) as caught:
        wt.tune("gemm", archs="sm_90")

    assert caught.value._render_traceback_()[-3:] == [
        "In Python, --arch is archs=...",
        "In Python, --compile-only is compile_only=True",
        "In Python, --dry-run is dry_run=True",
    ]


@pytest.mark.slow
def test_a_terminal_gets_the_dashboard_beside_an_observer_and_ctrl_c_saves(tmp_path):
    project, screen = Project(tmp_path).with_naps(1, 10_000), pyte.Screen(80, 24)
    project.write("script.py", SCRIPT)
    shell = ["-c", 'exec "$0" script.py >out.txt', sys.executable]
    child = pexpect.spawn("sh", shell, cwd=tmp_path, env=os.environ | {"TERM": "xterm"}, echo=False, timeout=200)
    stream = pyte.ByteStream(screen)

    def shown_after(pattern):
        child.expect(pattern)
        stream.feed(child.before + (b"" if pattern is pexpect.EOF else child.after))
        return "\n".join(screen.display).strip()

    shown = shown_after(r" [1-9]\d* measured(?s:.*)nap step=")
    assert shown.startswith("tuning") and shown.count("/10,000 trials") == 1
    child.sendintr()
    assert (shown_after(pexpect.EOF), child.wait()) == ("", 0)
    *phases, last = (tmp_path / "out.txt").read_text().splitlines()
    assert set(phases) == {"starting", "tuning", "saving"}
    assert re.match(rf"saved {len(project.trials())} new trials? in perfdb", last)
