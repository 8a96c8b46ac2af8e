"""The table behind every result's `repr` and `_repr_html_`."""

import itertools
from xml.etree import ElementTree

from warptune.tasks.core.display import MOST_HTML_ROWS, Summary


def endless():
    return Summary("Title", ["name", "empty", ">n"], (["row", None, 10**n] for n in itertools.count()), 50_000)


def test_only_the_first_rows_are_read_and_empty_columns_go():
    lines = endless().text().splitlines()
    assert lines[:3] == ["Title", "  name      n", "  row       1"]
    assert lines[-2:] == ["  row   10000", "  ... and 49,995 more"]
    assert len(ElementTree.fromstring(endless().html()).findall(".//tbody/tr")) == MOST_HTML_ROWS


def test_users_text_stays_text():
    text = "<script>$x$&\x1b[2J\n"
    summary = Summary(text, [text], [[text]], notes=[text])
    assert summary.text().split("\n  ") == [r"<script>$x$&\x1b[2J\n"] * 4
    page = ElementTree.fromstring(summary.html())
    assert "".join(page.itertext()) == r"<script>$x$&\x1b[2J\n" * 4
    assert not [piece for piece in page.itertext() if piece.count("$") > 1]  # which MathJax would typeset
