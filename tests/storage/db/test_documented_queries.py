"""The queries of docs/formats.md, run as they stand."""

import re
import shutil
from pathlib import Path

import duckdb
import pytest

from support.perfdb_records import CPU, GPU, geometry, start, trial, write_run, wrong
from warptune.storage.merge import merge

DOC = Path(__file__).parents[3] / "docs/formats.md"
BEST = {(GPU, geometry(64)): 2.5, (GPU, geometry(8)): 4.5, (CPU, geometry(64)): 6.5}


def query(language):
    return re.search(f"```{language}\n(.*?)```", DOC.read_text(), re.DOTALL)[1]


@pytest.fixture(autouse=True)
def db_in_use(tmp_path, monkeypatch):
    """With failures, rows that two files hold, and an unfinished write."""
    monkeypatch.chdir(tmp_path)
    write_run("a", start(), trial(2), trial(3, n=8), wrong(0), trial(0, status="too_slow"))
    write_run("b", start(), trial(1), trial(5, device=CPU))
    merge(["a", "b"], "perfdb")
    shutil.copy(next(Path("a/trials").glob("trials.*")), "perfdb/trials/trials.again.parquet")
    Path("perfdb/trials/.half.tmp").write_text("PAR1")


def test_duckdb():
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        rows = connection.sql(query("sql")).fetchall()

    assert {row[:2]: row[2] for row in rows} == BEST


def test_pandas():
    printed = []
    names = {"print": printed.append}

    exec(query("python"), names)

    assert (printed[0].to_dict(), len(names["trials"])) == (BEST, 6)
