"""What the page says of searches, and `wt.report` itself."""

import re

import pytest

import warptune as wt
from support.perfdb_records import contestant, final, start, trial, write_run, wrong
from support.searches import planted, sampled, stored
from warptune.reporting.facts import gather
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.queries.filters import Query
from warptune.tasks.core.errors import OptionError


def test_the_page_ranks_the_planted_parameter_first_of_five(tmp_path):
    stored(tmp_path / "db", sampled(planted("unroll", 0), 0, 40, sizes=(8, 64, 512)))

    done = wt.report(tmp_path / "db", tmp_path / "page.html", where=["n=8", "n=512"])

    markup = (tmp_path / "page.html").read_text()
    assert (done.geometries, done.trials, done.size) == (2, 80, len(markup.encode()))
    rankings = [re.findall("<dt>(.*?)</dt>", bars) for bars in re.findall('<dl class="bars">.*?</dl>', markup)]
    assert rankings == [["unroll"]] * 3  # over both geometries, and on each
    dots = re.findall(r'<path d="([^"]*)"[^>]*stroke-linecap: round', markup)
    assert [path.count("L") for path in dots] == [80] * 5 + [40] * 6  # every trial, against each parameter
    assert "No effect was seen of block, layout, prefetch, stages." in markup and "<summary>n=512: unroll 1." in markup


def test_a_file_that_is_no_page_is_kept_and_a_dict_filters(tmp_path):
    write_run(tmp_path / "db", start(), final(contestant(1, 1.0)), final(contestant(1, 1.0), n=8))
    (tmp_path / "tuned.json").write_text("{}")

    with pytest.raises(OptionError, match="not an HTML page"):
        wt.report(tmp_path / "db", tmp_path / "tuned.json")

    assert (tmp_path / "tuned.json").read_text() == "{}"
    assert wt.report(tmp_path / "db", tmp_path / "page.html", where={"n": 8, "dtype": "float32"}).geometries == 1


TIMES = {  # of each tile, on the geometries 1, 2 and 3
    1: (10, 40, 400),
    2: (30, 20, 200),
    3: (50, 80, 100),
    4: (11, 22, None),
}


def losses(path, weights=(1, 1, 1), more=()):
    trials = [trial(tile, n, time_us=us) for tile, own in TIMES.items() for n, us in enumerate(own, 1) if us]
    finals = [final(contestant(n, TIMES[n][n - 1]), n=n, weight=weight) for n, weight in enumerate(weights, 1)]
    write_run(path, start(), *trials, *finals, *more)
    (searches,) = gather(PerfDb.open(path), Query("db"), None).searches
    return [(one.choice.config["tile"], one.measured, one.mean, one.total, one.worst) for one in searches.losses]


def test_one_config_everywhere_and_a_better_one_that_was_not_measured_everywhere(tmp_path):
    assert losses(tmp_path) == [
        pytest.approx((2, 3, 6 ** (1 / 3), 250 / 130, 3)),
        pytest.approx((4, 2, 1.1, 1.1, 1.1)),
    ]


def test_weights_decide_which_config_loses_least(tmp_path):
    assert losses(tmp_path, weights=(1, 1, 100)) == [pytest.approx((3, 3, 20 ** (1 / 3), 10130 / 10030, 5))]


def test_a_config_that_failed_anywhere_is_no_choice(tmp_path):
    failed = [wrong(2, 3), trial(4, 3, status="launch_error", time_us=None)]

    assert [loss[0] for loss in losses(tmp_path, more=failed)] == [1]
