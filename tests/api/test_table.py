import fcntl
import json
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import warptune as wt
from support.perfdb_records import GPU
from support.projects import SCALE_C, SCALE_SPEC
from support.tuned import publish, tuned
from warptune import misses, table
from warptune.storage.lookup.published import read_published
from warptune.storage.shapes import read_shapes
from warptune.tasks.builder.builds import make_build
from warptune.tasks.core.devices import cpu_device
from warptune.tasks.core.errors import OptionError, ShapesError, StorageError
from warptune.tasks.spec.loading import load_spec

FIELDS = {"n": wt.Field(int)}
CONFIGS = [("loop", {"waste": waste}) for waste in (9, 4, 0)]
DEFAULT = 'default={"waste": 9}'


@pytest.fixture
def file(tmp_path):
    """Tuned on this CPU for n of 100 and 1000: waste 0 is best, then 4, then the default."""
    for name, text in {"scale.py": SCALE_SPEC, "scale.c": SCALE_C, "factor.h": "#define FACTOR 2\n"}.items():
        (tmp_path / name).write_text(text)
    (operation,) = load_spec(tmp_path / "scale.py")
    builds = {"loop": make_build(operation, operation.solvers[0], cpu_device()).id}
    shapes, where = operation.shapes, {"name": "scale", "device": cpu_device().id, "builds": builds}
    publish(tmp_path, tuned(FIELDS, shapes, CONFIGS, lambda g, s, c: 1.0 + c["waste"], **where))
    return tmp_path / "tuned.json"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def ask(table, n):
    answer = table.select("scale", n=n)
    return answer.config["waste"], answer.match


def python(script, *arguments):
    return subprocess.check_output([sys.executable, "-c", script, *map(str, arguments)], text=True)


def weights(path):
    return {shape.geometry["n"]: shape.weight for shape in read_shapes(path, "scale", FIELDS).shapes}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("has_spec", [False, True])
def test_an_entry_then_a_prediction_that_ends_with_the_default(file, has_spec):
    table = wt.load(file, spec=file.with_name("scale.py") if has_spec else None)

    assert [ask(table, n) for n in (100, np.int64(100), "100", 7)] == [(0, "exact")] * 3 + [(0, "predicted")]
    assert [choice.config["waste"] for choice in table.select("scale", n=7).ranking] == [0, 4, 9, 9]
    with pytest.raises(ShapesError, match="n must be a whole number"):
        table.select("scale", n=[1])
    with pytest.raises(OptionError, match="Did you mean 'scale'"):
        table.select("scal", n=1)


def test_without_the_spec_a_solver_that_may_not_apply_comes_last_and_never_silently(tmp_path):
    def time_us(g, solver, config):
        return {"any": 2.0, "narrow": 1.0 if g["n"] <= 32 else None}[solver]

    shapes, configs = [{"n": n} for n in (8, 16, 32, 4096)], [("any", {}), ("narrow", {})]
    publish(tmp_path, tuned(FIELDS, shapes, configs, time_us, conditional=("narrow",)))
    blind, checked = (wt.load(tmp_path / "tuned.json", device=GPU, legal=legal) for legal in (None, lambda *_: True))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [checked.select("op", n=33).solver, *(blind.select("op", n=n).solver for n in (33, 32))] == [
            "narrow",
            "any",
            "narrow",
        ]
        assert not caught
        assert all("'narrow' applies to some geometries only" in blind.select("op", n=n).why for n in (1, 31))

    assert [(one.category, one.filename) for one in caught] == [(wt.TableWarning, __file__)]


def test_no_caller_can_change_anothers_answer(file):
    config = wt.load(file).select("scale", n=100).config

    with pytest.raises(TypeError, match="cannot be changed"):
        config["waste"] = 1
    assert (json.dumps(config), pickle.loads(pickle.dumps(config))) == ('{"waste": 0}', {"waste": 0})


