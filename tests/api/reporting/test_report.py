"""What the report says. test_report_in_browser.py checks how a browser shows it."""

import html
import re
from dataclasses import replace

import pytest

from support.perfdb_records import CPU, GPU, contestant, final, operation, start, trial, write_run, wrong
from warptune.reporting import results
from warptune.reporting.facts import gather
from warptune.reporting.page import page
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.merge import merge
from warptune.storage.queries.filters import Query
from warptune.storage.queries.standings import PeakSource
from warptune.tasks.core.errors import OptionError
from warptune.tasks.core.fields import Field
from warptune.tasks.core.records import HOST_BOUND
from warptune.tasks.core.values import as_key

GIB = 2.0**30
FIND_LINE = "64-56-56-3x3-64-56-56-{}-1x1-1x1-1x1-0-NCHW-FP32-F=ConvAsm3x3U:0.5,0,miopenConvolutionFwdAlgoDirect\n"
BOTH = operation(solvers=("tiled", "library"), builds={"tiled": "b1", "library": "b1"})


def facts_of(db, library=None, **request):
    return gather(PerfDb.open(db), Query("db", **request), library)


def text_of(markup):
    text = html.unescape(re.sub(r"<style.*?</style>|<[^>]*>", " ", markup, flags=re.DOTALL))
    return " ".join(text.replace("\N{MULTIPLICATION SIGN}", "x").split())


def test_a_db_tuned_for_energy_is_judged_by_energy(tmp_path):
    frugal, default = contestant(2, 5.0, energy_uj=60.0), contestant(1, 4.0, energy_uj=80.0)
    write_run(tmp_path, start(operation(objective="energy")), final(frugal, default, default=1, objective="energy"))

    text = text_of(page(facts_of(tmp_path)))

    assert "Selected configs use 75% of the defaults' energy, over 1 geometry" in text
    assert "Over the default 0.80x" in text and "Speed-ups are of time" in text


@pytest.mark.parametrize(("build", "is_named"), [("b1", True), ("older", False)])
def test_a_solver_whose_current_times_are_host_bound_is_named(tmp_path, build, is_named):
    marked = replace(trial(), solver="library", build=build, detail=HOST_BOUND)
    write_run(tmp_path, start(BOTH), trial(), marked)

    text = text_of(page(facts_of(tmp_path)))

    assert (f"Python's own time: library of {marked.operation}." in text, "Host-bound" in text) == (is_named, is_named)


def library(time_us):
    return contestant(0, time_us, solver="library", config="{}")


def test_the_headline_is_a_geometric_mean_and_a_winning_library_is_no_speed_up_of_ours(tmp_path):
    ours = final(contestant(2, 1.0), contestant(1, 8.0), library(4.0), default=1)
    theirs = final(library(1.0), contestant(1, 2.0), contestant(3, 5.0), n=8, default=1)
    write_run(tmp_path, start(BOTH), ours, theirs, final(contestant(1, 1.0), n=9), trial(n=10))

    markup = page(facts_of(tmp_path))

    text = text_of(markup)
    assert "Selected configs run 4.00x as fast as the defaults, over 2 geometries" in text
    assert "Over library 2.00x it wins 1 of 2; the other solvers alone reach 1.41x" in text
    assert "1 geometry has no figure" in text and "1 geometry with trials and no winner" in text
    assert markup == page(facts_of(tmp_path))


def test_another_solver_can_be_the_library_and_a_typo_is_refused(tmp_path):
    write_run(tmp_path, start(BOTH), final(library(1.0), contestant(1, 3.0)))

    assert "Over tiled 3.00x" in text_of(page(facts_of(tmp_path, library="tiled")))
    with pytest.raises(OptionError, match=r"no solver 'tield'.*tiled"):
        facts_of(tmp_path, library="tield")


def test_peaks_come_from_the_best_evidence_of_the_device_whatever_the_filter(tmp_path):
    def add(name, size, gbytes_per_s, n, flops=0.0, dtype="float32", device=GPU):
        where = {"operation": name, "device": device, "geometry": as_key({"n": n, "dtype": dtype})}
        winner = contestant(1, size / gbytes_per_s / 1e3)
        write_run(tmp_path, start(operation(name=name, device=device)), final(winner, bytes=size, flops=flops, **where))
        peaks = facts_of(tmp_path, operation="scale").peaks[GPU]
        return peaks.evidence, round(peaks.bandwidth.rate), {key: round(one.rate) for key, one in peaks.gflops.items()}

    assert add("scale", 1e4, 9000, 1, flops=2e4) == (PeakSource.CACHED, 9000, {"float32": 18000})
    assert add("saxpy", 1e6, 9500, 1)[:2] == (PeakSource.CACHED, 9500)
    assert add("scale", GIB, 50, 2, GIB, "float64") == (PeakSource.UNCACHED, 50, {"float32": 18000, "float64": 50})
    assert add("saxpy", GIB / 4, 4000, 2)[:2] == (PeakSource.SUITE, 4000)
    assert add("saxpy", GIB, 3000, 3)[:2] == (PeakSource.SUITE, 3000)  # the quarter may have come from cache
    assert add("fill", GIB, 8000, 1, device=CPU)[:2] == (PeakSource.SUITE, 3000)
    assert "Bandwidth 3,000 GB/s saxpy n=3, by tiled" in text_of(page(facts_of(tmp_path, operation="scale")))


