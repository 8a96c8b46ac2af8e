"""What a second run measures."""

import contextlib
import os
import signal

from support.projects import alive, descendants, finish, identities, notes_of, wait_until
from warptune.storage.db.perfdb import PerfDb


def counts(result):
    return result["measured"], result["reused"], result["compiled"]


def test_only_what_is_missing_is_measured(project):
    project.with_scale()
    first = project.tune()
    assert counts(first) == (6, 0, 3)
    assert [entry["config"] for entry in first["selected"]] == [{"waste": 0}] * 2

    again = project.tune()
    assert counts(again) == (0, 6, 0)
    assert (again["selected"], again["ranks"]) == (first["selected"], [])

    project.edit("spec.py", "[0, 4, 9]", "[0, 2, 4, 9]")
    project.edit("spec.py", '{"n": 1000}', '{"n": 1000}, {"n": 7}')
    assert counts(project.tune()) == (6, 6, 1)
    assert counts(project.tune("--retune", "--shape", "n=7")) == (4, 0, 0)
    assert counts(project.tune("--cold", "--shape", "n=7", "--budget", "1")) == (1, 0, 0)
    assert len(PerfDb.open(project.folder / "perfdb").snapshots()) == 5

    project.edit("spec.py", 'name="loop"', 'name="other"')
    assert notes_of(again) == []
    assert "results of loop, which this spec lacks" in project.tune("--shape", "n=7", "--budget", "1")["notes"][0]


def test_an_edit_makes_trials_stale_and_reverting_it_brings_them_back(project):
    project.with_scale()
    original = project.tune()["selected"]

    project.edit("factor.h", "2.f", "3.f")
    broken = project.tune("--shape", "n=100", status=1)
    assert counts(broken) == (3, 0, 3)
    assert "wrong_result" in broken["unsolved"][0]["reason"]
    assert project.json("show", "perfdb") == []

    project.edit("factor.h", "3.f", "2.f")
    assert counts(project.tune()) == (0, 6, 0)
    assert project.json("show", "perfdb") == original
    assert len(project.trials()) == 9

    project.edit("spec.py", '2 * a["x"]', 'a["x"] + a["x"]')
    assert counts(project.tune()) == (6, 0, 0)


def test_the_selection_follows_the_default_and_the_filters_but_not_the_solver_flag(project):
    project.with_scale().edit("spec.py", '{"n": 100}, ', "")
    slow = 'wt.Python(name="slow", call=lambda g, c, out, x, n: np.copyto(out, [2 * v for v in x]))'
    project.edit("spec.py", '{"waste": 9})', f'{{"waste": 9}}), {slow}')
    (first,) = project.tune()["selected"]

    assert project.tune("--solver", "slow")["selected"] == [first]
    project.run("publish", "perfdb", "-o", "tuned.json")
    assert '"slow"' not in (project.folder / "tuned.json").read_text()

    project.edit("spec.py", '{"waste": 9}', '{"waste": 0}')
    (second,) = project.tune()["selected"]
    assert second["default_time_us"] == second["time_us"]

    project.edit("spec.py", 'name="', 'applies=lambda g: False, name="')
    project.edit("spec.py", 'applies=lambda g: False, name="scale"', 'name="scale"')
    assert project.tune(status=1)["selected"] == project.json("show", "perfdb") == []


def test_a_comment_is_recompiled_but_nothing_is_measured_again(project):
    project.with_scale()
    (before,) = project.tune("--shape", "n=100")["selected"]

    project.edit("scale.c", "void scale", "// Doubles x.\n\nvoid scale")
    result = project.tune("--shape", "n=100")

    (after,) = result["selected"]
    assert counts(result) == (0, 3, 3)
    assert sum(rank["finals"] for rank in result["ranks"]) == 0
    assert after["build"] != before["build"]
    assert (after["config"], after["time_us"]) == (before["config"], before["time_us"])
    assert counts(project.tune("--shape", "n=100")) == (0, 3, 0)


