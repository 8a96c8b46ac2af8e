import json
from functools import partial

import pytest

from support.perfdb_records import GPU, contestant, final, operation, start, trial, write_run
from support.projects import Project
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.formats.exporting import prepare_export
from warptune.storage.lookup.published import read_published
from warptune.storage.queries.selection import Selection, select
from warptune.storage.queries.standings import peaks, standings
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.fields import Field
from warptune.tasks.core.records import SHARED_CORE, SHARED_WITH_COMPILERS, Section
from warptune.tasks.core.values import as_key

ZEN, XEON = "AMD EPYC (x86_64-25-17, 2 cores)", "Xeon (x86_64-6-143, 2 cores)"


def marks_at(path, device, *records, gflops=0.0, gbytes=0.0):
    timed = final(contestant(1, 1.0), device=device, flops=1e3 * gflops, bytes=1e3 * gbytes)
    write_run(path, start(operation(device=device)), timed, *records)
    return select(PerfDb.open(path))[0].marks


@pytest.mark.parametrize(
    ("device", "gflops", "gbytes"),
    [
        (ZEN, 2 * 5.7 * 256, 2 * 5.7 * 192),  # 8-bit dot products, and two loads and a store in L1, in every cycle
        (XEON, 2 * 4.8 * 2048, 2 * 4.8 * 192),  # AMX
        ("Grace (aarch64, 72 cores)", 72 * 3.4 * 256, 72 * 3.4 * 80),
        # The makers' figures for the narrowest type with sparsity, and every SM's L1 at the boost clock.
        ("T4 (sm_75, 40 SMs)", 260e3, 40 * 1.59 * 64),
        ("A100 (sm_80, 108 SMs)", 2496e3, 108 * 1.41 * 128),
        ("RTX 4090 (sm_89, 128 SMs)", 2643e3, 128 * 2.52 * 128),
        (GPU, 3958e3, 132 * 1.98 * 128),
        ("B200 (sm_100, 148 SMs)", 20e6, 148 * 2.0 * 128),
        ("RTX 5090 (sm_120, 170 SMs)", 3352e3, 170 * 2.41 * 128),
    ],
)
def test_peak_rates_pass_and_ten_times_those_do_not(tmp_path, device, gflops, gbytes):
    assert marks_at(tmp_path / "peak", device, gflops=gflops, gbytes=gbytes) == {}
    assert "GB/s" in marks_at(tmp_path / "bytes", device, gbytes=10 * gbytes)["impossible_rate"]
    assert "GFLOP/s" in marks_at(tmp_path / "flops", device, gflops=40 * gflops)["impossible_rate"]


@pytest.mark.parametrize(
    "device",
    ["H100", "Next (sm_990, 2 SMs)", "MI300 (gfx942, 304 CUs)", "P10 (ppc64le, 2 cores)", "x (x86_64, 0 cores)"],
)
def test_unknown_hardware_gets_no_verdict(tmp_path, device):
    assert marks_at(tmp_path, device, gflops=1e15, gbytes=1e15) == {}


def test_an_outside_program_has_the_ceilings_of_all_its_devices(tmp_path):
    ranks = [Section(rank=rank, name="process", seconds=1e-6, trial="r:1") for rank in range(8)]

    assert marks_at(tmp_path / "eight", ZEN, *ranks, gbytes=20_000) == {}
    assert marks_at(tmp_path / "more", ZEN, *ranks, gbytes=195_000)
    assert marks_at(tmp_path / "one", ZEN, Section(rank=7, name="check", seconds=1.0), gbytes=20_000)


@pytest.fixture
def project(tmp_path):
    """Config 9 wins n=64 at 195,000 GB/s, and n=32 at a rate that could be true."""
    records = [start(operation(device=ZEN))]
    for n, winner, time_us in ((8, 1, 10.0), (16, 1, 10.0), (32, 9, 5.0), (64, 9, 0.001)):
        records += [trial(winner, n, device=ZEN, time_us=time_us), trial(2, n, device=ZEN, time_us=20.0)]
        records.append(final(contestant(winner, time_us), contestant(2, 20.0), n=n, device=ZEN, bytes=195_000.0))
    write_run(tmp_path / "db", *records)
    return Project(tmp_path)


