import enum
import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import warptune as wt
from warptune.tasks.core.devices import cpu_device
from warptune.tasks.core.errors import ShapesError, SpecError
from warptune.tasks.core.fields import make_geometry
from warptune.tasks.core.values import as_key, as_text, from_key
from warptune.tasks.spec.loading import load_spec
from warptune.tasks.spec.space import Constraint, Space

seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)
floats = st.floats(-1e300, 1e300)
scalars = st.sampled_from([0, 1, 1.0, True, "1"]) | floats | st.text(max_size=3)
FIELDS = {"n": wt.Field(int), "x": wt.Field(float), "t": wt.Field(bool, False), "s": wt.Field(str, "a")}


def solver(**keywords):
    return wt.Python(name="s", call=print, **keywords)


@seeded
@given(st.dictionaries(st.sampled_from("abc"), st.lists(scalars, min_size=1, max_size=4)), st.text(max_size=2))
def test_a_space_numbers_every_config_once(params, seed):
    params = solver(params=params).params
    space = Space(params)
    configs = [dict(zip(params, values, strict=True)) for values in itertools.product(*params.values())]
    assert [space.key(index) for index in range(space.size)] == list(map(as_key, configs))
    assert [space.index_of_key(as_key(config)) for config in configs] == list(range(space.size))
    assert sorted(space.shuffled(seed)) == list(range(space.size))
    assert space.index({**configs[0], "a": "elsewhere"}) is None


def test_a_huge_space_costs_nothing():
    space = Space({f"p{n}": range(10) for n in range(30)})
    drawn = list(itertools.islice(space.shuffled("seed"), 100))
    assert len(set(drawn)) == 100 and [space.index(space.config(index)) for index in drawn] == drawn
    assert drawn == list(itertools.islice(space.shuffled("seed"), 100))


def test_numpy_and_enum_values_are_found_again_in_the_db():
    params = {"a": np.arange(2), "b": enum.IntEnum("B", "X Y"), "c": enum.StrEnum("C", "X Y"), "d": {"x", 2, 1}}
    space = Space(solver(params=params).params)
    assert space.key(0) == '{"a":0,"b":1,"c":"x","d":1}'
    assert [space.index_of_key(space.key(index)) for index in range(24)] == list(range(24))


@pytest.mark.parametrize("read", [lambda g: g.n, lambda g: g.get("n", 0), lambda g: vars(g).get("n", 0)])
def test_a_constraint_is_not_remembered_across_geometries_that_it_reads(read):
    limited = solver(params={"a": [1, 5]}, valid=lambda g, c: c.a == 1 or c.a <= read(g))
    constraint = Constraint(limited, Space(limited.params), cpu_device())
    answers = [constraint.allows(wt.Values({"n": n}), index) for n in (2, 9) for index in (0, 1)]
    assert answers == [True, False, True, True]


def test_parameters_may_be_named_like_a_dicts_methods():
    config = {"items": 4, "keys": 2}
    assert wt.Values(config).items == 4 and wt.Values(config) == config == from_key(as_key(wt.Values(config)))


@seeded
@given(st.integers(-(2**63) + 1, 2**63 - 1), floats, st.booleans())
def test_a_geometry_survives_text_and_json(n, x, t):
    geometry = make_geometry(FIELDS, {"t": t, "x": x, "n": n}, "here")
    assert list(geometry.items()) == [("n", n), ("x", x), ("t", t), ("s", "a")]
    for again in (dict(pair.split("=") for pair in as_text(geometry).split(",")), from_key(as_key(geometry))):
        assert as_key(make_geometry(FIELDS, again, "here")) == as_key(geometry)


@seeded
@given(st.sampled_from([*FIELDS, "other"]), st.none() | st.floats() | st.integers() | st.text() | st.lists(scalars))
def test_any_value_gives_a_typed_geometry_or_a_message(name, value):
    try:
        geometry = make_geometry(FIELDS, {"n": 1, "x": 1, name: value}, "here")
    except ShapesError as error:
        assert str(error).startswith("here: ") and name in str(error)
    else:
        assert [type(value) for value in from_key(as_key(geometry)).values()] == [int, str, bool, float]


def test_a_field_is_stored_as_json_however_it_was_written():
    field = wt.Field(int, np.int64(2), choices=np.arange(1, 4), minimum=np.int32(1))
    assert wt.Field.from_json(json.loads(json.dumps(field.to_json()))) == field == wt.Field(int, 2, [1, 2, 3], 1)


SPEC = """import warptune as wt
op = wt.Operation(**dict(name="op", fields={{"n": int}}, arguments=print, reference=print,
                         solvers=[wt.Python(name="s", call=print)]) | dict({}))
"""


def test_a_spec_saved_on_windows_with_a_generator_of_shapes(tmp_path):
    text = SPEC.format("shapes=({'n': n} for n in (1, 2))")
    (tmp_path / "spec.py").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_spec(tmp_path / "spec.py")[0].shapes == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ("name=1 / 0", "line 3: ZeroDivisionError"),
        ("name=exit(1)", "SystemExit"),
        ("name=)", "SyntaxError"),
        ("shapes={'n': 1}", "list of dicts"),
        ("shapes=[{'m': 1}]", "unknown field 'm'"),
        ("fields={'n': list}", "int, float, bool or str"),
        ("fields={'n': wt.Field(int, choices=['a'])}", "choice must be a whole number"),
        ("fields={'n': wt.Field(int, minimum='low')}", "minimum must be a number"),
        ("fields={'n': wt.Field(int, 0, minimum=1)}", "default must be at least 1"),
        ("rtol=-1", "rtol must be a number"),
        ("solvers=[]", "at least one"),
        ("solvers=[wt.Python(name='s', call=print, params={'a': 4})]", r"as in \[4\]"),
        ("solvers=[wt.Python(name='s', call=print, params={'a': [4]}, default={'a': 5})]", "outside the space"),
        ("solvers=[wt.C(name='s', source='k.c', entry='k', params={'a': ['1 // 2']})]", "cannot be a macro"),
    ],
)
def test_mistakes_name_the_file_and_the_cause(tmp_path, keywords, message):
    (tmp_path / "spec.py").write_text(SPEC.format(keywords))
    with pytest.raises(SpecError, match=rf"spec\.py.*{message}"):
        load_spec(tmp_path / "spec.py")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [int, float])
@pytest.mark.parametrize("number", [np.float16(3), np.float32(3), np.int8(3)], ids=repr)
def test_a_narrow_numpy_number_converts_without_a_warning(kind, number):
    assert repr(wt.Field(kind).convert(number)) == repr(kind(3))