def test_a_guided_search_too_measures_nothing_again_after_a_comment(project):
    project.with_scale().edit("spec.py", "[0, 4, 9]", "range(300)")
    assert counts(project.tune("--budget", "12"))[:2] == (24, 0)
    assert counts(project.tune("--budget", "12")) == (0, 24, 0)

    project.edit("scale.c", "void scale", "// Doubles x.\nvoid scale")

    assert counts(project.tune("--budget", "12"))[:2] == (0, 24)


def test_identical_binaries_are_measured_once(project):
    project.with_scale().edit("spec.py", '"waste": [0, 4, 9]', '"waste": [0, 9], "unused": [1, 2, 3]')

    assert counts(project.tune("--shape", "n=5")) == (2, 4, 6)
    assert len(project.trials()) == 6


def test_compile_only_leaves_nothing_to_compile(project):
    project.with_scale()

    assert project.tune("--dry-run")["plan"][0]["trials"] == 6
    assert counts(project.tune("--compile-only")) == (0, 0, 3)
    assert not (project.folder / "perfdb").exists()
    assert counts(project.tune()) == (6, 0, 0)


def test_compile_only_builds_for_a_gpu_that_is_not_here(project):
    arguments = ["tune", "gemm", "--shape", "m=64,n=64,k=64", "--compile-only", "--arch", "sm_90"]
    arguments += ["--strategy", "random", "--budget", "4"]

    assert project.json(*arguments)["compiled"] == 3  # the fourth is the library
    assert [project.json(*arguments)[key] for key in ("compiled", "cached")] == [0, 3]


def test_kill_9_loses_no_finished_trial_and_leaves_no_process(project):
    project.with_naps(geometries=4, steps=20)
    project.edit("spec.py", "else g.ms / 1000", "else 0.025")  # a lead that no late wake-up can undo
    process = project.start("tune", "spec.py", "--strategy", "exhaustive")
    project.wait_for_trials(8, process)
    family = descendants(process)
    process.kill()
    process.communicate()
    with contextlib.suppress(AssertionError):
        wait_until(lambda: not alive(family), 20)
    assert [member.cmdline() for member in alive(family)] == []
    saved = len(project.trials())

    result = project.tune("--strategy", "exhaustive")

    assert 8 <= saved < 80
    assert counts(result) == (80 - saved, saved, 0)
    assert len(set(identities(project.trials()))) == len(project.trials()) == 80
    assert [entry["config"] for entry in result["selected"]] == [{"step": 0}] * 4
    assert not notes_of(result)


def test_ctrl_c_and_sigterm_save_say_how_to_resume_and_leave_no_process(project):
    project.with_naps(geometries=40, steps=50)
    saved = 0
    for number in (signal.SIGINT, signal.SIGTERM):
        process = project.start("tune", "spec.py", "--retune", "--strategy", "exhaustive", start_new_session=True)
        project.wait_for_trials(saved + 5, process)
        wait_until(PerfDb.open(project.folder / "perfdb").sections, 20)  # time lines are saved as the run goes
        family = descendants(process)
        os.killpg(process.pid, number)  # as a terminal or a batch system does
        _, err = finish(process, 130)

        assert "tune spec.py" in err and "SIGTERM" not in err
        assert family and not alive(family)
        saved = len(project.trials())
    assert len(set(identities(project.trials()))) == saved  # the second --retune went on from the first
    assert [run.state for run in PerfDb.open(project.folder / "perfdb").runs()] == ["started", "interrupted"] * 2


def test_a_timeout_is_tried_again_only_when_the_limit_is_raised(project):
    project.with_naps(geometries=1, steps=2)
    arguments = ["--shape", "id=1,ms=150", "--budget", "1"]

    assert counts(project.tune(*arguments, "--timeout", "0.1", status=1)) == (1, 0, 0)
    assert counts(project.tune(*arguments, "--timeout", "0.1", status=1)) == (0, 1, 0)
    assert counts(project.tune(*arguments, "--timeout", "5")) == (1, 0, 0)
    assert [trial.status for trial in project.trials()] == ["timeout", "ok"]


def test_a_time_limit_ends_with_a_final_for_every_geometry(project):
    result = project.with_naps(geometries=3, steps=5000).tune("--time", "10s", "--strategy", "exhaustive")

    assert result["state"] == "partial"
    assert len(result["selected"]) == 3
    assert result["measured"] < 2000
