"""Every file that the second release wrote must open, whole, in every later one. Never write release-2/ again."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest

import warptune as wt
from support.perfdb_records import holds, rows
from support.release_2 import GPU, RECIPE, WRONG, retimed, tuned
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.db.verify import verify
from warptune.storage.lookup.published import read_published
from warptune.storage.queries.selection import select
from warptune.tasks.core.records import Run

FOLDER = Path(__file__).with_name("release-2")
FIRST, LAST = "20261231-045612-978498-e198c500", "20261231-045614-217003-d9c96460"
PRUNED = "20261231-045614-122701-fdf13c52"
STORED = json.loads((FOLDER / "tuned.json").read_text())


def as_json(value):
    return json.loads(json.dumps(value, default=str))


@pytest.mark.parametrize(("run", "written"), [(FIRST, list(tuned())), (LAST, list(retimed(3.0, f"{PRUNED}:2")))])
def test_every_record_comes_back(run, written):
    db = PerfDb.open(FOLDER / "perfdb")
    read = [replace(one, at_us=0) if isinstance(one, Run) else one for one in rows(db) if one.run == run]

    assert as_json(list(map(asdict, read))) == as_json(
        [asdict(replace(one, run=run, seq=seq)) for seq, one in enumerate(written, 1)]
    )
    assert verify(db).problems == ()


def test_a_final_stays_superseded_though_the_prune_dropped_its_successor():
    assert [entry.time_us for entry in select(PerfDb.open(FOLDER / "perfdb"))] == [3.0, 2.0, 2.0]


@pytest.mark.filterwarnings("ignore:.*has a reference that overflows")
def test_the_same_is_published_again(tmp_path):
    wt.publish(FOLDER / "perfdb", tmp_path / "tuned.json", force=True)

    assert holds(json.loads((tmp_path / "tuned.json").read_text()), STORED)
    assert STORED["operations"]["recorded"]["wrong"] == [json.loads(WRONG)]


@pytest.mark.parametrize("lazy", [False, True])
def test_every_value_of_the_published_file_comes_back(lazy):
    entries = read_published(FOLDER / "tuned.json", lazy=lazy).entries

    assert holds(as_json([entry.to_json() for entry in entries]), STORED["entries"])


def test_the_published_file_gives_the_answers_that_it_gave():
    answer = wt.load(FOLDER / "tuned.json", device=GPU).select("own", n=8)

    assert (answer.config, answer.match, answer.recipe) == ({"tile": (8, 2), "mode": "fast"}, "exact", RECIPE)
