import csv
import json
from dataclasses import replace

import pytest

from support.perfdb_records import CPU, GPU, contestant, final, operation, start, trial, write_run, wrong
from warptune.cli.handlers.database import show as show_handler
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.formats.registry import FORMATS
from warptune.storage.queries.filters import Filter, Query
from warptune.storage.queries.selection import Selection
from warptune.tasks.core.errors import OptionError
from warptune.tasks.core.fields import Field
from warptune.tasks.core.values import as_key

FIND_LINE = "64-56-56-3x3-64-56-56-{}-1x1-1x1-1x1-0-NCHW-FP32-F=ConvAsm3x3U:0.5,0,miopenConvolutionFwdAlgoDirect\n"


def document(done):
    return json.loads(done.stdout, parse_constant=pytest.fail)


@pytest.fixture
def dbs(tmp_path):
    write_run(tmp_path / "old", start(), final(contestant(1, 10.0), host="a"), final(contestant(1, 5.0), n=8))
    write_run(tmp_path / "new", start(), final(contestant(2, 12.0), host="b"), final(contestant(1, 5.0), n=100))


@pytest.mark.slow
def test_the_gate_refuses_with_status_1_until_forced_and_a_tag_rolls_back(warptune, tmp_path, dbs):
    file = tmp_path / "t.json"
    warptune("publish", "old", "-o", file)
    first = file.read_bytes()

    refusal = warptune("publish", "new", "-o", file, status=1).stderr
    assert "n=8,dtype=float32: removed" in refusal and "n=64,dtype=float32: slower, 10.0 us -> 12.0 us" in refusal
    assert "tile=1 -> tiled tile=2" in warptune("publish", "new", "-o", file, "--dry-run", status=1).stdout
    preview = document(warptune("publish", "new", "-o", file, "--dry-run", "--force", "--json"))
    assert (preview["written"], len(preview["objections"]), file.read_bytes()) == (False, 2, first)

    PerfDb.open(tmp_path / "old").tag("v1")
    write_run(tmp_path / "old", start(operation("b2")), final(contestant(3, 1.0, build="b2"), n=7))
    assert document(warptune("publish", "old", "-o", file, "--force", "--json"))["written"]
    assert "rolling back to v1" in warptune("publish", "old@v1", "-o", file).stdout
    assert file.read_bytes() == first


def test_a_damaged_db_is_published_only_by_force(warptune, tmp_path, dbs):
    write_run(tmp_path / "old", start(), wrong(1))
    (lost,) = (tmp_path / "old/trials").glob("wrong.*")
    lost.write_bytes(lost.read_bytes()[:-1])

    assert "is damaged" in warptune("publish", "old", "-o", "t.json", status=1).stderr
    assert not (tmp_path / "t.json").exists()
    warptune("publish", "old", "-o", "t.json", "--force")


def test_diff_of_a_file_and_a_db_in_each_format(warptune, dbs):
    warptune("publish", "old", "-o", "t.json")

    assert warptune("diff", "t.json", "new", "--fail-slower", "20").stdout.splitlines() == [
        f"scale on {GPU}",
        "geometry  change       old      new    time  config",
        "n=8       removed  5.00 us        -       -  tiled tile=1",
        "n=64      slower   10.0 us  12.0 us  +20.0%  tiled tile=1 -> tiled tile=2",
        "n=100     added          -  5.00 us       -  tiled tile=1",
        "",
        "1 slower, 1 added, 1 removed. Geometric mean of times: +20.0%.",
    ]
    failed = warptune("diff", "old", "new", "--json", "--fail-slower", "19", status=1)
    assert [change["geometry"]["n"] for change in document(failed)["failed"]] == [64]
    assert "n=64: slower" in failed.stderr


def test_energies_are_not_called_times(warptune, tmp_path):
    for name, time_us, energy_uj in (("old", 10.0, 100.0), ("new", 9.0, 150.0)):
        winner = contestant(1, time_us, energy_uj=energy_uj)
        write_run(tmp_path / name, start(operation(objective="energy")), final(winner, objective="energy"))

    done = warptune("diff", "old", "new", "--fail-slower", 5, status=1)

    assert done.stdout.splitlines()[1:] == [
        "geometry  change          old     new  energy  config",
        "n=64      more energy  100 uJ  150 uJ  +50.0%  tiled tile=1",
        "",
        "1 more energy. Geometric mean of energies: +50.0%. Geometric mean of times: -10.0%.",
    ]
    assert done.stderr.startswith("failed: 1 geometry worse by more than 5%")


