"""The whole page. It has no script, and its policy forbids the browser every request."""

from importlib.metadata import version
from pathlib import Path

from warptune.cli.report.facts import ReportData
from warptune.cli.report.failures import failures
from warptune.cli.report.markup import Html, join, tag
from warptune.cli.report.plotting import house_style
from warptune.cli.report.results import results
from warptune.cli.report.roofline import rooflines
from warptune.cli.report.runs import runs
from warptune.cli.report.summary import headline, summary

_HEAD = Html("""<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
""")
_STYLE = Html("\n" + Path(__file__).with_name("style.css").read_text(encoding="utf-8"))
_TITLES = {"results": "Speed-ups and winners", "rooflines": "Rooflines", "runs": "Time lines", "failures": "Failures"}
_PAGE_BYTES = 8_000_000  # tables are cut to fit


def page(facts: ReportData) -> Html:
    """Renders the whole report. The same rows give the same page."""
    source = f"{facts.request.db} {facts.request.filters}".rstrip()
    titles = _TITLES if facts.runs or facts.standings or facts.outcomes.trials else {}
    with house_style():
        contents = {"rooflines": join(rooflines(facts)), "runs": join(runs(facts)), "failures": join(failures(facts))}
        contents["results"] = join(results(facts, _PAGE_BYTES - sum(len(part.encode()) for part in contents.values())))
    parts = [tag("section", tag("h2", title), contents[name], id=name) for name, title in titles.items()]
    header = tag(
        "header",
        tag("p.source", "warptune report of ", tag("code", source)),
        tag("h1", headline(facts)),
        tag("nav", *(tag("a", title, href=f"#{name}") for name, title in titles.items())),
    )
    head = tag("head", _HEAD, tag("title", f"{source}: warptune report"), tag("style", _STYLE))
    footer = tag("footer", f"Written by warptune {version('warptune')}.")
    body = tag("body", header, tag("main", tag("section", *summary(facts), id="summary"), *parts), footer)
    return join([Html("<!doctype html>\n"), tag("html", head, body, lang="en"), Html("\n")])
