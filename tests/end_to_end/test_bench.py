"""`bench`: finals without a search."""


def test_bench_confirms_winners_that_never_met(project):
    project.with_naps(geometries=1, steps=8).edit("spec.py", "c.step / 100", "c.step / 4")
    project.edit("spec.py", '"step": 1', '"step": 7')
    for shard in (1, 2):
        project.tune("--shard", f"{shard}/2", "--db", f"part{shard}")
    project.run("merge", "part1", "part2", "-o", "perfdb")
    (merged,) = project.json("show", "perfdb")
    trials = len(project.trials())

    project.run("bench", "spec.py")

    (confirmed,) = project.json("show", "perfdb")
    assert (merged["confirmed"], confirmed["confirmed"], confirmed["config"]) == (False, True, {"step": 0})
    assert len(project.trials()) == trials == 9  # both shards measured the default


def test_bench_revalidates_stale_entries_and_fails_on_a_slowdown(project):
    project.with_scale()
    snapshot = project.tune()["snapshot"]
    project.edit("scale.c", "20000 * waste", "20000 * (waste + 2)")

    report = project.json("bench", "spec.py", "--against", snapshot, status=1)

    assert report["counts"]["slower"] == 2
    assert [entry["config"] for entry in project.json("show", "perfdb")] == [{"waste": 0}] * 2
    assert len(project.trials()) == 6 + 4  # the winner and the default, with no search

    project.edit("factor.h", "2.f", "3.f")
    assert "wrong_result" in project.run("bench", "spec.py", status=1)[1]


def test_bench_needs_a_db_with_results(project):
    assert "no perf-db" in project.with_scale().run("bench", "spec.py", status=2)[1]


def test_a_damaged_baseline_does_not_pass_for_no_slowdown(project):
    snapshot = project.with_scale().tune()["snapshot"]
    project.run("merge", "perfdb", "-o", "release")
    for file in (project.folder / "release/finals").iterdir():
        file.write_text("damaged")

    said = project.run("bench", "spec.py", "--against", f"release@{snapshot}", status=1)[1]

    assert file.name in said and "failed: a perf-db is damaged" in said