def test_publish_offers_every_export(warptune):
    offered = " ".join(warptune("publish", "--help").stdout.split())

    assert (
        "json (the default), c-header, python, miopen-perfdb, miopen-finddb, kernel-tuner, vllm or sglang." in offered
    )
    assert all(format.read for format in FORMATS.values() if format.write)  # the gate reads what it writes


def test_users_text_makes_no_markdown(warptune, tmp_path):
    name = "a|`<b>@x\n"
    record = operation(solvers=(name,), builds={name: "b1"})
    write_run(tmp_path / "db", start(record), final(contestant(1, 1.0, solver=name)))

    last = warptune("diff", "db", "db", "--format", "markdown").stdout.splitlines()[-1]

    assert last == "| `n=64` | within noise | 1.00 us | 1.00 us | +0.0% | `` a\\|`<b>@x\\n tile=1 `` |"


def test_merge_lists_conflicts_with_their_origin(warptune, dbs):
    text = warptune("merge", "old", "new", "-o", "db").stdout

    assert f"In conflict: 1.\n  scale on {GPU}, dtype=float32,n=64: selected tiled tile=1\n" in text
    assert "tiled tile=2 won at 12.0 us in run " in text and " on b\n" in text


def test_another_tools_file_goes_in_and_out_through_the_gate(warptune, tmp_path):
    file = tmp_path / "gfx90a68.HIP.fdb.txt"
    file.write_text(FIND_LINE.format(1))
    warptune("merge", file, "-o", "db")
    assert "not checked by warptune" in warptune("show", "db").stdout
    file.write_text(FIND_LINE.format(1) + FIND_LINE.format(2))
    publish = ("publish", "db", "-o", file, "--format", "miopen-finddb")

    assert "covers 1 geometry that" in warptune(*publish, status=1).stderr
    warptune(*publish, "--force")
    assert file.read_text() == FIND_LINE.format(1)


def test_reading_does_not_pay_for_importing_pandas(warptune, dbs):
    assert " pandas\n" not in warptune("publish", "old", "-o", "t.json", python=["-X", "importtime"]).stderr


def test_db_commands(warptune, tmp_path, dbs):
    write_run(tmp_path / "old", start())
    warptune("db", "tag", "old", "v1")
    assert [one["runs"] for one in document(warptune("db", "snapshots", "old", "--json"))] == [1, 2, 2]
    assert warptune("db", "compact", "old").stdout.startswith("3 files became 2.")
    assert warptune("db", "verify", "old").stdout.endswith("No damage found.\n")

    damaged = next(tmp_path.glob("old/finals/*"))
    damaged.write_bytes(b"")
    assert damaged.name in document(warptune("db", "verify", "old", "--json", status=1))["problems"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("diff old gone", "no perf-db or published file at gone"),
        ("diff old new --fail-slower nan", "not a percentage"),
        ("publish old -o t.json --device H100", "--device is not for json"),
        ("publish old -o t.h --format c-header --where n=1", "--where is not for c-header"),
        ("publish old -o t.json --format vllm --max-configs 1", "one of: json, c-header, python"),
    ],
)
def test_bad_input_is_status_2(warptune, dbs, arguments, message):
    assert message in warptune(*arguments.split(), status=2).stderr


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    path = tmp_path_factory.mktemp("mixed")
    places = [{"n": 8}, {"n": 64}, {"n": 9, "device": CPU}, {"n": 10, "operation": "other"}]
    records = [
        record for place in places for record in (trial(detail="=1\n+2", **place), final(contestant(1, 1.0), **place))
    ]
    write_run(path, start(operation(), operation(device=CPU), operation(name="other")), *records)
    return PerfDb.open(path)


