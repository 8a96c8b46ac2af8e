"""Results print as a few lines and draw as a table, however many entries they have."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest

import warptune as wt
from support.perfdb_records import GPU
from support.tuned import publish, tuned
from warptune.orchestrator.model.results import FailureGroup, PlanLine, Rates, Unsolved, Winner
from warptune.tasks.builder.fingerprint import Fingerprint
from warptune.tasks.core.display import MOST_HTML_ROWS

NAME = "<i>a&b"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder, shapes = tmp_path_factory.mktemp("table"), [{"n": n} for n in range(1, 31)]
    publish(folder, tuned({"n": wt.Field(int)}, shapes, [(NAME, {"tile": 8})], lambda g, *_: 1.5 * g["n"]))
    return wt.load(folder / "tuned.json", device=GPU)


def rows(result):
    page = ElementTree.fromstring(result._repr_html_())
    return [["".join(cell.itertext()) for cell in row] for row in page.findall(".//tbody/tr")]


def winner(table, n):
    entry = table.select("op", n=n).entry
    return Winner(entry=entry, geometry=f"n={n}", rates=Rates(), baselines_us={}, tuned_us=None)


def test_a_huge_result_shows_its_first_winners_and_what_went_wrong(table):
    result = wt.TuneResult(
        winners=(winner(table, 2),) * 50_000,
        unsolved=(Unsolved(operation="op", device=GPU, geometry={"n": 7}, reason="a log\n" * 999),) * 50_000,
        failures=(FailureGroup(operation="op", solver="s", status="crashed", cause="SIGSEGV", count=3, example=""),),
    )

    assert len(repr(result).splitlines()) == 10 and len(repr(result)) < 1200
    for part in ("49,995 more", "50,000 geometries in .unsolved, such as op n=7", "3 failed trials in .failures"):
        assert part in repr(result)
    assert rows(result) == [["op", GPU, "n=2", "3.00 us", f"{NAME} tile=8"]] * MOST_HTML_ROWS


def test_a_dry_run_shows_its_plan():
    result = wt.TuneResult(plan=(PlanLine(operation="op", device=GPU, solver="s", space=9, geometries=2, trials=18),))

    assert "would measure 18 trials" in repr(result) and rows(result) == [["op", "s", "9", "2", "18"]]


def test_a_table_an_answer_and_an_entry_draw(table):
    answer = table.select("op", n=2)

    assert len(rows(table)) == MOST_HTML_ROWS and "and 5 more" in table._repr_html_()
    assert rows(answer) == [["op", "n=2", "exact", "3.00 us", f"{NAME} tile=8"]]
    assert rows(answer.entry) == [["op", "n=2", "3.00 us", f"{NAME} tile=8"]]
    assert rows(table.select("op", n=99))[0][:3] == ["op", "n=99", "predicted"]
    assert "config={'tile': 8}, time_us=3.0" in repr(answer.entry) and len(repr(answer.entry)) < 200


def test_an_operation_and_a_solver_draw_the_size_of_their_space():
    solver = wt.Python(name=NAME, call=print, params={"a": range(1000), "b": range(50)})
    operation = wt.Operation(name="op", fields={"n": int}, arguments=print, reference=print, solvers=[solver])

    assert rows(operation) == rows(solver) == [[NAME, "Python", "50,000", "a=0,b=0"]]


def test_a_build_that_reaches_a_result_counts_the_rows_that_are_not_shown(table):
    first = wt.TuneResult(winners=(winner(table, 1),) * 30)
    second = replace(first, winners=(*first.winners[:-1], winner(table, 2)))

    assert repr(first) == repr(second) and Fingerprint(first).digest != Fingerprint(second).digest
