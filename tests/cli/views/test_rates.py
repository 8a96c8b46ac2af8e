"""Rates and their means, between days and between machines."""

import json

import pytest

from support.perfdb_records import CPU, GPU, contestant, final, operation, start, write_run
from warptune.cli.views import rates
from warptune.database.comparing import read_db, rivals
from warptune.tasks.core.errors import OptionError
from warptune.tasks.core.values import as_key

OTHER_GPU = "NVIDIA A100 (sm_80, 108 SMs)"


def write(path, device, speeds):
    """`speeds` are GB/s by operation, dtype and n. Only saxpy has flops."""
    finals = [
        final(
            contestant(1, n / speed),
            operation=name,
            device=device,
            geometry=as_key({"n": n, "dtype": dtype}),
            bytes=1000.0 * n,
            flops=100.0 * n * (name == "saxpy"),
        )
        for (name, dtype, n), speed in speeds.items()
    ]
    write_run(path, start(*(operation(name=name, device=device) for name in ("fill", "saxpy"))), *finals)


SPEEDS = {("fill", "int32", 1): 10, ("fill", "int32", 2): 1000, ("saxpy", "int32", 1): 800, ("fill", "int64", 1): 7}


def test_means_are_by_operation_and_dtype_and_then_by_dtype(tmp_path):
    write(tmp_path, GPU, SPEEDS)
    side = read_db(str(tmp_path))

    assert list(rates.lines([rates.Case(entry, side.rates_of(entry)) for entry in side.entries], 80)) == [
        f"Geometric means on {GPU}",
        "operation  dtype  geometries  GFLOP/s  GB/s",
        "fill       int32           2        -   100",
        "fill       int64           1        -  7.00",
        "saxpy      int32           1     80.0   800",
        "(all)      int32           3        -   200",
        "",
    ]


def test_two_machines_are_compared_on_the_geometries_that_both_have(warptune, tmp_path):
    write(tmp_path / "a", OTHER_GPU, {case: speed / 2 for case, speed in SPEEDS.items()})
    write(tmp_path / "b", GPU, SPEEDS | {("fill", "int32", 3): 0.001})

    assert "add --across-devices" in warptune("diff", "a", "b", "--fail-slower", 5, status=1).stderr
    lines = warptune("diff", "a", "b", "--across-devices").stdout.splitlines()
    assert any(line.startswith("n=2,dtype=int32") and "-50.0%    1,000" in line for line in lines)
    assert ["(all)", "int32", "3", "-", "100", "->", "200", "+100.0%"] in map(str.split, lines)
    assert f"Old results for {GPU} are from {OTHER_GPU}." in lines
    markdown = warptune("diff", "a", "b", "--across-devices", "--format", "markdown").stdout
    assert "| `(all)` | `int32` | 3 | - | 100 -> 200 | +100.0% |" in markdown

    report = json.loads(warptune("diff", "b", "a", "--across-devices", "--json", "--fail-slower", 5, status=1).stdout)
    mean = report["mean_rates"][-1]
    assert (mean["operation"], mean["dtype"], len(report["rates"]), len(report["failed"])) == (None, "int32", 4, 4)
    assert (mean["old"]["gbytes_per_s"], mean["gbytes_per_s"]) == pytest.approx((200, 100))


def test_devices_are_paired_only_where_there_is_no_doubt():
    assert rivals({GPU}, {CPU}) == {GPU: CPU}
    assert rivals({GPU, CPU}, {GPU}) == {}
    for imported in ("gfx90a68 (gfx90a, 104 CUs)", "NVIDIA A100"):
        assert rivals({imported}, {GPU, CPU}) == {imported: GPU}
    assert rivals({GPU, CPU}, {OTHER_GPU}) == {GPU: OTHER_GPU}
    with pytest.raises(OptionError, match="cannot tell"):
        rivals({GPU, OTHER_GPU}, {"B200 (sm_100, 148 SMs)"})
