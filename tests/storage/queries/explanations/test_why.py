"""Why a winner won, and why a config lost."""

import shlex
from dataclasses import replace
from functools import partial

import pytest

from support import perfdb_records
from support.perfdb_records import CPU, contestant, final, operation, start, trial, write_run, wrong
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.pruning import prune
from warptune.storage.queries.explanations import winning
from warptune.storage.queries.explanations.contest import read_contest
from warptune.storage.queries.explanations.losing import ask_about, faster_looking
from warptune.storage.queries.filters import Filter, Query
from warptune.tasks.core.errors import OptionError
from warptune.tasks.core.values import from_key


def records_of(path, **filters):
    return read_contest(db := PerfDb.open(path), Filter(db, Query("db", **filters)))


def codes(path):
    return [reason.code for reason in winning.why_it_won(records_of(path))]


def asked(path, solver=None, check=None, **values):
    ((fate,), _) = ask_about(records_of(path), solver, {name: str(value) for name, value in values.items()}, check)
    return fate.reason


FIRST, BEHIND = contestant(1, 10.0), contestant(2, 12.0, speedup=1.2, speedup_low=1.15, speedup_high=1.25)
AHEAD, LEVEL = contestant(3, 9.9, tied=True), contestant(4, 10.1, tied=True)


@pytest.mark.parametrize(
    ("rows", "code", "words"),
    [
        ([final(FIRST, BEHIND, default=1)], "clear", "the next took 1.20x as long (1.15-1.25)"),
        ([final(FIRST)], "unopposed", "only config"),
        ([final(FIRST, LEVEL, BEHIND, default=0)], "tie", "within the noise of 1 other config"),
        ([final(FIRST, AHEAD, default=0)], "tie_default", "tiled tile=3 was ahead"),
        ([final(FIRST, BEHIND), wrong(1)], "fallback", "tile=1 won the final, but has given a wrong result since"),
        ([final(FIRST, checked=False)], "imported", "another tool"),
        ([final(replace(FIRST, build="b0"))], "stale", "tile=1 won the last final, but its solver has changed"),
        ([trial(build="b0")], "stale", "every one of its trials"),
        ([wrong()], "nothing_works", "No config"),
        ([trial()], "no_final", "none was held"),
        ([trial(), final(replace(FIRST, time_us=0.0))], "withdrawn", "Tune again"),
    ],
)
def test_the_rule_that_decided(tmp_path, rows, code, words):
    write_run(tmp_path, start(), *rows)

    (reason,) = winning.why_it_won(records_of(tmp_path))

    assert reason.code == code and words in reason.text


@pytest.mark.parametrize("build", ["b1", "b0"])
def test_a_tie_is_kept_by_the_previous_winner_even_from_before_an_edit(tmp_path, build):
    *_, earlier = write_run(tmp_path, start(operation(build)), final(replace(FIRST, build=build)))
    write_run(tmp_path, start(), final(FIRST, AHEAD, default=1, supersedes=(earlier,) * (build == "b1")))

    assert codes(tmp_path) == ["tie_previous_winner"]


