import json
import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import warptune as wt
from support.perfdb_records import CPU, GPU, contestant, final, operation, start, trial, write_run, wrong
from support.tuned import publish, tuned
from warptune.storage.db.compaction import compact
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.lookup.arithmetic import level
from warptune.storage.lookup.rules import METHODS
from warptune.storage.publish.gate import prepare
from warptune.storage.publish.heuristics import learning
from warptune.tasks.core.fields import Field
from warptune.tasks.core.values import as_key

FIELDS = {"m": Field(int), "n": Field(int)}
GRID = [{"m": 2**i, "n": 2**j} for i in range(2, 14, 2) for j in range(2, 14, 2)]
TILES = [("tiled", {"tile": tile}) for tile in (1, 2, 3, 4)]


def by_area(g, solver, c):
    """Tile 2 for small areas and 3 for large ones. Tile 4 is never best, and never far off."""
    return {2 if g["m"] * g["n"] < 8000 else 3: 1.0, 4: 1.25}.get(c["tile"], 4.0)


def tile(folder, device=GPU, **geometry):
    answer = wt.load(folder / "tuned.json", device=device).select("op", **geometry)
    return answer.config["tile"], answer.match


@settings(derandomize=True, deadline=None, database=None)
@given(st.floats(1e-6, 1e18), st.floats(allow_nan=False), st.floats(allow_nan=False))
def test_a_level_is_a_logarithm_that_never_falls(size, one, other):
    assert level(size) == pytest.approx(256 * math.log2(size), abs=4.5)
    assert level(min(one, other)) <= level(max(one, other))


@pytest.mark.parametrize("rule", [None, "interpolation", "vote", "tree", "nearest"])
def test_each_rule_learns_what_size_changes(tmp_path, rule):
    publish(tmp_path, tuned(FIELDS, GRID, TILES, by_area), rule=rule)

    assert [tile(tmp_path, m=m, n=n) for m, n in ((5, 20), (3000, 900))] == [(2, "predicted"), (3, "predicted")]


def test_the_rule_that_loses_least_is_stored(tmp_path):
    (report,) = publish(tmp_path, tuned(FIELDS, GRID, TILES, by_area)).reports
    document = json.loads((tmp_path / "tuned.json").read_text())

    assert (report.method, report.losses["tree"], report.losses["single"]) == ("tree", 0, 0.2)
    assert (list(report.losses), report.held_out, report.measured) == (list(METHODS), len(GRID), 1)
    assert document["heuristics"] == [report._asdict()]
    assert document["rules"][0]["tree"]["powers"] == {"m": 1, "n": 1}


def test_a_held_out_geometry_teaches_nothing_about_itself(tmp_path):
    configs = [("tiled", {"tile": m}) for m in range(1, 9)]
    geometries = [{"m": m, "n": 1} for m in range(1, 9)]

    release = publish(tmp_path, tuned(FIELDS, geometries, configs, lambda g, s, c: 2.0 - (c["tile"] == g["m"])))

    assert set(release.reports[0].losses.values()) == {0.5}


def test_the_tree_finds_divisibility(tmp_path):
    geometries = [{"m": 8 * step + odd, "n": 1} for step in range(1, 9) for odd in (0, 4)]
    publish(tmp_path, tuned(FIELDS, geometries, TILES, lambda g, s, c: 2.0 - (c["tile"] == (3 if g["m"] % 8 else 2))))

    assert [tile(tmp_path, m=m, n=1)[0] for m in (800, 804, 801)] == [2, 3, 3]


def test_the_tree_minimises_lost_time_not_mistakes(tmp_path):
    def time_us(g, solver, c):  # tile 1 wins nearly everywhere, by a hair
        return {1: 9.0 if g == GRID[14] else 1.0, 2: 1.001}.get(c["tile"], 9.0)

    publish(tmp_path, tuned(FIELDS, GRID, TILES, time_us), rule="tree")

    assert tile(tmp_path, m=GRID[14]["m"] + 1, n=GRID[14]["n"]) == (2, "predicted")


