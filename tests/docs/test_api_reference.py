"""docs/api.md is what the docstrings say, and they describe everything."""

import runpy

import warptune as wt
from support.projects import ROOT

SCRIPT = "scripts/write_api_reference.py"
Reference = runpy.run_path(str(ROOT / SCRIPT))["Reference"]


def test_the_page_is_current():
    assert (ROOT / "docs/api.md").read_text() == Reference().text, f"run {SCRIPT}"


def test_every_name_method_and_keyword_is_described():
    assert Reference().gaps == []


def test_what_is_left_out_is_found(monkeypatch):
    monkeypatch.setattr(wt.Work, "__doc__", "Work.\n\n`flops`, `bytes`: counts.\n`joules`: energy.")
    monkeypatch.setattr(wt.Table.flush, "__doc__", None)
    monkeypatch.setattr(wt, "__dir__", lambda: ["new"])

    assert set(Reference().gaps) >= {
        "wt.new is in none of the GROUPS",
        "wt.Work does not describe `points`",
        "wt.Work describes `joules`, which it does not take",
        "Table.flush has no docstring",
    }
