import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.perfdb_records import CPU, GPU, contestant, final, operation, start, write_run
from warptune.storage import fileio
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.lookup import resolver
from warptune.storage.lookup.published import read_published, render
from warptune.storage.publish.gate import prepare
from warptune.storage.queries.selection import current_operations, select
from warptune.tasks.core.devices import Device
from warptune.tasks.core.errors import OptionError, ShapesError, StorageError, WarptuneError

H100 = Device("cuda", "NVIDIA H100", "sm_90", 132)
SMALL_H100 = Device("cuda", "NVIDIA H100", "sm_90", 114)
XEON = Device("cpu", "Some Xeon", "x86_64", 8)
LAPTOP = Device("cpu", "Laptop", "arm64", 4)


def publish(db, path):
    prepare(db, path).write()


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    path = tmp_path_factory.mktemp("db")
    write_run(
        path,
        start(operation(), operation(device=CPU, default_solver="plain", default_config={})),
        final(contestant(2, 1.0), contestant(1, 2.0), default=1),
        final(contestant(3, 1.0), n=8),
        final(contestant(4, 9.0), device=CPU),
        final(contestant(5, 9.0), device=CPU, n=16),
    )
    return PerfDb.open(path)


@pytest.fixture(scope="module")
def text(db, tmp_path_factory):
    path = tmp_path_factory.mktemp("published") / "tuned.json"
    publish(db, path)
    return path.read_text()


def read(folder, data):
    (folder / "tuned.json").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_published(folder / "tuned.json")


def test_the_file_has_one_entry_a_line_and_ignores_order(db, text, tmp_path):
    lines = [json.loads(line.rstrip(",")) for line in text.splitlines() if '"geometry"' in line]
    assert lines == json.loads(text)["entries"] == [entry.to_json() for entry in select(db)]

    learnt = [json.loads(text)[name] for name in ("heuristics", "rules")]
    assert render(reversed(current_operations(db).values()), reversed(select(db)), *learnt).decode() == text
    publish(db, tmp_path / "new" / "again.json")
    assert (tmp_path / "new" / "again.json").read_text() == text


def test_publishing_keeps_links_and_permissions_and_refuses_a_folder(db, text, tmp_path):
    (tmp_path / "real").touch(0o640)
    (tmp_path / "link").symlink_to("real")
    publish(db, tmp_path / "link")

    assert ((tmp_path / "real").read_text(), (tmp_path / "real").stat().st_mode & 0o777) == (text, 0o640)
    with pytest.raises(StorageError, match="is a folder"):
        publish(db, tmp_path)
    with pytest.raises(StorageError, match="cannot write"):
        publish(db, tmp_path / "real" / "under.json")


@pytest.mark.parametrize(
    ("records", "why"),
    [([], "no runs"), ([start()], "as far as a final"), ([start(operation("b2")), final(contestant(1, 1.0))], "stale")],
)
def test_nothing_to_publish_says_why_and_leaves_the_file(tmp_path, records, why):
    write_run(tmp_path / "db", *records)
    (tmp_path / "tuned.json").write_text("old")

    with pytest.raises(StorageError, match=why):
        publish(PerfDb.open(tmp_path / "db"), tmp_path / "tuned.json")
    assert (tmp_path / "tuned.json").read_text() == "old"


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent=3, sort_keys=True).replace(".0,", ","),
        lambda text: text.replace('"solver"', '"note": ["' + "[" * 99 + '\\""], "solver"'),
    ],
)
def test_a_resaved_file_reads_the_same(db, text, tmp_path, save):
    assert read(tmp_path, save(text)).entries == select(db)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: "", "line 1, column 1: not JSON"),
        (lambda text: text[:-20], "not JSON"),
        (lambda text: b"PAR1\xff\xfe", "cannot be read as JSON"),
        (lambda text: "[]", "must be an object"),
        (lambda text: "{}", 'has no "format"'),
        (lambda text: "[" * 100_000, "deeper than the limit"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "format 2.*Upgrade"),
        (lambda text: text.replace('"time_us": 1.0', '"time_us": NaN'), 'entry 1: "time_us" must be a number'),
        (lambda text: text.replace('"n": 8', '"n": 64'), "entries 1 and 2 give different answers"),
        (lambda text: text.replace('"n": 8', '"n": 8, "n": 9'), "'n' twice"),
        (lambda text: text.replace('"n": 8', '"q": 8'), "entry 1: unknown field 'q'"),
        (lambda text: text.replace('"int"', '"complex"'), "must be int, float, bool or str"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(text, tmp_path, spoil, message):
    with pytest.raises(StorageError, match=f"tuned.json.*{message}"):
        read(tmp_path, spoil(text))


def test_a_missing_or_huge_file_is_refused(text, tmp_path, monkeypatch):
    with pytest.raises(StorageError, match="no such file"):
        read_published(tmp_path / "missing.json")
    monkeypatch.setattr(fileio, "MAX_BYTES", 100)
    with pytest.raises(StorageError, match="larger than the limit"):
        read(tmp_path, text)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    st.integers(0, 1000),
    st.sampled_from([None, True, -1, 10**400, 1.5, float("nan"), "", "x", [], [[]], {}, {"a": []}]),
)
def test_any_wrong_value_gives_an_answer_or_a_clear_error(text, tmp_path_factory, index, value):
    document = json.loads(text)
    spots = list(places(document))
    holder, key = spots[index % len(spots)]
    holder[key] = value
    try:
        answer = read(tmp_path_factory.getbasetemp(), json.dumps(document)).lookup("scale", {"n": 64}, GPU)
    except WarptuneError:
        return
    assert json.loads(json.dumps(answer.to_json(), allow_nan=False))["match"] in ("exact", "predicted", "default")