def test_the_callback_takes_the_first_legal_config(file):
    table = wt.load(file, legal=lambda operation, geometry, solver, config: config["waste"] > geometry["n"] // 100)

    assert [ask(table, n) for n in (100, 7, 500, 1000)] == [(4, "predicted")] * 2 + [(9, "predicted"), (9, "default")]
    assert not table.select("scale", n=1000).is_legal


@pytest.mark.parametrize(
    ("name", "old", "new", "why", "untuned"),
    [
        ("factor.h", "2", "2.0f", "stale", (9, "default")),
        ("scale.py", '"loop"', '"other"', "no solver 'loop'", (9, "default")),
        ("scale.py", '{"n": int}', '{"n": int, "k": 1}', "fields", (9, "default")),
        ("scale.py", "[0, 4, 9]", "[4, 9]", "outside the params", (4, "predicted")),
        ("scale.py", DEFAULT, DEFAULT + ", valid=lambda g, c: c.waste", "`valid`", (4, "predicted")),
        ("scale.py", DEFAULT, DEFAULT + ", applies=lambda g: g.n < 50", "inapplicable", (0, "predicted")),
    ],
)
def test_an_entry_that_the_spec_rejects_gives_the_default_and_one_warning(file, name, old, new, why, untuned):
    edit(file.with_name(name), old, new)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        table = wt.load(file, spec=file.with_name("scale.py"))
        assert [ask(table, n) for n in (100, 1000, 7)] == [(9, "default"), (9, "default"), untuned]

    assert [(one.category, one.filename) for one in caught] == [(wt.TableWarning, __file__)]
    assert "2 of 2 entries" in str(caught[0].message) and why in str(caught[0].message)
    assert why in table.select("scale", n=100).why


def test_an_invalid_default_gives_way_to_a_valid_config(file):
    edit(file.with_name("scale.py"), "[0, 4, 9]}", "[0, 4, 9, 5]}, valid=lambda g, c: g.n > 50 or c.waste == 5")

    assert ask(wt.load(file, spec=file.with_name("scale.py")), 7) == (5, "default")


def test_a_kernel_is_bound_once_and_runs(file):
    edit(file.with_name("scale.py"), DEFAULT, DEFAULT + ", applies=lambda g: g.n > 1")
    table = wt.load(file, spec=load_spec(file.with_name("scale.py")))
    out, x = np.zeros(7, np.float32), np.arange(7, dtype=np.float32)

    table.kernel("scale", n=7)(out, x, 7)

    assert out.tolist() == (2 * x).tolist()
    assert table.kernel("scale", n=7) is table.kernel("scale", n="7")
    with pytest.raises(OptionError, match="no legal config"):
        table.kernel("scale", n=1)
    with pytest.raises(OptionError, match="needs its spec"):
        wt.load(file).kernel("scale", n=7)


def test_a_kernel_runs_the_source_that_its_table_checked(file):
    def factor(table):
        table.kernel("scale", n=100)(out := np.zeros(100, np.float32), np.ones(100, np.float32), 100)
        return out[0]

    spec = load_spec(file.with_name("scale.py"))
    unused, used = wt.load(file, spec), wt.load(file, spec)
    edit(file.with_name("factor.h"), "2", "3")
    assert factor(used) == 2
    with pytest.warns(wt.TableWarning, match="stale"):
        reloaded = wt.load(file, spec)

    assert (factor(reloaded), factor(unused)) == (3, 2)


def test_an_operation_stands_for_its_name(file):
    (scale,) = load_spec(file.with_name("scale.py"))
    table = wt.load(file, scale)

    assert table.select(scale, n=100) == table.select("scale", n=100)
    assert table.kernel(scale, n=100) is table.kernel("scale", n=100)
    for call in (table.select, table.kernel):
        with pytest.raises(OptionError, match="must be a name or"):
            call(["scale"], n=100)


def test_a_dtype_stands_for_its_name(tmp_path):
    shapes, fields = [{"dtype": "float16"}, {"dtype": "float32"}], {"dtype": wt.Field(str)}
    publish(tmp_path, tuned(fields, shapes, CONFIGS, lambda g, s, c: 1.0 + c["waste"], name="scale"))
    table = wt.load(tmp_path / "tuned.json", device=GPU)

    answers = [table.select("scale", dtype=dtype) for dtype in (np.float16, np.dtype("f4"), np.dtype(">f4"))]

    assert [(one.geometry["dtype"], one.match) for one in answers] == [
        ("float16", "exact"),
        ("float32", "exact"),
        (">f4", "default"),
    ]


def test_a_kind_in_capitals_is_no_part_of_a_name_and_an_unknown_device_warns(tmp_path):
    where = {"name": "scale", "device": "Other CPU @ 2GHz (x86_64, 999 cores)"}
    publish(tmp_path, tuned(FIELDS, [{"n": 1}], CONFIGS, lambda g, s, c: 1.0 + c["waste"], **where))

    assert ask(wt.load(tmp_path / "tuned.json", device="CPU"), 1) == (9, "default")
    with pytest.warns(wt.TableWarning, match="has no device 'ohter'.*Other CPU"):
        assert ask(wt.load(tmp_path / "tuned.json", device="ohter"), 1) == (9, "default")


def test_another_device_answers_only_on_request(tmp_path):
    publish(tmp_path, tuned(FIELDS, [{"n": 1}, {"n": 2}], CONFIGS, lambda g, s, c: 1.0 + c["waste"], name="scale"))
    here, there = (wt.load(tmp_path / "tuned.json", device=device) for device in ("cpu", "h100"))

    assert [ask(here, 1), ask(here, 3)] == [(9, "default")] * 2 and GPU in here.select("scale", n=1).why
    assert [ask(there, 1), ask(there, 3)] == [(0, "exact"), (0, "predicted")]


@pytest.mark.parametrize(("spec", "absent"), [("None", {"numpy"}), ("sys.argv[2]", set())])
def test_a_program_imports_nothing_heavy(file, spec, absent):
    script = f"""import sys, warptune as wt
table = wt.load(sys.argv[1], spec={spec}, misses=sys.argv[1] + ".misses")
assert table.select("scale", n=7).match == "predicted"
print(*sys.modules)"""

    assert not set(python(script, file, file.with_name("scale.py")).split()) & {
        "ray",
        "pyarrow",
        "typer",
        "rich",
        *absent,
    }


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), sort_keys=True, indent=2).encode(),
        lambda text: text.replace('"n": 100}', '"n": "100"}').encode(),
    ],
)
def test_a_resaved_file_loads_the_same(file, save):
    expected = read_published(file).entries
    file.write_bytes(save(file.read_text()))

    assert (read_published(file, lazy=True).entries, ask(wt.load(file), 7)) == (expected, (0, "predicted"))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:-20], "not JSON"),
        (lambda text: text.replace("},\n", "},\n=======\n"), "not JSON"),
        (
            lambda text: (
                text.replace('"n": 1000}', '"n": 100}').replace("1.0", "2.0", 1).replace('"ties": 0', '"ties": 1', 1)
            ),
            "different answers",
        ),
        (lambda text: text.replace('"format": 1', '"format": 2'), "Upgrade"),
    ],
)
def test_a_broken_file_fails_on_loading(file, spoil, message):
    file.write_text(spoil(file.read_text()))

    with pytest.raises(StorageError, match=message):
        wt.load(file)