def test_winners_that_never_met_are_unconfirmed_until_a_final_times_both(tmp_path):
    write_run(tmp_path, start(), trial(1), final(FIRST, BEHIND))
    write_run(tmp_path, start(), trial(5), final(contestant(5, 11.0)))
    assert (codes(tmp_path), asked(tmp_path, tile=5).code) == (["clear", "unconfirmed"], "other_final")

    write_run(tmp_path, start(), final(contestant(5, 20.0), contestant(1, 30.0)))
    assert (codes(tmp_path), asked(tmp_path, tile=1).code) == (["clear", "finals_disagree"], "lost_final")


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    path, trial = tmp_path_factory.mktemp("varied"), partial(perfdb_records.trial, error=0.0)
    write_run(path, start(operation("b0")), trial(20, build="b0", time_us=1.0))
    write_run(path, start(), trial(13, time_us=9.7), final(BEHIND, contestant(13, 15.0)), trial(2, time_us=9.0))
    (earlier,) = PerfDb.open(path).finals()
    write_run(
        path,
        start(),
        *(trial(tile, time_us=time_us) for tile, time_us in [(4, 10.5), (5, 30.0), (6, 2.0)]),
        trial(1, time_us=10.2, executable="e1"),
        trial(7, time_us=10.2, executable="e1", copied=True),
        trial(8, time_us=3.0, error=0.5),
        wrong(6),
        *(trial(n, status="compile_error", time_us=None, detail=f"In a.c\na.c:{n}: error: no") for n in (9, 10)),
        trial(11, status="too_slow", time_us=None),
        final(
            replace(FIRST, executable="e1"), BEHIND, LEVEL, supersedes=(earlier.id,), max_error=0.1, valid_configs=40
        ),
    )
    write_run(path, start(), trial(12, time_us=5.0))
    return path


@pytest.mark.parametrize(
    ("tile", "code", "words"),
    [
        (1, "selected", ""),
        (2, "lost_final", "1.20x the winner's time (1.15-1.25)"),
        (4, "tied_final", "1.01x"),
        (5, "slower", "place 7 of 7"),
        (6, "wrong_result", "out[3] is 0"),
        (7, "same_binary", "as tiled tile=1, which is the selected config"),
        (8, "inexact", "above --max-error 0.1"),
        (9, "compile_error", "a.c:9: error: no"),
        (11, "too_slow", "cut short"),
        (12, "missed_final", "Tune again"),
        (13, "lost_final", "another final to tiled tile=2"),
        (20, "stale", "before its solver changed"),
        (21, "not_tried", "Add --spec"),
    ],
)
def test_why_a_config_lost(varied, tile, code, words):
    reason = asked(varied, tile=tile)

    assert reason.code == code and words in reason.text


def test_what_was_searched_what_failed_and_what_looked_faster(varied):
    records = records_of(varied)

    assert winning.searched(records).startswith("The search tried 12 configs of about 40 valid ones. Left out: 1 trial")
    assert [len(group) for group in winning.failures(records)] == [2, 1, 1]
    assert [from_key(fate.config)["tile"] for fate in faster_looking(records)] == [6, 8, 12, 2, 13]


def test_an_untried_config_may_be_ruled_out_or_dropped_for_its_spills(tmp_path):
    write_run(tmp_path / "all", start(), trial(), final(FIRST, valid_configs=1))
    write_run(tmp_path / "some", start(), trial(spill_bytes=64), final(FIRST, valid_configs=9))

    assert "probably rules it out" in asked(tmp_path / "all", tile=2).text
    assert asked(tmp_path / "some", check=lambda *_: "No.", tile=2) == ("ruled_out", "No.")
    assert "spilling too many registers" in asked(tmp_path / "some", check=lambda *_: "", tile=2).text


def test_only_what_was_ahead_of_the_winner_in_the_search_looked_faster(tmp_path):
    copies = [trial(tile, time_us=6.0, executable="e2") for tile in (2, 5)]
    rows = [trial(1, time_us=7.0, executable="e1"), trial(6, time_us=7.0, executable="e1"), trial(4, time_us=8.0)]
    write_run(tmp_path, start(), *copies, *rows, final(FIRST, replace(BEHIND, executable="e2"), LEVEL))

    assert [fate.config for fate in faster_looking(records_of(tmp_path))] == [BEHIND.config]
    assert "It lost the final, with 1.20x" in asked(tmp_path, tile=5).text


def test_after_a_winner_proved_wrong_no_config_is_said_to_have_lost_to_the_fallback(tmp_path):
    first = replace(FIRST, executable="e1")
    write_run(
        tmp_path, start(), trial(7, executable="e1"), final(first, LEVEL, contestant(5, 10.2, tied=True)), wrong()
    )

    assert asked(tmp_path, tile=5).text.startswith("The final's winner no longer counts.")
    assert "It gave a wrong result" in asked(tmp_path, tile=7).text


