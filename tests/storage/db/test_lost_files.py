"""A file that is gone, as after a partial copy, has no hash to fail."""

import pytest

from support.perfdb_records import contestant, final, operation, start, trial, write_run, wrong
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.merge import merge
from warptune.storage.queries.selection import select


@pytest.fixture
def path(tmp_path):
    write_run(tmp_path / "db", start(), final(contestant(1, 1.0)))
    rivals = contestant(2, 1.0, build="b2"), contestant(3, 2.0, build="b2")
    write_run(tmp_path / "db", start(operation("b2")), trial(3, build="b2"), wrong(2, build="b2"), final(*rivals))
    return tmp_path / "db"


@pytest.mark.parametrize("pattern", ["runs/*", "trials/wrong.*", "finals/*"])
def test_a_selection_that_it_changes_says_so(path, pattern):
    whole = PerfDb.open(path)
    expected = select(whole)
    max(path.glob(pattern)).unlink()

    db = PerfDb.open(path)

    assert select(db) != expected and not whole.damage
    assert [f"{pattern.partition('/')[0]} lacks rows of run" in problem for problem in db.damage] == [True]


def test_a_merge_names_the_source_that_lacks_it(path, tmp_path):
    max(path.glob("trials/trials.*")).unlink()

    (problem,) = merge([path], tmp_path / "merged").problems

    assert problem.startswith(f"{path}/trials lacks rows")
