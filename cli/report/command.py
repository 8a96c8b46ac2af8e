"""Runs `report`."""

import os
from pathlib import Path

from warptune.cli.database import opened
from warptune.cli.output import Output
from warptune.cli.report.facts import Request, gather
from warptune.cli.text import count
from warptune.storage.atomic import replace_file


def run(request: Request, path: str, *, as_json: bool) -> None:
    output = Output()
    with opened(request.db) as db:
        facts = gather(db, request)
    os.environ.pop("MPLBACKEND", None)  # one that is not installed here, such as a notebook's, would fail the import
    from warptune.cli.report.page import page
    from warptune.cli.report.summary import figures

    data = page(facts).encode()
    replace_file(Path(path), data)
    if as_json:
        return output.document({"file": path, **figures(facts)})
    selected, trials = count(len(facts.standings), "selected config"), count(facts.outcomes.trials, "trial")
    output.lines([f"wrote {path} ({len(data) / 1000:,.0f} kB): {selected}, {trials}"])
