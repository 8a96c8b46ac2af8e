import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warptune.database.columns import expanded, typed
from warptune.tasks.core.values import as_key, as_value, value_text

SCALARS = [st.integers(-9, 9), st.integers(-(2**70), 2**70), st.floats(-1e30, 1e30), st.booleans(), st.text(max_size=2)]
VALUES = st.recursive(
    st.one_of(st.none(), *SCALARS), lambda inner: st.lists(inner, max_size=2).map(tuple), max_leaves=3
)
NAMES = st.sampled_from(["n", "tile", "rank", "config", "config.n", "geometry.rank"])
ROWS = st.lists(st.tuples(st.dictionaries(NAMES, st.one_of(SCALARS)), st.dictionaries(NAMES, VALUES)), max_size=4)


def table_of(rows):
    keys = [pa.array([as_key(row[side]) for row in rows], pa.string()) for side in (0, 1)]
    return pa.table({"geometry": keys[0], "config": keys[1], "rank": pa.array(range(len(rows)), pa.int64())})


def holds(column, values):
    """Whether it has every value exactly, or else the text of every one."""
    cells = list(map(as_value, column.to_pylist()))
    if column.type == pa.string():
        return cells == [None if value is None else value_text(value) for value in values]
    return cells == values and [type(one) is bool for one in cells] == [type(one) is bool for one in values]


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(ROWS)
def test_every_name_gets_one_column_of_its_own_that_loses_nothing(rows):
    half = table_of(rows)
    before, rows = pa.concat_tables([half, half]), rows * 2  # two chunks, and each key twice

    after = expanded(before, {}, ())

    names = after.column_names
    assert len(set(names)) == len(names)
    assert after.select(before.column_names) == before
    for side, titles in enumerate([names[1 : names.index("config")], names[names.index("config") + 1 : -1]]):
        for name, title in zip(sorted({name for row in rows for name in row[side]}), titles, strict=True):
            assert title.endswith(name)
            assert holds(after[title], [row[side].get(name) for row in rows])


@pytest.mark.parametrize(
    ("values", "kind", "cells"),
    [
        ([1, None, 2**63 - 1], pa.int64(), None),
        ([1, 0.5], pa.float64(), None),
        ([True, None], pa.bool_(), None),
        ([(1, 2), None, ()], pa.list_(pa.int64()), [[1, 2], None, []]),
        ([None], pa.null(), None),
        ([1, 2**64], pa.string(), ["1", str(2**64)]),
        ([2**53 + 1, 0.5], pa.string(), [str(2**53 + 1), "0.5"]),
        ([True, 1], pa.string(), ["true", "1"]),
        ([4, "auto", None], pa.string(), ["4", "auto", None]),
        ([(1, "x"), (2,)], pa.string(), ["(1,x)", "(2,)"]),
        (["\ud800"], pa.string(), ["\\ud800"]),
    ],
)
def test_a_columns_type(values, kind, cells):
    column = typed(values)

    assert (column.type, column.to_pylist()) == (kind, cells or values)


def test_a_taken_name_gets_its_source_in_front_and_the_specs_order_holds():
    table = table_of([({"rank": 2, "n": 8}, {"n": 4, "a": 1, "z": 0, "rank": 3})])

    names = expanded(table, {"rank": int, "n": int}, ["z", "unused", "n"]).column_names

    assert names == ["geometry", "geometry.rank", "n", "config", "z", "config.n", "a", "config.rank", "rank"]
