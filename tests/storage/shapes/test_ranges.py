import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warptune.storage.shapes import parse_shape
from warptune.tasks.core.errors import ShapesError
from warptune.tasks.core.fields import Field

FIELDS = {"m": Field(int), "n": Field(int, 1), "name": Field(str, "x")}


def points(text):
    return [(shape.geometry["m"], shape.geometry["n"]) for shape in parse_shape(text, FIELDS)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("m=64", [(64, 1)]),
        (" n = 2, m=3,", [(3, 2)]),
        ("m=3 n=2", [(3, 2)]),
        ("m=128..1000*2", [(128, 1), (256, 1), (512, 1)]),
        ("m=64..192+64,n=7", [(64, 7), (128, 7), (192, 7)]),
        ("m=1..2,n=4..8*2", [(1, 4), (1, 8), (2, 4), (2, 8)]),
    ],
)
def test_values_and_ranges(text, expected):
    assert points(text) == expected


def test_text_is_never_a_range():
    assert parse_shape("m=1,name=1..3", FIELDS)[0].geometry["name"] == "1..3"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "m is missing"),
        ("64x64", "not name=value"),
        ("m=1,024", "'024' is not name=value"),
        ("m=1,m=2", "given twice"),
        ("m=1,q=2", "unknown field 'q'"),
        ("m=8..1", "ends before it starts"),
        ("m=0..8*2", "never grow"),
        ("m=1..8*1", "never grow"),
        ("m=1..8+0", "step of 1 or more"),
        ("m=1..", "not a range"),
        ("m=1..1000,n=1..1000", "over 100,000 shapes"),
        ("m=-9999999999999999999..9999999999999999999", "over 100,000 shapes"),
    ],
)
def test_a_refusal_names_the_flag_and_the_cause(text, message):
    with pytest.raises(ShapesError, match=f"^--shape .*{message}"):
        parse_shape(text, FIELDS)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(1, 300), st.integers(0, 300), st.integers(2, 9))
def test_a_range_holds_exactly_the_values_that_its_step_reaches(first, span, step):
    within = range(first, first + span + 1)
    assert [m for m, _ in points(f"m={first}..{within[-1]}+{step}")] == [m for m in within if (m - first) % step == 0]
    powers = {first * step**power for power in range(10)}
    assert [m for m, _ in points(f"m={first}..{within[-1]}*{step}")] == [m for m in within if m in powers]
