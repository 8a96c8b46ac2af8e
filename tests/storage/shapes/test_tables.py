import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warptune.storage.shapes import Shape, combine, read_shapes, reading
from warptune.tasks.core.errors import ShapesError
from warptune.tasks.core.fields import Field

FIELDS = {"m": Field(int, minimum=1), "n": Field(int), "a_t": Field(bool, False), "alpha": Field(float, 1.0)}
DEEPBENCH = Path(__file__).parents[4] / "shared/formats/deepbench/gemm_inference_server.csv"


def shape(m, n, weight=1, **rest):
    return Shape({"m": m, "n": n, "a_t": False, "alpha": 1.0} | rest, weight)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("shapes") / "sizes.txt"

    def read(content, fields=FIELDS):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_shapes(path, "gemm", fields)

    return read


SAME = {
    "csv": "m,n\n5124,7\n35,8\n",
    "no final newline": "m,n\n5124,7\n35,8",
    "tsv": "m\tn\n5124\t7\n35\t8\n",
    "semicolons": "sep=;\nm;n\n5.124;7,0\n35;8\n",
    "spaces": "   m  n\n5124  7\n  35  8\n",
    "markdown": "| m | n |\n|---|--:|\n| 5124 | 7 |\n| 35 | 8 |\n",
    "excel": b'\xef\xbb\xbfSizes,,\r\n,,\r\n M ,N,\r\n"5,124",7.0,\r\n,,\r\n35,8,\r\n',
    "utf-16": "m\tn\r\n5124\t7\r\n35\t8\r\n".encode("utf-16"),
    "latin-1 title": "Größen für m und n\nm,n\n5124,7\n35,8\n".encode("cp1252"),
    "old mac": "m,n\r5124,7\r35,8\r",
    "pandas": ",m,n\n0,5124,7\n1,35,8\n",
    "savetxt": "# m,n\n5.124000000000000000e+03,7.0e+00\n35,8\n",
    "joined with cat": "m,n\n5124,7\n\ufeffn,m\n8,35\n",
    "comments": "# m, n\nm,n\n5124,7\n#1,1\n35,8\n",
    "empty cells": "m,n,A T\n5124,7,\n35,8,FALSE\n",
    "json": '[{"m": 5124, "n": 7}, {"n": "8", "m": 35.0, "alpha": null}]',
    "wrapped json": '// mine\n{"shapes": [{"m": 5124, "n": 7}, {"m": 35, "n": 8}]}',
    "json lines": '{"m": 5124, "n": 7}\n\n{"geometry": {"m": 35, "n": 8}}\n',
    "other columns": "Sizes, by m, n\nlayer,m,2d,n,note\nup,5124,0,7,\nMLP,,,,\nlayer,m,2d,n,note\nm,35,1,8,x\n",
    "other columns, joined": "m,n,us\n5124,7,1.000\nn,m\n8,35\n",
    "a total": "layer,m,n\nup,5124,7\ndown,35,8\nTotal,5159,15\n",
    "other keys": '{"v": [1], "shapes": [{"m": 5124, "n": 7, "x": {}}, {"geometry": {"m": 35, "n": 8}, "us": 2}]}',
    "fenced": '```json\n[{"m": 5124, "n": 7},\n {"m": 35, "n": 8}]\n```\n',
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_a_file_reads_the_same_however_it_was_saved(read, content):
    assert read(content).shapes == [shape(5124, 7), shape(35, 8)]


def test_repeats_add_to_the_weight_of_the_first(read):
    found = read("m,n,a_t,weight\n2,1,0,\n1,1,0,0.5\n2,1.0,false,3\n2,1,1,1\n")
    assert found.shapes == [shape(2, 1, 4), shape(1, 1, 0.5), shape(2, 1, a_t=True)]


def test_a_field_named_weight_is_a_field(read):
    found = read("weight\n5\n5\n", {"weight": Field(int)})
    assert found.shapes == [Shape({"weight": 5}, 2)]
    assert read(json.dumps([found.shapes[0].to_json()]), {"weight": Field(int)}).shapes == found.shapes


def test_fields_that_differ_in_case_stay_apart(read):
    assert read("N,n\n1,2\n", {"n": Field(int), "N": Field(int)}).shapes == [Shape({"n": 2, "N": 1})]


def test_skipped_lines_are_counted_and_explained(read):
    notes = [note.partition(": ")[2] for note in read("Title\n\nm,n\n# a\n1,2\n# b\nm,n\n").notes]
    assert notes == [
        "skipped 1 line (above the header): line 1.",
        "skipped 2 lines (comment): lines 4, 6.",
        "skipped 1 line (another header): line 7.",
    ]


@pytest.mark.parametrize(
    ("content", "alpha"),
    [("m;n;alpha\n1;1;0,125", 0.125), ("m;n;alpha\n1;1;1.234,5", 1234.5), ('m,n,alpha\n1,1,"1,234.5"', 1234.5)],
)
def test_decimal_commas_and_points(read, content, alpha):
    assert read(content).shapes == [shape(1, 1, alpha=alpha)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("m,n,alhpa\n1,2,3\n", "line 1: unknown column 'alhpa' for gemm.*'alpha'.*--column alhpa=alpha"),
        ("m,n,note\n1,2\n", "line 2: no cell for an ignored column"),
        ('{"x": 1}', "no key names a field"),
        ("m,n,M\n1,2,3\n", "'m' is there twice"),
        ("m\n1\n", "needs a column 'n'"),
        ("1,2\n3,4\n", "no header"),
        ("m,nn\n1,2\nm,n\n3,4\n", "line 2 looks like a shape"),
        ("m,n\n1,2\n3\n", "line 3: no cell for n"),
        ("m,n\n1,024,2\n", "line 2: cell 3"),
        ("m,n\n0,2\n", "line 2: m must be at least 1"),
        ("m,n\n1.5,2\n", "m must be a whole number"),
        ("m,n\n9223372036854775808,2\n", "m must be from -9,223,372,036,854,775,807 to"),
        ("m,n\n1,2\n#DIV/0!,2\n", "line 3: m must be a whole number"),
        ("m,n\n1,2\n#N/A,2\n", "line 3: m must be a whole number"),
        ("m,n\n1,2\n####,2\n", "line 3: m must be a whole number"),
        ("m;n\n1.000;2\n", "ambiguous. Write 1000 or 1"),
        ("m;n;alpha\n1;2;1,250\n", "ambiguous. Write 1250 or 1.25"),
        ("m;n;weight\n1;2;1.500\n", "ambiguous"),
        ("m,n\n1.05E+06,2\n", "rounded"),
        ('m,n\n"1,2\n', "line 2.*quote"),
        ("m,n,weight\n1,2,0\n", "weight must be more than 0"),
        ("m,n,weight\n1,2,nan\n", "weight must be a number"),
        ("m,n\n", "holds no shapes"),
        ("", "holds no shapes"),
        (b"PK\x03\x04...", "Save it as CSV"),
        (b"m,n\n1,2\xa0\n", "not UTF-8"),
        ('[{"m": 1, "n": 2, "m": 3}]', "'m' is there twice"),
        ('[{"m": 1, "n": 2}, {"m": 1, "nn": 2}]', "item 2.*unknown key 'nn'"),
        ('{"m": 1, "n": 2}\n{"m": true, "n": 2}', "line 2: m must be a whole number"),
        ('{"geometry": {"m": 1}, "n": 2}', "n is missing"),
        ('{"geometry": {"m": 1, "n": 2}, "a_t": true}', "beside 'geometry'"),
        ("[[1, 2]]", "expected an object"),
        ('[{"m": 1, "n": 2},]', "no comma"),
        ('[{"m": 1, "n": 2}', "ends early"),
        pytest.param("[" * 100_000, "nests too deeply", id="deep"),
        pytest.param('{"m": ' + "9" * 10_000 + "}", "endless number", id="long"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(read, content, message):
    with pytest.raises(ShapesError, match=f"sizes.txt.*{message}"):
        read(content)


def test_missing_and_oversized_files_are_refused(read, tmp_path, monkeypatch):
    with pytest.raises(ShapesError, match=r"gone\.csv.*No such file"):
        read_shapes(tmp_path / "gone.csv", "gemm", FIELDS)
    monkeypatch.setattr(reading, "MAX_FILE_BYTES", 2**20)
    with pytest.raises(ShapesError, match="over 1 MB"):
        read("m,n\n" + "1,2\n" * 2**18)


shapes = st.builds(
    shape, st.integers(1, 2**62), st.integers(-3, 3), st.integers(1, 10**6), a_t=st.booleans(), alpha=st.floats(-1, 1)
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(shapes, min_size=1, max_size=6), st.sampled_from(",\t;"), st.sampled_from([0, csv.QUOTE_ALL]))
def test_written_shapes_come_back(read, written, delimiter, quoting):
    text = io.StringIO()
    rows = [[*FIELDS, "weight"], *([*item.geometry.values(), item.weight] for item in written)]
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(rows)
    assert read(text.getvalue()).shapes == combine([written])
    assert read(json.dumps([item.to_json() for item in written])).shapes == combine([written])


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from(["", "m,n\n", "m n\n", '{"m":']), st.text('mn,;|\t "#1.0e-[]{}:\n\r\0²é', max_size=30))
def test_any_text_gives_typed_shapes_or_a_message(read, start, rest):
    try:
        found = read(start + rest)
    except ShapesError as error:
        assert "sizes.txt" in str(error)
    else:
        assert {type(item.geometry["m"]) for item in found.shapes} == {int}


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.lists(st.builds(shape, st.integers(1, 3), st.just(1), st.integers(1, 9)))))
def test_combine_keeps_the_order_and_the_total_weight(lists):
    flat = [item for items in lists for item in items]
    combined = combine(lists)
    assert [item.geometry["m"] for item in combined] == list(dict.fromkeys(item.geometry["m"] for item in flat))
    assert sum(item.weight for item in combined) == sum(item.weight for item in flat)


