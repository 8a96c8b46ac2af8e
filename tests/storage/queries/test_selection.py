import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.perfdb_records import (
    CPU,
    FIELDS,
    GPU,
    contestant,
    end,
    final,
    geometry,
    operation,
    start,
    trial,
    write_run,
    wrong,
)
from support.projects import Project
from warptune.storage.db.compaction import compact
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.merge import merge
from warptune.storage.queries.failure_counts import outcomes
from warptune.storage.queries.selection import Contest, Selection, current_operations, select
from warptune.tasks.core.fields import Field
from warptune.tasks.core.records import Entry


def picks(path):
    return [(entry.config["tile"], entry.confirmed) for entry in select(PerfDb.open(path))]


def standing(path, *newest, n=64):
    verdicts = Selection(PerfDb.open(path), newest).verdicts(Contest("scale", GPU, geometry(n), "warm", "time"))
    return [verdict.final.record() for verdict in verdicts]


def frugal(tile, build="b1", **changes):
    return final(contestant(tile, 9.0, energy_uj=50.0, build=build), objective="energy", **changes)


def test_an_entry_tells_the_winner_and_the_default(tmp_path):
    default = contestant(1, 4.0, speedup=2.0, speedup_low=1.9, speedup_high=2.1)
    write_run(
        tmp_path,
        start(),
        final(contestant(3, 1.99, tied=True), contestant(2, 2.0), default, winner=1, default=2, noise=0.01),
    )

    assert select(PerfDb.open(tmp_path)) == [
        Entry(
            operation="scale",
            device=GPU,
            geometry={"n": 64, "dtype": "float32"},
            solver="tiled",
            build="b1",
            config={"tile": 2},
            time_us=2.0,
            default_time_us=4.0,
            noise=0.01,
            confirmed=True,
            speedup_interval=(1.9, 2.1),
            ties=1,
        )
    ]


def test_geometries_are_in_numeric_and_field_order(tmp_path):
    write_run(tmp_path, start(), *(final(contestant(1, 1.0), n=n) for n in (100, 9, 20)))

    geometries = [list(entry.geometry.items()) for entry in select(PerfDb.open(tmp_path))]
    assert geometries == [[("n", n), ("dtype", "float32")] for n in (9, 20, 100)]


def test_an_edit_makes_a_final_stale_and_a_revert_brings_it_back(tmp_path):
    old = write_run(tmp_path, start(), final(contestant(1, 1.0)))[-1]
    write_run(tmp_path, start(operation("b2")), trial(build="b2"))
    assert picks(tmp_path) == []

    write_run(tmp_path, start(operation("b2")), final(contestant(2, 5.0, build="b2"), supersedes=(old,)))
    assert picks(tmp_path) == [(2, True)]
    assert [one.id for one in standing(tmp_path, operation("b1"))] == [old]

    write_run(tmp_path, start(), end())
    assert picks(tmp_path) == [(1, True)]


@pytest.mark.parametrize("state", [None, "failed", "interrupted", "partial", "finished"])
def test_a_run_that_stored_no_result_leaves_the_selection_alone(tmp_path, state):
    write_run(tmp_path, start(), final(contestant(1, 1.0)), final(contestant(2, 1.0), cache="cold"))
    edited = operation("b2", cache="cold", fields=FIELDS | {"batch": Field(int, 1)})
    write_run(tmp_path, start(edited), *([end(state)] if state else []))

    assert picks(tmp_path) == [(1, True)]
    assert standing(tmp_path, edited) == []  # the run itself goes by its own builds


@pytest.mark.parametrize("stored", [trial(build="b2", status="compile_error", time_us=None), wrong(build="b2")])
def test_a_killed_run_decides_only_where_it_stored_trials_even_failed_ones(tmp_path, stored):
    places = [{}, {"name": "other"}, {"device": CPU}]
    finals = [
        final(contestant(1, 1.0)),
        final(contestant(2, 1.0), operation="other"),
        final(contestant(3, 1.0), device=CPU),
    ]
    write_run(
        tmp_path, start(*(operation(**place) for place in places)), *finals, trial(device=CPU), wrong(9, device=CPU)
    )
    before = PerfDb.open(tmp_path).snapshots()[-1]
    write_run(tmp_path, start(*(operation("b2", **place) for place in places)), stored)

    assert (picks(tmp_path), len(picks(f"{tmp_path}@{before}"))) == ([(2, True), (3, True)], 3)


