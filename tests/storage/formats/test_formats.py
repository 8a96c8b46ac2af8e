import bz2
import gzip
import json
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warptune.storage.db.perfdb import PerfDb
from warptune.storage.formats.imported import open_foreign
from warptune.storage.formats.kernel_tuner.reader import parse_cache
from warptune.storage.formats.miopen.keys import dashed_key, device_of, parse_key, x_key
from warptune.storage.formats.registry import FORMATS, list_conflicts, read_foreign
from warptune.storage.merge import merge
from warptune.storage.queries.selection import select
from warptune.tasks.builtins.conv import conv
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.records import Trial

DASHED = "6-4-5-3x1-8-9-11-2-1x0-2x2-1x1-0-NHWC-NHWC-NHWC-FP16-B_g2"
X_KEY = "2x6x4x5x1x3x1x1x8x2x1x0x0x2x2x0x1x1x0x0x2xNHWCxFP16xB"
ALGORITHM = "miopenConvolutionBwdDataAlgoDirect"
FIND, PERF = "gfx90a68.HIP.fdb.txt", "gfx90a68.db.txt"
HEADER = {
    "device_name": "Card",
    "kernel_name": "scale",
    "problem_size": [64, 2],
    "tune_params_keys": ["tile", "order"],
    "tune_params": {"tile": [4, 8], "order": ["a"]},
}


def read_kernel_tuner(path):
    return parse_cache(open_foreign(path))


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def merged(target, *paths):
    merge(paths, target)
    return PerfDb.open(target)


def trials(path):
    return [record for record in read_foreign(path).records if isinstance(record, Trial)]


def find_line(**times):
    return f"{DASHED}=" + ";".join(f"{solver}:{time},16,{ALGORITHM}" for solver, time in times.items()) + "\n"


def open_cache(*entries, **header):
    lines = (f'\n"{tile},a": {json.dumps({"tile": tile, "order": "a", **rest})},' for tile, rest in entries)
    return json.dumps(HEADER | header | {"cache": {}}, indent="")[:-3] + "".join(lines)


def test_a_backward_key_gives_the_forward_geometry_in_convs_fields():
    geometry = parse_key(DASHED)
    assert [geometry[name] for name in conv.fields] == [
        *(2, 8, 9, 11, 6, 3, 1, 1, 0, 2, 2, 1, 1, 2),
        *("backward_data", "NHWC", "float16"),
    ]
    assert x_key(geometry) == X_KEY
    assert parse_key(X_KEY).items() < geometry.items()


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.integers(0, 5000), min_size=22, max_size=22),
    st.sampled_from([2, 3]),
    st.sampled_from(["NCHW", "NCDHW", "NHWC", "NHWC-NHWC-NHWC", "NCHW-NCHW-NCHW", "NCHWc-CHWNc-NCHWc"]),
    st.sampled_from(["FP32-F", "BF16-B_g7", "INT8INT8INT32-W", "FP16-B_g32_ciFP8_cwBF8"]),
)
def test_keys_come_back_equal(numbers, dims, layout, tail):
    take = iter(numbers).__next__
    sizes = [
        "x".join(str(take()) for _ in range(count))
        for count in [1] * (dims + 1) + [dims] + [1] * (dims + 2) + [dims] * 3
    ]
    key = "-".join([*sizes, "0", layout, tail])
    assert dashed_key(parse_key(key)) == key
    today = x_key(parse_key(key)) + "xTF32"
    assert x_key(parse_key(today)) == today


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("gfx90a68.db.txt", "gfx90a68 (gfx90a, 104 CUs)"),
        ("old_gfx942130.HIP.3_2_0_abc.ufdb.txt", "gfx942130 (gfx942, 304 CUs)"),
        ("gfx1030_36_1.1.0.udb", "gfx1030_36 (gfx1030, 36 CUs)"),
        ("gfx115128.db.txt", "gfx115128 (gfx1151, 40 CUs)"),
        ("gfx90a_xnack6e.db", "gfx90a_xnack6e (gfx90a_xnack, 110 CUs)"),
        ("gfx906_60.OpenCL.fdb.txt", "gfx906_60.OpenCL (gfx906, 60 CUs)"),
        ("gfx90a.db.txt", None),
    ],
)
def test_the_device_comes_from_the_name(name, device):
    assert device_of(name, by_backend=True) == device


def test_the_faster_time_wins_in_any_order_and_never_a_zero(write, tmp_path):
    first = write(f"a/{FIND}", find_line(A=0.5, B=0.7, Zero=0, Never=0.0))
    second = write(f"b/{FIND}", find_line(B=0.25, Zero=3))
    third = write(f"c/{FIND}", f"{DASHED}={ALGORITHM}:Old,1e-00,16,rocBlas,<unused>\n")
    for name, paths in (("forth", (first, second, third)), ("back", (third, second, first, second))):
        db = merged(tmp_path / name, *paths)
        assert FORMATS["miopen-finddb"].write(db) == find_line(B=0.25, A=0.5, Old="1e-00", Zero=3, Never=0.0)
        (entry,) = select(db)
        assert (entry.solver, entry.time_us, entry.confirmed, entry.checked) == ("B", 250, False, False)
        assert [line.split(", ")[3].split(",")[0] for line in list_conflicts(db)] == ["B: kept '0.25", "Zero: kept '3"]
        assert not any(trial.checked for trial in db.trials())