def test_a_damaged_entry_or_rule_gives_the_default(file):
    edit(file, '"time_us": 1.0', '"time_us": "oops"')
    edit(file, '"method": "', '"method": "future ')
    table = wt.load(file)

    assert [ask(table, 100), ask(table, 7)] == [(9, "default")] * 2
    assert "entry 1" in table.select("scale", n=100).why and "damaged" in table.select("scale", n=7).why


def test_any_spoilt_byte_gives_an_answer_or_a_clear_error(file):
    data = file.read_bytes()

    @settings(derandomize=True, deadline=None, database=None, max_examples=300)
    @given(st.integers(0, len(data) - 1), st.sampled_from([b"", b"0", b"-", b'"', b"[", b"}", b"\xff", b".5", b"e999"]))
    def check(place, byte):
        file.write_bytes(data[:place] + byte + data[place + 1 :])
        try:
            table = wt.load(file)
            assert {table.select("scale", n=n).match for n in (7, 100)} <= {"exact", "predicted", "default"}
        except wt.WarptuneError:
            pass

    check()


def test_memory_is_bounded_over_endless_geometries(file, monkeypatch):
    monkeypatch.setattr(table, "_REMEMBERED_ANSWERS", 10)
    loaded = wt.load(file)
    first = loaded.select("scale", n=1)

    assert loaded.select("scale", n=1) is first
    assert {ask(loaded, n) for n in range(2, 30)} == {(0, "predicted")}
    assert loaded.select("scale", n=1) is not first