def test_an_exact_answer_is_the_entry(db, text, tmp_path):
    answer = read(tmp_path, text).lookup("scale", {"n": "64"}, "h100")

    assert answer.to_json() == select(db)[1].to_json() | {"match": "exact"}


@pytest.mark.parametrize(
    ("machine", "n", "device", "solver", "config", "why"),
    [
        ([H100, XEON], 64, H100, "tiled", {"tile": 2}, ""),
        ([H100, XEON], 16, XEON, "tiled", {"tile": 5}, ""),
        ([H100, XEON], 7, H100, "tiled", {"tile": 3}, "was not tuned on NVIDIA"),
        ([XEON], 8, XEON, "tiled", {"tile": 5}, "n=8,dtype=float32 was tuned only on other devices"),
        ([SMALL_H100, LAPTOP], 64, SMALL_H100, "tiled", {"tile": 1}, "only on other devices"),
        ([LAPTOP], 7, LAPTOP, "plain", {}, "scale was tuned only on other devices"),
    ],
)
def test_only_this_machines_devices_answer(text, tmp_path, monkeypatch, machine, n, device, solver, config, why):
    monkeypatch.setattr(resolver, "local_devices", lambda *_: machine)

    answer = read(tmp_path, text).lookup("scale", {"n": n}, None).to_json()

    assert (answer["device"], answer["solver"], answer["config"]) == (device.id, solver, config)
    miss = "predicted" if device in (H100, XEON) else "default"
    assert (answer["match"], answer["time_us"] is None) == ((miss, True) if why else ("exact", False))
    assert why in answer.get("why", "")


def test_bad_questions_are_explained(text, tmp_path):
    published = read(tmp_path, text)

    assert published.lookup("scale", {"n": 64}, "A100").match == "default"
    with pytest.raises(OptionError, match="Did you mean 'scale'"):
        published.lookup("scal", {"n": 64}, GPU)
    with pytest.raises(OptionError, match="fits several devices"):
        published.lookup("scale", {"n": 64}, "s")
    with pytest.raises(ShapesError, match="n must be a whole number"):
        published.lookup("scale", {"n": "big"}, GPU)


def test_programs_import_neither_numpy_nor_arrow():
    script = "import sys, warptune.storage.lookup.published; print({'numpy', 'pyarrow', 'ray'} & set(sys.modules))"

    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("member", ['"choices": [%s]', '"default": %s'])
def test_nesting_of_any_depth_is_refused_by_name(tmp_path, member):
    path, most = tmp_path / "deep.json", sys.getrecursionlimit()
    for depth in [*range(most - 150, most), 100_000]:
        field = '{"type": "int", ' + member % ("[" * depth + "]" * depth) + "}"
        path.write_text('{"format": 1, "operations": {"a": {"fields": {"m": ' + field + "}}}}")
        with pytest.raises(StorageError, match=r"deep\.json"):
            read_published(path)
