"""`wt.report`: what the command of that name does, for scripts and notebooks."""

from contextlib import suppress
from dataclasses import dataclass

from warptune.database.access import PathName, path_text, reading, spelling_flags
from warptune.orchestrator.model.options import DEFAULT_DB
from warptune.reporting.facts import gather
from warptune.storage.db.locations import is_file, locate, read_regular, replace_file
from warptune.storage.queries.filters import Query, Where
from warptune.tasks.core.errors import OptionError

_DOCTYPE = b"<!doctype html>"


@dataclass(frozen=True, kw_only=True)
class Report:
    """The page that `wt.report` wrote, and the figures at its top."""

    path: str
    size: int  # in bytes
    geometries: int  # that have a selected config
    over_default: float | None  # the geometric mean of the speed-ups
    over_library: float | None
    trials: int
    failed: int


def report(
    db: PathName = DEFAULT_DB,
    output: PathName = "report.html",
    *,
    library: str | None = None,
    operation: str | None = None,
    device: str | None = None,
    where: Where = (),
) -> Report:
    """Writes one HTML page about a perf-db, as `warptune report` does. The page needs no network and runs no script.

    It shows speed-ups, which parameters matter in each search, rooflines, the ranks' time lines and failures.
    `db` is a folder, an `s3://` address or `DB@SNAPSHOT`. An `output` that exists is replaced only if it is an HTML
    page. `library` names the solver to compare with, if it is not named `library`. `operation`, `device` (a part of
    its name) and `where` (such as `{"m": 64}` or `"m=64"`) narrow the page; a name that the perf-db lacks is an error.
    A damaged file gives a `StorageWarning`, and the page names it too.
    """
    path = path_text("output", output)
    _require_replaceable(path)
    query = Query(path_text("db", db), operation, device, where)
    with spelling_flags(report), reading(query.db) as opened:
        facts = gather(opened, query, library)
    from warptune.reporting.page import page  # matplotlib, which a mistyped name need not wait for
    from warptune.reporting.results import mean

    data = page(facts).encode()
    replace_file(locate(path), data)
    return Report(
        path=path,
        size=len(data),
        geometries=len(facts.standings),
        over_default=mean(one.over_default for one in facts.standings),
        over_library=mean(one.over(facts.library) for one in facts.standings),
        trials=facts.outcomes.trials,
        failed=facts.outcomes.failed,
    )


def _require_replaceable(path: str) -> None:
    """Refuses to replace a file that is no HTML page: a slip such as `-o tuned.json` must not cost it."""
    if not is_file(locate(path)) or path.lower().endswith((".html", ".htm")):
        return
    with suppress(OSError):
        if read_regular(locate(path))[: len(_DOCTYPE)].lower() not in (b"", _DOCTYPE):
            raise OptionError(f"{path} is not an HTML page, so it was left as it is. Write the page to another file.")
