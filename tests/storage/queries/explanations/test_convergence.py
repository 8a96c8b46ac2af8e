import pytest

from support.perfdb_records import start, write_run
from support.searches import finals_of, search_in, timed
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.merge import merge
from warptune.storage.queries.explanations.convergence import convergence, read_clocks
from warptune.tasks.core.records import Section


def write_search(path, times, first=0, seconds=2.0):
    """A run that takes 100 s to start, and then `seconds` for each trial."""
    trials = [timed({"x": first + place}, time_us) for place, time_us in enumerate(times)]
    spans = [Section(rank=0, name="search", start_s=100 + seconds * n, seconds=seconds) for n in range(len(trials))]
    write_run(path, start(), *(row for pair in zip(trials, spans, strict=True) for row in pair), *finals_of(trials))


def progress_in(path):
    search = search_in(path)
    return convergence(search, read_clocks(PerfDb.open(path), search.runs))


def test_each_gain_is_placed_on_the_runs_clock(tmp_path):
    write_search(tmp_path, [8, 9, 4, 5, 2.02, 7, 2, 3])

    progress = progress_in(tmp_path)

    assert progress.over_best == pytest.approx([4, 2, 1.01, 1])
    assert progress.spent == pytest.approx([1, 5, 9, 13], abs=1)
    assert progress.in_seconds and (progress.near_at, progress.total) == pytest.approx((9, 15), abs=1)


@pytest.mark.parametrize("second", ["db", "other"])
def test_resumed_and_merged_runs_follow_each_other_and_a_repeat_costs_nothing(tmp_path, second):
    write_search(tmp_path / "db", [8, 4, 9])
    write_search(tmp_path / second, [7, 2, 6], first=3, seconds=20)
    write_search(tmp_path / "db", [8], seconds=1000)
    if second != "db":
        merge([str(tmp_path / second)], str(tmp_path / "db"))

    progress = progress_in(tmp_path / "db")

    assert progress.over_best == pytest.approx([4, 2, 1])
    assert progress.resumed_at == pytest.approx([5], abs=1) and 40 < progress.total <= 66
    assert 25 < progress.near_at <= 46


def test_without_a_time_line_it_counts_trials_and_a_wrong_result_was_never_the_best(tmp_path):
    trials = [timed({"x": x}, time_us, n) for x, n, time_us in [(0, 1, 8), (0, 2, 900), (1, 1, 2), (1, 2, 100)]]
    cheat = [timed({"x": 2}, 0.1, 1), timed({"x": 2}, None, 1, status="wrong_result")]
    write_run(tmp_path, start(), *trials, *cheat, *finals_of(trials))

    progress = progress_in(tmp_path)

    assert not progress.in_seconds and (progress.spent.tolist(), progress.total) == ([1, 3, 4], 5)
    assert progress.over_best == pytest.approx([6, 3, 1])