def test_a_finished_run_without_results_reverts_one_solver_and_does_not_edit_another(tmp_path):
    def both(tiled, other):
        return start(operation(solvers=("tiled", "other"), builds={"tiled": tiled, "other": other}))

    write_run(tmp_path, both("b1", "o1"), final(contestant(1, 1.0)))
    write_run(tmp_path, both("b2", "o1"), final(contestant(2, 1.0, build="b2")))
    write_run(tmp_path, both("b1", "o2"), end())

    assert current_operations(PerfDb.open(tmp_path))["scale", GPU].builds == {"tiled": "b1", "other": "o1"}


RUNS = st.tuples(
    st.sampled_from(["b1", "b2", "b3"]),
    st.fixed_dictionaries(dict.fromkeys((GPU, CPU), st.sampled_from([None, None, "final", "trial", "wrong"]))),
    st.sampled_from([None, "finished", "finished", "interrupted", "failed"]),
    st.sampled_from("ab"),
)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, database=None, max_examples=8)
@given(runs=st.lists(RUNS, min_size=3, max_size=6))
def test_the_current_build_follows_from_the_rows_however_they_are_merged_or_compacted(tmp_path_factory, runs):
    root = tmp_path_factory.mktemp("runs")
    makers = {
        "trial": trial,
        "wrong": wrong,
        "final": lambda build, device: final(contestant(1, 1.0, build=build), device=device),
    }
    for build, stored, state, source in runs:
        results = [makers[kind](build=build, device=device) for device, kind in stored.items() if kind]
        operations = (operation(build, device=device) for device in stored)
        write_run(root / source, start(*operations), *results, *([end(state)] if state else []))
    expected = {}
    for device in (GPU, CPU):
        measured = {build for build, stored, *_ in runs if stored[device]}
        deciding = [b for b, stored, state, _ in runs if stored[device] or (state == "finished" and b in measured)]
        expected["scale", device] = {"tiled": (deciding or runs[0][:1])[-1]}

    sources = sorted(root.iterdir())
    merge(sources, root / "forward")
    snapshot = merge(sources[::-1], root / "backward").snapshot
    compact(PerfDb.open(root / "backward"))
    for name in ("forward", "backward", f"backward@{snapshot}"):
        found = current_operations(PerfDb.open(root / name))
        assert {subject: record.builds for subject, record in found.items()} == expected
        assert Selection(PerfDb.open(root / name)).operations == found


def test_superseding_passes_through_a_stale_final(tmp_path):
    first = write_run(tmp_path, start(), final(contestant(1, 1.0)))[-1]
    stale = write_run(tmp_path, start(), final(contestant(2, 1.0, build="b2"), supersedes=(first,)))[-1]
    write_run(tmp_path, start(), final(contestant(3, 9.0), supersedes=(stale,)))

    assert picks(tmp_path) == [(3, True)]


def test_a_listed_solver_keeps_its_last_build_and_an_unlisted_one_is_gone(tmp_path):
    write_run(tmp_path, start(operation(solvers=("tiled", "old"), builds={"tiled": "b1", "old": "o"})))
    write_run(tmp_path, start(operation(solvers=("tiled", "new", "never"), builds={"new": "n"})), trial(solver="new"))

    assert current_operations(PerfDb.open(tmp_path))["scale", GPU].builds == {"tiled": "b1", "new": "n"}


def test_a_wrong_result_in_any_cache_mode_bars_the_config(tmp_path):
    field = contestant(2, 1.0), contestant(5, 1.1, build="old"), contestant(1, 3.0), contestant(3, 2.0, tied=True)
    write_run(tmp_path, start(), final(*field, default=2), wrong(2, n=8), wrong(2, device=CPU), wrong(2, build="b0"))
    assert picks(tmp_path) == [(2, True)]

    write_run(tmp_path, start(), wrong(2, cache="cold"))
    [entry] = select(PerfDb.open(tmp_path))
    assert (entry.config, entry.confirmed, entry.default_time_us) == ({"tile": 3}, False, 3.0)
    assert (entry.speedup_interval, entry.ties) == (None, 0)

    write_run(tmp_path, start(), wrong(1), wrong(3))
    assert picks(tmp_path) == []
    assert len(standing(tmp_path)) == 1  # so that the next final can supersede it