def test_a_close_config_is_not_told_that_it_was_too_slow_for_a_final_that_never_saw_it(tmp_path):
    write_run(tmp_path, start(), trial(1, time_us=10.0), trial(3, time_us=19.0), final(FIRST))
    write_run(tmp_path, start(), trial(5, time_us=10.1), final(contestant(6, 11.0)))
    write_run(tmp_path, start(), trial(7, time_us=10.1))

    assert "Only the first few" in asked(tmp_path, tile=3).text
    assert "as before a merge" in asked(tmp_path, tile=5).text
    assert "timed after the final" in asked(tmp_path, tile=7).text


def test_merged_finals_that_each_timed_both_winners_go_by_the_lowest_time(tmp_path):
    write_run(tmp_path, start(), final(FIRST, BEHIND))
    write_run(tmp_path, start(), final(BEHIND, contestant(1, 14.0)))

    assert "so the lowest time counts" in winning.why_it_won(records_of(tmp_path))[1].text


def test_a_prune_is_named_where_it_took_the_reason(tmp_path):
    rows = [trial(1, time_us=10.0), trial(2, time_us=9.0), trial(3, time_us=10.0)]
    *_, old, _ = write_run(tmp_path, start(), *rows, final(FIRST, BEHIND), perfdb_records.end())
    write_run(tmp_path, start(), final(FIRST, AHEAD, supersedes=(old,)), perfdb_records.end())
    assert (codes(tmp_path), asked(tmp_path, tile=2).code) == (["tie_previous_winner"], "lost_final")

    assert prune(PerfDb.open(tmp_path), 1).finals == 1

    assert "pruned" in winning.why_it_won(records_of(tmp_path))[0].text and "pruned" in asked(tmp_path, tile=2).text


def test_a_winner_that_the_spec_has_dropped_did_not_lose_in_the_search(tmp_path):
    *_, old = write_run(tmp_path, start(), trial(1, time_us=13.0), trial(2, time_us=12.0), final(FIRST, BEHIND))
    write_run(tmp_path, start(), final(BEHIND, supersedes=(old,)))

    assert "won an earlier final" in asked(tmp_path, tile=1).text
    assert asked(tmp_path, check=lambda *_: "No.", tile=1) == ("ruled_out", "No.")


def test_another_tools_times_are_no_part_of_the_search(tmp_path):
    write_run(tmp_path, start(), trial(1, time_us=10.0), final(FIRST), trial(2, time_us=1.0, build="kernel-tuner"))

    assert (asked(tmp_path, tile=2).code, faster_looking(records_of(tmp_path))) == ("imported", [])


def test_a_mistyped_name_is_refused(varied):
    with pytest.raises(OptionError, match=r"no parameter 'tiel'.*tile"):
        asked(varied, tiel=1)
    with pytest.raises(OptionError, match=r"no solver 'tield'.*tiled"):
        asked(varied, "tield")


def test_each_suggested_filter_picks_one_geometry(tmp_path):
    records = [operation(), operation(device=CPU), operation(name="other")]
    finals = [final(FIRST), final(FIRST, n=8), final(FIRST, device=CPU), final(FIRST, operation="other")]
    write_run(tmp_path, start(*records), *finals)

    with pytest.raises(OptionError, match="4 geometries fit") as refusal:
        records_of(tmp_path)

    picked = set()
    for words in map(shlex.split, str(refusal.value).splitlines()[1:]):
        flags = {flag[2:]: value for flag, value in zip(words[::2], words[1::2], strict=True)}
        picked.add(records_of(tmp_path, **flags | {"where": [flags.get("where", "")]}).contest)
    assert len(picked) == 4
    with pytest.raises(OptionError, match="no tuned geometry that fits"):
        records_of(tmp_path, where=["n=5"])
