"""Runs `report`."""

import os
from contextlib import suppress

from warptune.cli.report.facts import gather
from warptune.cli.terminal.output import Output
from warptune.cli.terminal.text import count
from warptune.cli.views.filters import Query, opened
from warptune.storage.db.locations import is_file, locate, read_regular, replace_file
from warptune.tasks.core.errors import OptionError

_DOCTYPE = b"<!doctype html>"


def run(query: Query, library: str | None, path: str, *, as_json: bool) -> None:
    output = Output(as_json)
    _require_replaceable(path)
    with opened(query.db) as db:
        facts = gather(db, query, library)
    os.environ.pop("MPLBACKEND", None)  # one that is not installed here, such as a notebook's, would fail the import
    from warptune.cli.report.page import figures, page

    data = page(facts).encode()
    replace_file(locate(path), data)
    selected, trials = count(len(facts.standings), "selected config"), count(facts.outcomes.trials, "trial")
    line = f"Wrote {path} ({len(data) / 1000:,.0f} kB): {selected}, {trials}."
    output.result({"path": path, **figures(facts)}, [line])


def _require_replaceable(path: str) -> None:
    """Refuses to replace a file that is no HTML page: a slip such as `-o tuned.json` must not cost it."""
    if not is_file(locate(path)) or path.lower().endswith((".html", ".htm")):
        return
    with suppress(OSError):
        if read_regular(locate(path))[: len(_DOCTYPE)].lower() not in (b"", _DOCTYPE):
            raise OptionError(f"{path} is not an HTML page, so it was left as it is. Give -o another name.")
