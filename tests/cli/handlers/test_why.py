import json

import pytest

from support.perfdb_records import CPU, contestant, final, operation, start, trial, write_run, wrong
from warptune.tasks.core.devices import parse_device
from warptune.validation import CurrentSpec, operations_of

SPEC = """
import warptune as wt

valid = lambda g, c: c.tile < g.n or wt.Skip("a tile must fit")
solver = wt.Python(name="tiled", call=print, params={"tile": [1, 2, 3, 4, 100]}, valid=valid)
fields = {"n": int, "dtype": wt.Field(str, "float32")}
operation = wt.Operation(name="scale", fields=fields, arguments=print, reference=print, solvers=[solver])
"""


@pytest.fixture(autouse=True)
def perfdb(tmp_path):
    rival = contestant(1, 12.0, speedup=1.2, speedup_low=1.15, speedup_high=1.25)
    rows = [trial(1, time_us=9.0, device=CPU), trial(2, time_us=10.0, device=CPU), wrong(3, device=CPU)]
    write_run(
        tmp_path / "perfdb",
        start(operation(device=CPU)),
        *rows,
        final(contestant(2, 10.0), rival, default=1, device=CPU),
    )
    (tmp_path / "spec.py").write_text(SPEC)


def test_the_text_and_the_json_say_the_same(warptune):
    text = " ".join(warptune("show", "--why").stdout.split())
    document = json.loads(warptune("show", "--why", "--config", "default", "--json").stdout)

    assert "Selected: tiled tile=2, at 10.0 us." in text and "tiled tile=1 12.0 us 1.20x 1.15-1.25 default" in text
    assert "1 wrong_result: tiled tile=3" in text
    assert all(one["text"] in text for one in (*document["reasons"], *document["faster_looking"]))
    assert [one["roles"] for one in document["final"]["contestants"]] == [["selected"], ["default"]]
    assert [(one["config"], one["code"]) for one in document["asked"]] == [({"tile": 1}, "lost_final")]
    assert (document["tried"], document["failures"][0]["configs"]) == (3, [{"tile": 3}])


@pytest.mark.parametrize(
    ("tile", "words"), [(4, "The spec allows it"), (5, "outside the space, which has 1, 2"), (100, "a tile must fit")]
)
def test_the_spec_says_why_a_config_was_never_tried(warptune, tile, words):
    assert words in " ".join(warptune("show", "--why", "--config", f"tile={tile}", "--spec", "spec.py").stdout.split())


@pytest.mark.parametrize(
    ("flags", "words"),
    [("--config tile=1", "go with --why"), ("--why --trials", "does not go")],
)
def test_flags_that_do_not_go_together(warptune, flags, words):
    assert words in warptune("show", *flags.split(), status=2).stderr


def test_the_spec_shows_an_edit_that_the_perf_db_has_not_seen(warptune, tmp_path):
    def codes(db):
        return [
            one["code"]
            for one in json.loads(warptune("show", db, "--why", "--spec", "spec.py", "--json").stdout)["reasons"]
        ]

    build = CurrentSpec(operations_of(str(tmp_path / "spec.py"))[0]).build_on("tiled", parse_device(CPU)).id
    write_run(
        tmp_path / "same", start(operation(build, device=CPU)), final(contestant(1, 1.0, build=build), device=CPU)
    )

    assert (codes("perfdb"), codes("same")) == (["clear", "edited"], ["unopposed"])


def test_a_winner_that_proved_wrong_is_withdrawn_and_its_ties_with_it(warptune, tmp_path):
    write_run(tmp_path / "db", start(), final(contestant(1, 1.0), contestant(2, 1.1, tied=True)), wrong())

    document = json.loads(warptune("show", "db", "--why", "--json").stdout)

    assert [one["roles"] for one in document["final"]["contestants"]] == [["withdrawn"], ["selected"]]


def test_a_final_for_energy_is_compared_by_energy(warptune, tmp_path):
    hungry = contestant(1, 4.0, energy_uj=90.0, speedup=0.8, speedup_low=0.7, speedup_high=0.9)
    frugal = final(contestant(2, 5.0, energy_uj=60.0), hungry, objective="energy")
    write_run(tmp_path / "energy", start(operation(objective="energy")), frugal)

    text = " ".join(warptune("show", "energy", "--why").stdout.split())

    assert "took 1.50x the energy." in text and "tile=1 4.00 us 90.0 uJ 1.50x The search" in text