@pytest.mark.parametrize(
    ("field", "values"), [(Field(str), ("a", "b", "c")), (Field(int, choices=[1, 2, 3]), (1, 2, 3))]
)
@pytest.mark.filterwarnings("ignore:.*has no device")
def test_no_prediction_crosses_a_category_or_a_device(tmp_path, field, values):
    geometries = [
        {"m": m, "kind": kind} for kind, sizes in zip(values, ([8, 9], [999, 1000]), strict=False) for m in sizes
    ]
    fields = {"m": Field(int), "kind": field}
    publish(
        tmp_path, tuned(fields, geometries, TILES, lambda g, s, c: 2.0 - (c["tile"] == 2 + values.index(g["kind"])))
    )

    assert [tile(tmp_path, m=1001, kind=kind) for kind in values] == [
        (2, "predicted"),
        (3, "predicted"),
        (1, "default"),
    ]
    assert tile(tmp_path, "A100", m=1001, kind=values[0]) == (1, "default")


@pytest.mark.parametrize("status", ["wrong_result", "crashed"])
def test_a_config_that_broke_anywhere_is_never_predicted(tmp_path, status):
    def time_us(g, solver, c):
        return status if (g, c["tile"]) == (GRID[0], 3) else by_area(g, solver, c)

    publish(tmp_path, tuned(FIELDS, GRID, TILES, time_us))
    answer = wt.load(tmp_path / "tuned.json", device=GPU).select("op", m=3000, n=900)

    assert (answer.config, {"tile": 3} in [choice.config for choice in answer.ranking]) == ({"tile": 4}, False)
    assert tile(tmp_path, **GRID[-1]) == (3, "exact")


def test_stale_and_imported_times_teach_nothing(tmp_path):
    old = tuned(FIELDS, GRID, [("tiled", {"tile": 9})], lambda *_: 0.1, builds={"tiled": "b0"})
    imported = tuned(FIELDS, GRID, TILES, by_area, device=CPU, checked=False)
    release = publish(tmp_path, old, imported, tuned(FIELDS, GRID, TILES, by_area))

    assert (b'"tile": 9' in release.data, [report.device for report in release.reports]) == (False, [GPU])
    assert (tile(tmp_path, CPU, **GRID[0]), tile(tmp_path, CPU, m=5, n=5)) == ((2, "exact"), (1, "default"))


def test_an_unmeasured_config_is_not_taken_for_a_fast_one(tmp_path):
    def time_us(g, solver, c):
        return {1: 3.0, 2: 1.0, 3: 0.99 if g == GRID[0] else None}.get(c["tile"])

    publish(tmp_path, tuned(FIELDS, GRID, TILES, time_us))

    assert tile(tmp_path, m=300, n=300) == (2, "predicted")


@pytest.mark.parametrize(("most", "tiles", "loss"), [(1, {4}, 0.2), (2, {2, 3}, 0), (9, {2, 3}, 0)])
def test_max_configs_keeps_those_that_lose_least(tmp_path, most, tiles, loss):
    release = publish(tmp_path, tuned(FIELDS, GRID, TILES, by_area), max_configs=most)
    document = json.loads(release.data)

    used = [*document["entries"], *document["rules"][0]["choices"]]
    assert ({one["config"]["tile"] for one in used}, len(document["entries"])) == (tiles, len(GRID))
    assert release.limits == [("op", GPU, len(tiles), loss, 0)]


def test_max_configs_swaps_out_a_greedy_first_choice(tmp_path):
    def time_us(g, solver, c):
        return 0.99 if (g, c["tile"]) == (GRID[0], 1) else by_area(g, solver, c)

    entries = json.loads(publish(tmp_path, tuned(FIELDS, GRID, TILES, time_us), max_configs=2).data)["entries"]

    assert {entry["config"]["tile"] for entry in entries} == {2, 3}


def test_max_configs_uses_a_config_only_where_it_was_right(tmp_path):
    def time_us(g, solver, c):
        return by_area(g, solver, c) if c["tile"] > 1 else 0.99 if g == GRID[-1] else None

    records = tuned(FIELDS, GRID, TILES, time_us)
    late = wrong(4, operation="op", geometry=as_key(GRID[0]))

    release = publish(tmp_path, [*records, late], max_configs=1)

    assert (tile(tmp_path, **GRID[0]), tile(tmp_path, **GRID[1])) == ((1, "default"), (4, "exact"))
    assert (release.limits[0].dropped, release.reports) == (1, [])