@pytest.mark.skipif(not DEEPBENCH.exists(), reason="needs ../shared")
def test_deepbench():
    fields = dict.fromkeys("mnk", Field(int)) | dict.fromkeys(("a_t", "b_t"), Field(bool, False))
    found = read_shapes(DEEPBENCH, "gemm", fields)
    assert (len(found.shapes), found.notes) == (75, [])


def test_imports_no_heavy_library():
    code = "import sys, warptune.storage.shapes; print(*{'numpy', 'pyarrow', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"


def test_a_flag_may_be_written_with_a_decimal_point(tmp_path):
    (tmp_path / "shapes.csv").write_text("m,n,a_t\n1,2,1.0\n1,3,0.0\n")
    assert [shape.geometry["a_t"] for shape in read_shapes(tmp_path / "shapes.csv", "gemm", FIELDS).shapes] == [
        True,
        False,
    ]


def test_nesting_of_any_depth_is_refused_by_name(tmp_path):
    path, most = tmp_path / "deep.json", sys.getrecursionlimit()
    for depth in [*range(most - 150, most), 100_000]:
        path.write_text('[{"m": ' + "[" * depth + "]" * depth + "}]")
        with pytest.raises(ShapesError, match=r"deep\.json"):
            read_shapes(path, "op", {"m": Field(int)})
