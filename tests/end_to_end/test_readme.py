"""The README's own example, as it is written there."""

import re

from support.projects import ROOT

README = (ROOT / "README.md").read_text()


def test_the_spec_in_the_readme_tunes(project):
    for language, name in (("python", "scale.py"), ("c", "scale.c")):
        project.write(name, re.search(rf"```{language}\n(.*?)```", README, re.S)[1])

    assert [entry["geometry"] for entry in project.json("tune", "scale.py")["selected"]] == [{"n": 4096}, {"n": 10**6}]


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