def two_winners_and_a_runner_up(record):
    """Tiles 2 and 3 each win one size. Tile 4, which was in no final, is close on both."""
    sizes = {16: 2, 64: 3}
    finals = (final(contestant(tile, 10.0), n=n) for n, tile in sizes.items())
    return [start(record), *(trial(4, n, time_us=11.0) for n in sizes), *finals]


def tiles_by_size(release):
    return {entry["geometry"]["n"]: entry["config"]["tile"] for entry in json.loads(release.data)["entries"]}


@pytest.mark.parametrize(
    ("listed", "later", "tiles"),
    [
        ((2, 3, 4), [], {16: 4, 64: 4}),
        ((2, 3), [], {16: 2}),
        ((2, 3, 4), [trial(4, 64, status="crashed", time_us=None)], {16: 2}),
        ((2, 3, 4), [final(contestant(4, 1.0), n=8, flops=1e18)], {16: 2}),
    ],
    ids=["sound", "removed from configs", "crashed after its trial", "held back"],
)
def test_max_configs_stands_in_only_a_sound_config(tmp_path, listed, later, tiles):
    record = operation(listed={"tiled": [as_key({"tile": tile}) for tile in listed]})

    assert tiles_by_size(publish(tmp_path, [*two_winners_and_a_runner_up(record), *later], max_configs=1)) == tiles


def test_a_stand_in_has_not_the_winners_error(tmp_path):
    records = two_winners_and_a_runner_up(operation())
    rivals = contestant(3, 10.0, error=1e-3, error_eps=1e4), contestant(1, 90.0, error=1e-7, error_eps=1.0)
    records[-1] = replace(records[-1], contestants=rivals)

    whole = json.loads(publish(tmp_path, records).data)["entries"][1]
    limited = json.loads(publish(tmp_path, max_configs=1).data)["entries"][1]

    assert (whole["error"], list(whole["marks"])) == (1e-3, ["inexact"])
    assert (limited["config"], limited["error"], limited["marks"]) == ({"tile": 4}, None, {})


def test_a_snapshot_predicts_no_config_that_has_since_been_wrong(tmp_path):
    publish(tmp_path, tuned(FIELDS, GRID, TILES, by_area))
    PerfDb.open(tmp_path / "db").tag("v1")
    untuned = {"m": 5, "n": 20}
    assert tile(tmp_path, **untuned) == (2, "predicted")
    write_run(tmp_path / "db", wrong(2, operation="op", geometry=as_key(untuned)))

    prepare(PerfDb.open(f"{tmp_path}/db@v1"), tmp_path / "tuned.json").write()

    assert (tile(tmp_path, **untuned), tile(tmp_path, **GRID[0])) == ((4, "predicted"), (2, "exact"))


def test_max_configs_gives_no_entry_that_was_never_checked(tmp_path):
    def time_us(g, solver, c):
        return 1.0 if c["tile"] == (2 if g == GRID[0] else 3) else None

    release = publish(tmp_path, tuned(FIELDS, GRID, TILES, time_us), max_configs=1)

    assert (release.limits[0].dropped, tile(tmp_path, **GRID[0])) == (1, (3, "predicted"))


@pytest.mark.parametrize("most_trials", [10_000, 50])
def test_how_rows_lie_in_files_changes_no_byte(tmp_path, monkeypatch, most_trials):
    monkeypatch.setattr(learning, "MOST_TRIALS", most_trials)
    for first in range(0, len(GRID), 6):
        write_run(tmp_path / "db", *tuned(FIELDS, GRID[first : first + 6], TILES, by_area))
    before, files = publish(tmp_path, rule="interpolation").data, len(list(tmp_path.glob("db/trials/*")))
    compact(PerfDb.create(tmp_path / "db"))

    assert len(list(tmp_path.glob("db/trials/*"))) < files
    assert prepare(PerfDb.open(tmp_path / "db"), tmp_path / "again.json", rule="interpolation").data == before
