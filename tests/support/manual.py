"""The manual's pages and their code blocks.

tests/docs runs each page's `sh` and `python` blocks in order, in a copy of the folder that the quick start leaves.
Each is a process of its own. A comment on the line before a block, which readers do not see, changes that:

    <!-- file: NAME -->       it is saved under that name, for later blocks to use
    <!-- dry run: WHY -->     its `warptune tune` commands get --dry-run
    <!-- not run: WHY -->     it is only parsed, and its warptune commands are checked against the real flags
"""

import re
from dataclasses import dataclass

from support.projects import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(r"^(?:<!-- (file|dry run|not run): (.+) -->\n)?```(\w*)\n((?s:.*?))^```\n", re.M)


@dataclass(frozen=True)
class Block:
    marker: str
    argument: str
    language: str
    code: str


def blocks(page):
    return [Block(*parts) for parts in _BLOCK.findall(page.read_text())]


def prose(page):
    return _BLOCK.sub("", page.read_text())
