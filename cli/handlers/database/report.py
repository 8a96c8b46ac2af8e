"""Runs `report`."""

import os

from warptune.cli.handlers.database.opening import on_perf_dbs
from warptune.cli.terminal.output import Output
from warptune.reporting.writing import report
from warptune.storage.queries.filters import Query
from warptune.tasks.core.formatting import count

_FIGURES = ("path", "geometries", "over_default", "over_library", "trials", "failed")


def run(query: Query, library: str | None, path: str, *, as_json: bool) -> None:
    output = Output(as_json)
    os.environ.pop("MPLBACKEND", None)  # one that is not installed here, such as a notebook's, would fail the import
    with on_perf_dbs():
        done = report(
            query.db, path, library=library, operation=query.operation, device=query.device, where=query.where
        )
    selected, trials = count(done.geometries, "selected config"), count(done.trials, "trial")
    line = f"Wrote {path} ({done.size / 1000:,.0f} kB): {selected}, {trials}."
    output.result({name: getattr(done, name) for name in _FIGURES}, [line])