def test_without_times_a_users_file_wins_and_then_the_first_text(write, tmp_path):
    paths = [
        write(PERF, f"{X_KEY}=A:1;B<2>:z: <1, 2>;C:\n"),
        write("gfx90a68.cd.pdb.txt", f"{DASHED}=B<2>:y: <1, 2>\n"),
        write("gfx90a68.HIP.3_2.udb.txt", f"{X_KEY}=A:9\n"),
    ]
    for name, order in (("forth", paths), ("back", paths[::-1])):
        db = merged(tmp_path / name, *order)
        assert FORMATS["miopen-perfdb"].write(db) == f"{X_KEY}=A:9;B<2>:y: <1, 2>;C:\n"
        assert len(list_conflicts(db)) == 2


def test_a_file_saved_another_way_is_the_same_run(write):
    text = f"{X_KEY}=A:1;B:2\n{X_KEY}xTF32=A:3\n"
    forms = [
        text,
        text.replace("\n", " \r\n").encode("utf-16"),
        bz2.compress(text.encode()),
        "\n".join(text.split()[::-1]),
    ]
    assert len({read_foreign(write(PERF, form)).run_id for form in forms}) == 1
    assert read_foreign(write("gfx906_60.db.txt", text)).run_id != read_foreign(write(PERF, text)).run_id


def test_bad_lines_are_reported_once_and_the_rest_is_kept(write):
    path = write(
        FIND, "noise\n" * 40 + find_line(A=1).strip() + ";A:2,0,x;B:1,0,miopenConvolutionBw\n" + find_line(A=9)
    )
    notes = read_foreign(path).notes
    assert [(trial.solver, trial.time_us) for trial in trials(path)] == [("A", 1000)]
    assert notes[0] == f"{path}: skipped 40 (not KEY=ID:VALUES): lines 1, 2, 3, 4, 5, ..."
    assert [note.rpartition(": ")[2] for note in notes[1:]] == ["line 41.", "line 42.", "line 41."]


def test_a_mangled_find_db_is_never_taken_for_a_perf_db(write):
    assert [trial.time_us for trial in trials(write(FIND, find_line(A=1).replace(",", ", ")))] == [1000]
    with pytest.raises(StorageError, match="without a time"):
        read_foreign(write(FIND, find_line(A=1).replace(",", "\t")))


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
@pytest.mark.parametrize("compress", [bytes, bz2.compress, gzip.compress])
def test_sqlite_reads_like_text(write, tmp_path, compress, journal):
    columns = (
        "spatial_dim, in_channels, in_h, in_w, in_d, fil_h, fil_w, fil_d, out_channels, batchsize, pad_h, pad_w, "
        "pad_d, conv_stride_h, conv_stride_w, conv_stride_d, dilation_h, dilation_w, dilation_d, bias, group_count, "
        "layout, data_type, direction"
    )
    path = tmp_path / "gfx90a68.db"
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(f"CREATE TABLE config (id, {columns})")
        connection.execute("CREATE TABLE perf_db (id, solver, config, params)")
        connection.execute(f"INSERT INTO config VALUES (7{', ?' * 24})", X_KEY.split("x"))
        connection.execute("INSERT INTO perf_db VALUES (1, 'A', 7, '1,2'), (2, 'B', 7, 'a;b'), (3, 'C', 8, '1')")
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(f"PRAGMA journal_mode = {journal}")
    path.write_bytes(compress(path.read_bytes()))
    imported = read_foreign(path)
    assert imported.records == read_foreign(write(PERF, f"{X_KEY}=A:1,2")).records
    assert [note.rpartition(": ")[2] for note in imported.notes] == ["perf_db row 2.", "perf_db row 3."]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("m,n\n1,2\n", "starts with 'm,n"),
        (b"SQLite format 3\0" + b"\1" * 200, "cannot be read as MIOpen's"),
        (bz2.compress(b"a" * 1000)[:20], "cannot read"),
        ("1-2-3=A:1\n", "not the key of a convolution"),
        (open_cache(), "no results"),
        (open_cache((4, {"time": 1}), tune_params_keys=3), "tune_params_keys"),
        ('{"tune_params": 1, "cache": {"a": {"b": ' + "[" * 100_000, "too deeply"),
    ],
    ids=range(8),
)
def test_a_file_with_nothing_to_read_is_refused(write, content, message):
    with pytest.raises(StorageError, match=message):
        read_foreign(write("file", content))


