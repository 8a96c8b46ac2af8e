"""The manual's commands and code, run as they stand. support/manual.py describes the markers."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

import pytest

from support.manual import PAGES, blocks
from support.projects import ROOT, Project

QUICK_START = ROOT / "docs/quick-start.md"
INTERPRETERS = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}


def is_run(block):
    return block.language in INTERPRETERS and block.marker not in ("file", "not run")


def follow(page, folder):
    """Gives what its blocks print, having compared it with the output that the page shows."""
    reader, printed = Project(folder), ""
    reader.environment = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "WARPTUNE_CACHE_DIR": str(folder / ".cache"),
    }
    for block in blocks(page):
        if block.marker == "file":
            reader.write(block.argument, block.code)
        elif is_run(block):
            flag = "--dry-run " if block.marker == "dry run" else ""
            code = block.code.replace("warptune tune ", f"warptune tune {flag}")
            out, err = reader.run(code, command=INTERPRETERS[block.language])
            if code == block.code:
                assert not block.not_printed(out + err), f"{block.code}\n{err}{out}"
            printed += out
    return printed


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quick-start")
    return folder, follow(QUICK_START, folder)


def test_the_quick_start_ends_with_an_exact_and_a_predicted_config(started):
    _, printed = started

    assert [line.split()[:2] for line in printed.splitlines()[-2:]] == [["30011", "exact"], ["50000", "predicted"]]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != QUICK_START and any(map(is_run, blocks(page)))],
    ids=lambda page: page.stem,
)
def test_every_block_of_a_page_succeeds(page, started, tmp_path):
    if any(block.language == "make" for block in blocks(page)) and not shutil.which("make"):
        pytest.skip("it needs make")
    shutil.copytree(started[0], tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")

    assert follow(page, tmp_path)


SHOWN = "scale on Intel(R) Xeon(R) Processor\n...\nn=5  1.2 ms  tie (0.9-1.1)  loop FAST=true\nFinished: 2 trials.\n"


@pytest.mark.parametrize(
    ("marker", "printed", "missing"),
    [
        ("", "scale on EPYC n=7 950 us 1.50x (1.4-1.6) loop FAST=false Finished: 1 trial.", set()),
        ("", "scale on EPYC n=7 library FAST=false Done: 1 trial.", {"loop", "Finished"}),
        ("<!-- varies: loop -->\n", "scale on EPYC n=7 library QUICK=false Finished: 1 trial.", {"FAST"}),
    ],
)
def test_shown_output_may_differ_only_in_what_varies(marker, printed, missing, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```sh\necho '{printed}'\n```\n\n{marker}```text\n{SHOWN}```\n")

    assert [block.not_printed(printed) for block in blocks(page)] == [missing]
    with pytest.raises(AssertionError) if missing else contextlib.nullcontext():
        follow(page, tmp_path)
