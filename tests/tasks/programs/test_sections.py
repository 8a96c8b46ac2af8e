import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warptune.tasks.programs.sections import MAX_NAMES, parse_sections

QUICK = settings(derandomize=True, max_examples=100, deadline=None)
AMOUNT = st.integers(0, 10**9)
LINE = st.fixed_dictionaries({"name": st.sampled_from("abc"), "seconds": AMOUNT}, optional={"flops": AMOUNT})
ANYTHING = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=3)


@QUICK
@given(st.lists(LINE), st.sampled_from(["\n", "\r\n", "\n\n"]))
def test_lines_of_one_name_add_up(lines, ending):
    sections = parse_sections(ending.join(map(json.dumps, lines)).encode(), 3, "node")
    assert [section.name for section in sections] == list(dict.fromkeys(line["name"] for line in lines))
    for section in sections:
        own = [line for line in lines if line["name"] == section.name]
        assert (section.seconds, section.flops) == tuple(
            sum(one.get(k, 0) for one in own) for k in ("seconds", "flops")
        )
        assert (section.rank, section.host) == (3, "node")


@QUICK
@given(st.sampled_from(["name", "seconds", "bytes", "shape"]), ANYTHING)
def test_any_value_is_read_or_refused_by_line(key, value):
    try:
        (section,) = parse_sections(json.dumps({"name": "a", "seconds": 1} | {key: value}).encode(), 0, "")
    except ValueError as error:
        assert str(error).startswith("line 1: ")
    else:
        assert getattr(section, key) == pytest.approx(tuple(value) if key == "shape" else value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"took 3 s", "line 2: not a JSON object: took 3 s"),
        (b"\xff\x00", "not a JSON object"),
        (b"[" * 4000, "not a JSON object"),
        (b'{"name": "a", "seconds": 1, "flop": 2}', "Did you mean 'flops'"),
        (b'{"name": "a"}', 'and "seconds"'),
        (b'{"name": "a", "seconds": NaN}', '"seconds" must be a number'),
        (b'{"name": "a", "seconds": -1}', '"seconds" must be a number'),
        (b'{"name": "a", "seconds": 1, "shape": [1.5]}', "list of sizes"),
        (b"\n".join(b'{"name": "%d", "seconds": 1}' % n for n in range(MAX_NAMES)), "may have 256 names"),
    ],
    ids=range(9),
)
def test_a_malformed_line_is_named(line, message):
    with pytest.raises(ValueError, match=message):
        parse_sections(b'{"name": "ok", "seconds": 1}\n' + line, 0, "")
