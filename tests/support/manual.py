"""The manual's pages and their code blocks.

tests/docs runs each page's `sh` and `python` blocks in order, in a copy of the folder that the quick start leaves.
Each is a process of its own. A comment on the line before a block, which readers do not see, changes that:

    <!-- file: NAME -->       it is saved under that name, for later blocks to use
    <!-- dry run: WHY -->     its `warptune tune` commands get --dry-run
    <!-- not run: WHY -->     it is only parsed, and its warptune commands are checked against the real flags

A `text` block right after a block that is run as it stands, with only a blank line between them, is its output. Paste
what the command printed, and put a line of `...` in place of rows that you leave out. Each of its words must then
occur in stdout or stderr, except for those with a digit, the value in `name=value`, and `_VARYING`'s. To exempt more:

    <!-- varies: WORD ... --> these depend on the machine or on timing, as a winning solver's name does
"""

import re
from dataclasses import dataclass

from support.projects import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_FENCED = r"(?:<!-- ({markers}): (.+) -->\n)?```({language})\n((?s:.*?))^```\n"
_CODE = _FENCED.format(markers="file|dry run|not run", language=r"\w*")
_OUTPUT = _FENCED.format(markers="varies", language="text")
_BLOCK = re.compile(rf"^{_CODE}(?:\n{_OUTPUT})?", re.M)

# What another CPU, or the same one under load, may not print.
_VARYING = re.compile(
    r"Intel\(R\) Xeon\(R\) Processor|(?<=\d )[num]?s\b|\btie\b|is default|tied with \d+ other configs?|error \d\S+"
    r"|unconfirmed|best tuned config|from identical binaries"
)


@dataclass(frozen=True)
class Block:
    marker: str
    argument: str
    language: str
    code: str
    varies: str = ""
    output: str = ""

    def not_printed(self, printed):
        """The words of the output that the page shows which are not in the real one."""
        steady = re.sub(r"=[^\s,]*|[\w.+-]*\d[\w.+-]*", " ", _VARYING.sub(" ", self.output))
        return _words(steady) - _words(f"{printed} {self.varies}")


def _words(text):
    """In the singular, since a count that varies may be 1."""
    return {re.sub("ies$", "y", word).removesuffix("s") or word for word in re.findall(r"[A-Za-z_]+", text)}


def blocks(page):
    return [Block(*parts[:4], varies=parts[5], output=parts[7]) for parts in _BLOCK.findall(page.read_text())]


def prose(page):
    return _BLOCK.sub("", page.read_text())