@pytest.mark.parametrize("time_us", [math.nan, 0.0, -1.0, math.inf])
def test_an_impossible_time_never_wins(tmp_path, time_us):
    write_run(tmp_path, start(), final(contestant(2, time_us), contestant(1, 3.0), noise=math.nan))

    assert picks(tmp_path) == [(1, False)]
    assert select(PerfDb.open(tmp_path))[0].noise == 0


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        ([(1, 2.0)], [(2, 1.0)], (2, False)),
        ([(1, 1.0)], [(2, 1.0)], (1, False)),
        ([(1, 2.0)], [(1, 1.0)], (1, True)),
        ([(1, 2.0)], [(2, 1.0), (1, 1.5)], (2, True)),
        ([(1, 2.0), (2, 3.0)], [(2, 1.0)], (1, True)),  # where they met, 1 won
    ],
)
def test_independent_finals_are_judged_alike_in_either_order(tmp_path, one, other, expected):
    for name, order in (("a", (one, other)), ("b", (other, one))):
        for field in order:
            write_run(tmp_path / name, start(), final(*(contestant(*pair) for pair in field)))
        assert picks(tmp_path / name) == [expected]
        best, _ = standing(tmp_path / name)
        assert best.contestants[0].config == f'{{"tile":{expected[0]}}}'


@pytest.mark.parametrize(("newest", "tiles"), [("warm", [1, 3, 4]), ("cold", [2, 3, 4])])
def test_the_newest_cache_mode_is_preferred(tmp_path, newest, tiles):
    modes = [(1, 1, "warm"), (2, 1, "cold"), (3, 2, "warm"), (4, 3, "cold")]
    write_run(tmp_path, start(operation(cache=newest)), *(final(contestant(t, 1.0), n=n, cache=c) for t, n, c in modes))

    assert [tile for tile, _ in picks(tmp_path)] == tiles


def test_another_tools_winner_counts_only_where_we_have_none(tmp_path):
    theirs = [final(contestant(9, 0.1, solver="theirs"), n=n, checked=False) for n in (8, 64)]
    write_run(tmp_path, start(), final(contestant(1, 5.0)))
    write_run(tmp_path, start(operation(solvers=("theirs",), builds={"theirs": "x"}, imported=True)), *theirs)

    assert picks(tmp_path) == [(9, False), (1, True)]
    assert [[one.checked for one in standing(tmp_path, n=n)] for n in (8, 64)] == [[False], [True]]


def test_a_stale_default_gives_no_speed_up(tmp_path):
    write_run(tmp_path, start(), final(contestant(2, 1.0), contestant(1, 2.0, solver="removed"), default=1))

    [entry] = select(PerfDb.open(tmp_path))
    assert (entry.confirmed, entry.default_time_us, entry.speedup_interval) == (True, None, None)


def test_a_geometry_from_before_the_fields_changed_is_not_selected(tmp_path):
    write_run(tmp_path, start(), final(contestant(1, 1.0)))
    write_run(tmp_path, start(operation(fields=FIELDS | {"batch": Field(int, 1)})), trial())

    assert picks(tmp_path) == []


def test_stale_results_for_energy_hide_no_current_ones_for_time(tmp_path):
    write_run(tmp_path, start(operation("b0", objective="energy")), frugal(7, "b0"))
    write_run(tmp_path, start(), final(contestant(1, 1.0)))
    write_run(tmp_path, start(operation(objective="energy")), trial(objective="energy"))  # cut short

    assert picks(tmp_path) == [(1, True)]


def test_results_that_another_objective_hides_are_named_and_are_no_failures(tmp_path):
    write_run(tmp_path / "night", start(), trial(n=8), *(final(contestant(1, 1.0), n=n) for n in (8, 16, 64)))
    write_run(tmp_path / "stray", start(operation(objective="energy")), trial(objective="energy"), frugal(7))
    note = "results for time: 3 in all, 2 with no other in their place. `warptune tune --objective time`"

    for name, sources in {"db": ("night", "stray"), "reversed": ("stray", "night")}.items():
        (said,) = merge([tmp_path / source for source in sources], tmp_path / name).notes
        assert note in said and picks(tmp_path / name) == [(7, True)]
    assert note in Project(tmp_path).run("publish", "db", "-o", "tuned.h", "--format", "c-header")[1]
    db = PerfDb.open(tmp_path / "db")
    assert outcomes(db, Selection(db), lambda *_: True).tried == {("scale", GPU, geometry())}

    write_run(db.path, start(), end())
    assert (len(select(db)), db.notes) == (3, [])


def test_selection_reads_no_ordinary_trials(tmp_path):
    write_run(tmp_path, start(), trial(), final(contestant(1, 1.0)))
    next(tmp_path.glob("trials/*")).write_bytes(b"")
    db = PerfDb.open(tmp_path)

    assert (len(select(db)), db.damage) == (1, [])