def test_failures_that_differ_in_numbers_are_one_cause_and_mended_ones_are_stale(tmp_path):
    logs = [f"In file a.c\na.c:{line}: error: too much shared data ({line:#x} bytes)" for line in (7, 12, 345)]
    failed = [trial(tile, status="compile_error", detail=log) for tile, log in enumerate(logs)]
    others = [wrong(5), wrong(5, n=8), trial(6, status="too_slow"), trial(7), trial(8, status="from_the_future")]
    write_run(tmp_path, start(), *failed, *others, replace(failed[0], build="older"))

    outcomes = facts_of(tmp_path, where=["n=64"]).outcomes

    assert (outcomes.trials, outcomes.failed, outcomes.stale) == (7, 5, 1)
    assert [(cause.count, cause.status) for cause in outcomes.causes] == [
        (3, "compile_error"),
        (1, "from_the_future"),
        (1, "wrong_result"),
    ]
    assert outcomes.causes[0].cause == "a.c:7: error: too much shared data (0x7 bytes)"


def test_the_map_finds_the_fields_that_decide_and_the_page_says_what_it_leaves_out(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "MOST_CARDS", 1)
    monkeypatch.setattr("warptune.reporting.page._PAGE_BYTES", 1)
    fields = dict.fromkeys(("noise", "rows", "cols"), Field(int))
    shapes = [dict(zip(fields, (n, n % 3, n % 4), strict=True)) for n in range(36)]
    winners = [library(1.0) if shape["rows"] > shape["cols"] else contestant(1, 1.0) for shape in shapes]
    finals = [final(winner, geometry=as_key(shape)) for winner, shape in zip(winners, shapes, strict=True)]
    other = final(contestant(1, 1.0), device=CPU)
    write_run(tmp_path, start(replace(BOTH, fields=fields), operation(device=CPU)), *finals, other)

    text = text_of(page(facts_of(tmp_path)))

    assert "tiled: 27" in text and "library: 9" in text and "Not on an axis: noise." in text
    assert "Left out: 35 of 36 geometries" in text and "Left out: 1 of 2 operations" in text


def test_figures_that_no_axis_could_hold_are_not_drawn(tmp_path):
    odd = [float("nan"), float("inf"), -1.0, 0.0, 1e-300, 1e300, 1e-29, 1e29]
    finals = [
        final(contestant(2, time_us), contestant(1, 1.0), n=n + 1, default=1, flops=work, bytes=odd[n % 8])
        for n, (time_us, work) in enumerate((a, b) for a in (1.0, 1e-300, 1e300, 1e-25) for b in odd)
    ]
    write_run(tmp_path, start(), *finals)

    markup = page(facts_of(tmp_path))

    assert 'data-chart="speedup"' in markup and not re.search(r"\b(nan|inf)\b", text_of(markup))


def test_empty_imported_damaged_and_past_dbs_say_what_they_are(tmp_path):
    db = tmp_path / "db"
    PerfDb.create(db)
    assert "This perf-db is empty" in page(facts_of(db))

    (tmp_path / "gfx90a68.HIP.fdb.txt").write_text(FIND_LINE.format(1) + FIND_LINE.format(2))
    merge([str(tmp_path / "gfx90a68.HIP.fdb.txt")], str(db))
    PerfDb.open(db).tag("v1")
    write_run(db, start(), wrong(), trial(n=8, status="untimed", checked=False))
    (lost,) = (db / "trials").glob("wrong.*")
    lost.write_bytes(lost.read_bytes()[:-1])

    text = text_of(page(facts_of(db)))
    assert "not checked by warptune: 2 geometries" in text and "No trial failed" in text
    assert "1 imported result with no time" in text and "no winner" not in text
    assert f"This page may be incomplete: {lost}" in text and "no end recorded" in text
    assert [run.state for run in facts_of(f"{db}@v1").runs] == ["finished"]


def test_a_marks_note_shows_its_commands_as_code(tmp_path):
    write_run(tmp_path, start(), final(contestant(1, 1.0), flops=1e18))

    markup = page(facts_of(tmp_path))

    assert "<code>publish</code> holds such entries back" in markup and "`" not in text_of(markup)