@pytest.mark.slow
def test_show_and_the_report_name_an_impossible_rate_which_is_no_roof(project, tmp_path):
    table, notes = project.run("show", "db")
    project.run("report", "db", "-o", "report.html")

    said = "impossible rate: 195,000 GB/s, where the hardware allows at most 3,328"
    assert table.count("impossible") == 1 and said in table and said in (tmp_path / "report.html").read_text()
    assert notes.count("note: 1 entry has a rate beyond") == 1
    assert peaks(standings(Selection(PerfDb.open(tmp_path / "db")))).bandwidth.rate == 39


def test_publish_holds_it_back_even_from_a_file_that_had_it_and_no_rule_learns_it(project, tmp_path):
    project.run("publish", "db", "-o", "tuned.json", "--force")
    forced = json.loads((tmp_path / "tuned.json").read_text())
    assert [list(entry.marks) for entry in read_published(tmp_path / "tuned.json").entries][2:] == [
        [],
        ["impossible_rate"],
    ]

    out, err = project.run("publish", "db", "-o", "tuned.json", "--json")
    held = json.loads((tmp_path / "tuned.json").read_text())

    assert [entry["geometry"]["n"] for entry in held["entries"]] == [8, 16, 32]
    assert [entry["geometry"]["n"] for entry in json.loads(out)["held_back"]] == [64]
    assert "held back scale n=64" in err and "195,000 GB/s" in err and "--force" in err
    assert held["rules"] == forced["rules"] != [] and '"tile": 9' not in json.dumps(held["rules"])


@pytest.mark.parametrize("format", ["c-header", "python"])
def test_code_holds_it_back(project, tmp_path, format):
    db = PerfDb.open(tmp_path / "db")
    held, forced = (prepare_export(db, tmp_path / "out", format, force=force) for force in (False, True))

    assert (held.entries, len(held.held_back), forced.entries, len(forced.held_back)) == (3, 1, 4, 0)


def test_a_kernel_tuner_cache_leaves_out_every_impossible_trial(project, tmp_path):
    write_run(tmp_path / "db", start(operation(device=ZEN)), trial(8, device=ZEN, time_us=0.002))
    export = partial(
        prepare_export, PerfDb.open(tmp_path / "db"), tmp_path / "cache.json", "kernel-tuner", geometry={"n": ["64"]}
    )
    export(force=True).write()
    release = export()

    assert list(json.loads((tmp_path / "cache.json").read_text())["cache"]) == ["2", "8", "9"]
    assert list(json.loads(release.data)["cache"]) == ["2"]
    assert release.passes and [entry.config["tile"] for entry in release.held_back] == [9, 8]


def test_vllms_file_holds_it_back_and_a_file_with_nothing_else_is_refused(tmp_path):
    config = as_key(dict.fromkeys(("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M"), 16))
    begun = start(operation(fields={"M": Field(int)}))
    write_run(tmp_path, begun, final(contestant(1, 1.0, config=config), geometry=as_key({"M": 1}), flops=1e20))
    for format in ("vllm", "json", "python"):
        with pytest.raises(StorageError, match=r"held back, such as scale M=1 .* impossible rate.* --force"):
            prepare_export(PerfDb.open(tmp_path), str(tmp_path / "out"), format)

    write_run(tmp_path, begun, final(contestant(1, 1.0, config=config), geometry=as_key({"M": 2}), flops=1e3))
    prepare_export(PerfDb.open(tmp_path), str(tmp_path / "out"), "vllm", force=True).write()
    release = prepare_export(PerfDb.open(tmp_path), str(tmp_path / "out"), "vllm")
    assert (list(json.loads(release.data)), len(release.held_back), release.passes) == (["2"], 1, True)


def test_a_finals_throttle_marks_its_entry_with_one_note_for_each_mark(tmp_path):
    reasons = {1: SHARED_CORE, 2: SHARED_WITH_COMPILERS, 3: "power cap,thermal", 4: ""}
    write_run(tmp_path / "db", start(), *(final(contestant(1, 1.0), n=n, throttle=why) for n, why in reasons.items()))
    out, notes = Project(tmp_path).run("show", "db", "--json")

    assert [entry["marks"] for entry in json.loads(out)] == [
        {"shared_core": SHARED_CORE},
        {"shared_core": SHARED_WITH_COMPILERS},
        {"throttled": "power cap, thermal"},
        {},
    ]
    assert notes.count("note:") == 2 and "2 entries have times from a core that was shared" in notes
