from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.perfdb_records import CPU, GPU
from warptune.storage.queries.diff import ChangeKind, diff
from warptune.tasks.core.records import Entry

MIRRORED = {
    ChangeKind.SLOWER: ChangeKind.FASTER,
    ChangeKind.FASTER: ChangeKind.SLOWER,
    ChangeKind.ADDED: ChangeKind.REMOVED,
    ChangeKind.REMOVED: ChangeKind.ADDED,
}


def entry(n=1, time_us=100.0, noise=0.0, **changes):
    place = {"operation": "scale", "device": GPU, "geometry": {"n": n, "dtype": "float32"}}
    answer = {"solver": "tiled", "build": "b", "config": {"tile": 1}, "default_time_us": None, "confirmed": True}
    return replace(Entry(**place, **answer, time_us=time_us, noise=noise), **changes)


@pytest.mark.parametrize(
    ("new", "kinds"),
    [
        (entry(time_us=103.0), ["slower"]),
        (entry(time_us=97.0), ["faster"]),
        (entry(time_us=103.0, noise=0.02), ["within_noise"]),
        (entry(time_us=200.0, cache="cold"), ["incomparable"]),
        (entry(geometry={"dtype": "float32", "n": 1}), ["within_noise"]),
        (entry(device=CPU), ["removed", "added"]),
    ],
)
def test_each_kind_of_change(new, kinds):
    assert [change.kind for change in diff([entry(noise=0.02)], [new]).changes] == kinds


def test_the_mean_is_geometric_and_the_limit_is_per_geometry_and_beyond_noise():
    new = [entry(1, 400.0), entry(2, 25.0), entry(3, 110.0), entry(4, 100 / 1.1), entry(6)]
    changes = diff([entry(n) for n in range(1, 6)], new)

    assert changes.mean_ratio == pytest.approx(1)
    assert [len(changes.slower_than(percent)) for percent in (0, 9.9, 10, 300)] == [2, 2, 1, 0]
    assert diff([entry(noise=0.2)], [entry(time_us=115.0)]).slower_than(5) == []
    assert diff([], []).mean_ratio is None


ENTRIES = st.lists(
    st.builds(entry, st.integers(1, 6), st.floats(1e-3, 1e9), st.floats(0, 1)), unique_by=lambda one: one.geometry["n"]
)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(ENTRIES, ENTRIES)
def test_swapping_the_sides_mirrors_every_change(old, new):
    there, back = diff(old, new), diff(reversed(new), reversed(old))

    assert [MIRRORED.get(change.kind, change.kind) for change in there.changes] == [one.kind for one in back.changes]
    assert len(there.changes) == len({one.geometry["n"] for one in (*old, *new)})