@pytest.mark.parametrize(
    ("filters", "sizes"),
    [
        (("scale", None, []), {8, 64, 9}),
        ((None, "h100", []), {8, 64, 10}),
        ((None, None, ["n=64.0,dtype=float32"]), {64}),
        (("scale", "H100", ["n=8", "n=9"]), {8}),
        ((None, None, ["dtype=float16"]), set()),
    ],
)
def test_filters(mixed, filters, sizes):
    assert {
        entry.geometry["n"] for entry in Selection(mixed).entries(Filter(mixed, Query("db", *filters)).keeps)
    } == sizes


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        (("scal", None, []), "Did you mean 'scale'"),
        ((None, "A100", []), "no device in"),
        ((None, None, ["dtyp=x"]), "Did you mean 'dtype'"),
        ((None, None, ["n=big"]), "n must be a whole number"),
    ],
)
def test_a_mistyped_filter_is_not_an_empty_answer(mixed, filters, message):
    with pytest.raises(OptionError, match=message):
        Filter(mixed, Query("db", *filters))


@pytest.mark.parametrize("flags", [[], ["--trials"]])
def test_csv_has_a_column_for_each_field(warptune, mixed, flags):
    [row] = csv.DictReader(
        warptune("show", mixed.path, "--format", "csv", "--device", "xeon", *flags).stdout.splitlines()
    )

    assert (row["device"], row["n"], row["config"], row["checked"]) == (CPU, "9", "tile=1", "true")
    assert row.get("detail") == ("'=1\\n+2" if flags else None)


def test_trials_show_what_their_binaries_take(warptune, tmp_path):
    figures = {"registers": 168, "spill_bytes": 24, "shared_bytes": 49152}
    write_run(tmp_path / "db", start(), replace(trial(1, 5.0), **figures), trial(2, 5.0))
    text, document, sheet = (
        warptune("show", tmp_path / "db", "--trials", "--format", name).stdout for name in ("table", "json", "csv")
    )

    assert "tile=1; 168 registers, 24 B spilled, 49,152 B shared\n" in text and text.endswith("tile=2\n")
    assert [[row[name] for name in figures] for row in json.loads(document)] == [[168, 24, 49152], 3 * [None]]
    rows = csv.DictReader(sheet.splitlines())
    assert [[row[name] for name in figures] for row in rows] == [["168", "24", "49152"], 3 * [""]]


@pytest.mark.parametrize(
    "text", ["=A1", "+1", "-1+2", "@SUM(A1)", " =A1", "\t=A1", "\r=A1", "\uff1dA1", 'a",=A1', "a;=A1"]
)
@pytest.mark.parametrize("delimiter", ",;")
def test_users_text_never_becomes_a_formula(text, delimiter):
    lines = show_handler.csv_lines([{"solver": text, "geometry": {text: text, "n": -1}}], ["solver"], [text, "n"])

    header, row = csv.reader(lines, delimiter=delimiter)

    assert not [cell for cell in (*header, *row) if cell.lstrip().startswith(tuple("=+@\uff1d")) or cell[:3] == "-1+"]
    assert row[-1].endswith("-1") and not row[-1].endswith("'-1")


def test_a_check_for_slowdowns_that_could_not_be_made_fails(warptune, tmp_path, dbs):
    write_run(tmp_path / "cold", start(), final(contestant(1, 99.0), cache="cold"))
    assert "nothing could be compared" in warptune("diff", "old", "cold", "--fail-slower", 5, status=1).stderr

    write_run(tmp_path / "new", start(), final(contestant(1, 5.0), n=8))
    min((tmp_path / "new/finals").iterdir()).write_text("it held the slower winner")
    assert "failed: a perf-db is damaged" in warptune("diff", "old", "new", "--fail-slower", 5, status=1).stderr
    warptune("diff", "old", "new")


def test_a_field_that_was_added_with_a_default_does_not_hide_a_slowdown(warptune, tmp_path, dbs):
    wider = operation("b2", fields=operation().fields | {"batch": Field(int, 1)})
    keys = [as_key({"batch": batch, "dtype": "float32", "n": 64}) for batch in (1, 2)]
    write_run(tmp_path / "wider", start(wider), *(final(contestant(1, 20.0, build="b2"), geometry=key) for key in keys))

    counts = document(warptune("diff", "old", "wider", "--format", "json"))["counts"]

    assert (counts["slower"], counts["added"], counts["removed"]) == (1, 1, 1)