def test_an_ambiguous_export_lists_the_choices(write, tmp_path):
    db = merged(tmp_path / "db", write(FIND, find_line(A=1)), write("gfx906_60.HIP.fdb.txt", find_line(A=2)))
    with pytest.raises(StorageError, match=r"--device: gfx906_60 .*; gfx90a68"):
        FORMATS["miopen-finddb"].write(db)
    with pytest.raises(StorageError, match="fits --where"):
        FORMATS["miopen-finddb"].write(db, device="gfx906", geometry={"n": ["3"]})
    with pytest.raises(StorageError, match="no miopen-perfdb records"):
        FORMATS["miopen-perfdb"].write(db)
    assert FORMATS["miopen-finddb"].write(db, device="gfx906", geometry={"n": ["2", "3"]}) == find_line(A=2)


def test_a_cache_gives_each_configs_status_and_time(write):
    entries = [
        (4, {"time": 0.5, "times": [0.25, 0.75]}),
        (8, {"time": "CompilationFailedConfig"}),
        (16, {"__error__": "RuntimeFailedConfig"}),
        (32, {"time": float("nan")}),
        (4, {"time": 0.9}),
    ]
    for text in (open_cache(*entries), open_cache(*entries)[:-1] + "}\n}"):
        cache = read_kernel_tuner(write("cache.json", text))
        assert cache.params == {"tile": [4, 8, 16, 32], "order": ["a"]}
        assert [(result.status, result.time_us, result.samples_us) for result in cache.results] == [
            ("ok", 500, (250, 750)),
            ("compile_error", None, ()),
            ("launch_error", None, ()),
            ("untimed", None, ()),
        ]
        assert "a repeated config" in cache.notes[0] and "the time of 1 of" in cache.notes[1]


@pytest.mark.parametrize(("size", "is_noted"), [("callable", True), (None, True), ([64, 8], False)])
def test_a_problem_size_that_is_no_size_is_noted(write, size, is_noted):
    notes = read_foreign(write("cache.json", open_cache((8, {"time": 1.0}), problem_size=size))).notes
    assert any(f'"{size}", which is no size' in note for note in notes) == is_noted


def test_a_cache_cut_anywhere_keeps_its_whole_entries(write):
    first, text = open_cache((4, {"time": 1.5})), open_cache((4, {"time": 1.5}), (8, {"time": 22.5}))
    for length in range(len(first) + 2, len(text) - 1):
        cache = read_kernel_tuner(write("cache.json", text[:length]))
        assert [result.time_us for result in cache.results] == [1500]
        assert "cut short" in cache.notes[0]


def test_a_cache_saved_with_sorted_keys_is_the_same_run(write):
    text = open_cache((4, {"time": 1.5}), (8, {"time": 2}))
    again = json.dumps(json.loads(text[:-1] + "}}"), sort_keys=True, indent=2)
    assert read_foreign(write("a.json", text)) == read_foreign(write("b.json", again))


def test_caches_merge_to_the_faster_entries_with_their_metrics(write, tmp_path):
    first = write("a.json", open_cache((4, {"time": 2, "watts": 7}), (8, {"time": "RuntimeFailedConfig"})))
    second = write("b.json", open_cache((4, {"time": 3}), (8, {"time": 1}), (16, {"__error__": "InvalidConfig"})))
    dbs = merged(tmp_path / "forth", first, second), merged(tmp_path / "back", second, first)
    (text,) = {FORMATS["kernel-tuner"].write(db) for db in dbs}
    entries = [(4, {"time": 2, "watts": 7}), (8, {"time": 1}), (16, {"__error__": "InvalidConfig"})]
    expected = open_cache(*entries, tune_params={"tile": [4, 8, 16], "order": ["a"]})
    assert json.loads(text) == json.loads(expected[:-1] + "}}")
    assert [entry.config for entry in select(dbs[0])] == [{"tile": 8, "order": "a"}]
    assert len(list_conflicts(dbs[0])) == 2


def test_an_import_that_was_cut_short_is_finished_by_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr("warptune.storage.merge._PIECE_ROWS", 2)
    monkeypatch.setattr("warptune.storage.db.compaction.FULL_ROWS", 2)
    line = "64-56-56-3x3-64-56-56-{}-1x1-1x1-1x1-0-NCHW-FP32-F=ConvAsm3x3U:0.5,0,miopenConvolutionFwdAlgoDirect\n"
    source = tmp_path / "gfx90a68.HIP.fdb.txt"
    source.write_text("".join(map(line.format, range(1, 8))))
    merge([source], tmp_path / "db")
    whole = list(PerfDb.open(tmp_path / "db").trials())
    sorted((tmp_path / "db/trials").iterdir())[1].unlink()

    report = merge([source], tmp_path / "db")

    assert (report.new_trials, report.duplicate_trials) == (2, 5)
    assert list(PerfDb.open(tmp_path / "db").trials()) == whole