def test_misses_become_weights_and_hits_write_nothing(file, monkeypatch):
    monkeypatch.setattr(misses, "_SECONDS_BETWEEN_WRITES", 3600)
    log = file.with_name("misses.jsonl")
    table = wt.load(file, misses=log)
    ask(table, 100)
    assert not log.exists()

    for n in (7, 8, 7, 100, 7):
        ask(table, n)
    assert weights(log) == {7: 1, 8: 1}
    del table
    assert weights(log) == {7: 3, 8: 1}


def test_many_processes_and_threads_lose_no_count_while_the_log_is_compacted(file):
    script = """import multiprocessing, sys, threading, warptune as wt, warptune.misses
warptune.misses.MAX_BYTES = 2000
warptune.misses._LOCK_TRIES = 30_000  # on a busy machine, the lock's holder may not run for long
table = wt.load(sys.argv[1], misses=sys.argv[2])
def miss():
    for n in list(range(20)) * 5:
        table.select("scale", n=n)
miss()
workers = [multiprocessing.get_context("fork").Process(target=miss) for _ in range(4)]
workers += [threading.Thread(target=miss) for _ in range(3)]
[worker.start() for worker in workers], [worker.join() for worker in workers]
miss()"""
    python(script, file, log := file.with_name("misses.jsonl"))

    assert (weights(log), log.stat().st_size <= 2000) == (dict.fromkeys(range(20), 45), True)


def test_a_full_log_keeps_the_commonest_and_mends_a_torn_line(file, monkeypatch):
    monkeypatch.setattr(misses, "MAX_BYTES", 1000)
    (log := file.with_name("misses.jsonl")).write_text('{"geometry": {"n": 5}, "weight": 9}\n{"geometry": {"n"')
    table = wt.load(file, misses=log)

    for n in range(200, 300):
        ask(table, n)

    assert (weights(log)[5], weights(log)[299], log.stat().st_size <= 1000) == (9, 1, True)


def test_a_log_that_cannot_be_written_warns_once_and_anothers_file_is_refused(file):
    table = wt.load(file, misses=file / "under a file")

    with pytest.warns(wt.TableWarning, match="misses cannot be written") as caught:
        assert [ask(table, 7), ask(table, 8)] == [(0, "predicted")] * 2
    assert len(caught) == 1
    with pytest.raises(OptionError, match="not a readable log"):
        wt.load(file, misses=file)
    with pytest.raises(OptionError, match="must be the name of a file"):
        wt.load(file, misses=True)


def test_a_log_that_stays_locked_holds_up_one_miss_and_loses_none(file, monkeypatch):
    monkeypatch.setattr(misses, "_SECONDS_BETWEEN_WRITES", 3600)
    monkeypatch.setattr(misses, "_LOCK_TRIES", 1)
    table = wt.load(file, misses=(log := file.with_name("misses.jsonl")))
    with log.open("ab") as holder, pytest.warns(wt.TableWarning, match="keeps it locked"):
        fcntl.flock(holder, fcntl.LOCK_EX)
        ask(table, 7)

    ask(table, 8)
    assert log.read_bytes() == b""
    table.flush()
    ask(table, 9)
    assert weights(log) == {7: 1, 8: 1, 9: 1}


def test_counts_that_cannot_be_written_take_bounded_memory(file, monkeypatch):
    monkeypatch.setattr(misses, "_REMEMBERED", 10)
    (blocker := file.with_name("folder")).touch()
    table = wt.load(file, misses=blocker / "misses.jsonl")
    with pytest.warns(wt.TableWarning, match="misses cannot be written"):
        for n in (7, 7, *range(200, 300)):
            ask(table, n)

    blocker.unlink()
    table.flush()
    assert weights(blocker / "misses.jsonl")[7] == 2 and len(weights(blocker / "misses.jsonl")) <= 10
