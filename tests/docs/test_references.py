"""What the manual names exists, and what exists is in the manual."""

import inspect
import re
import shlex
import subprocess

import pytest
import typer

import warptune as wt
from support.manual import PAGES, blocks, prose
from support.projects import ROOT
from warptune.cli.commands import app
from warptune.storage.db.schema import FINALS, RANKS, RUNS, SECTIONS, TRIALS
from warptune.tasks import builtins
from warptune.tasks.spec.loading import load_spec

MANUAL = [page for page in PAGES if page.name != "performance.md"]  # whose flags are the benchmarks' own
FOLDERS = ("api", "cli", "orchestrator", "storage", "tasks")
TEXT = "\n".join(page.read_text() for page in MANUAL)
SPAN = re.compile(r"`([^`]+)`")
FLAG = r"(?<![\w-])--[a-z][a-z-]*"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def commands(command, *path):
    yield path, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, *path, name)


COMMANDS = dict(commands(typer.main.get_command(app)))


def flags(command):
    return {name for parameter in command.params for name in parameter.opts if name.startswith("--")} | {"--help"}


def page_named(name):
    return (ROOT / "docs" / name).read_text()


def spans(text):
    return SPAN.findall(text)


def names(text):
    """The words in its code spans."""
    return set(re.findall(r"\w+", " ".join(spans(text))))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", SPAN.sub("", prose(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert sorted(re.findall(r"^\| \[.*?\]\((.*?)\)", prose(PAGES[0]), re.M)) == [f"docs/{p.name}" for p in PAGES[1:]]


def test_pages_that_the_code_names_exist():
    sources = [path for folder in (*FOLDERS, "benchmarks", "examples") for path in (ROOT / folder).rglob("*.py")]
    named = {name for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text())}

    assert named and {name for name in named if not (ROOT / name).exists()} == set()


def test_files_that_the_architecture_names_exist():
    paths = [span for span in spans(prose(ROOT / "docs/architecture.md")) if re.fullmatch(r"[\w/-]+(\.py|\.h|/)", span)]
    missing = [path for path in paths if not (ROOT / path).exists()]

    assert paths and missing == []


@each_page
def test_blocks_parse_even_if_they_are_not_run(page):
    assert "<!--" not in prose(page), "a marker is misspelt, or not right above its block"
    for block in blocks(page):
        if block.marker == "file":
            assert block.argument in spans(prose(page)), "readers cannot see the marker, so name the file"
        if block.language == "python":
            compile(block.code, page.name, "exec")
        elif block.language == "sh":
            subprocess.run(["bash", "-n", "-c", block.code], check=True)
            lines = re.sub(r" (&&|\|\|) ", "\n", block.code)
            for line in re.findall(r"(?:^|scripts/run |-m )warptune(?:\.cli)? (.*)", lines, re.M):
                words = shlex.split(line, comments=True)
                path = tuple(words[:2] if words[0] == "db" else words[:1])
                COMMANDS[path].make_context(path[-1], words[len(path) :])  # raises for what it would refuse


def test_the_reference_has_every_command_and_flag():
    reference = page_named("commands.md")
    every_flag = set().union(*map(flags, COMMANDS.values()))

    assert [path for path in COMMANDS if path and not re.search(rf"`{' '.join(path)}\b", reference)] == []
    assert every_flag - set(re.findall(FLAG, reference)) == set()


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.stem)
def test_flags_in_the_text_are_known(page):
    for span in spans(prose(page)):
        first = span.removeprefix("warptune ").split()[0]
        owners = [command for path, command in COMMANDS.items() if path[:1] == (first,)] or COMMANDS.values()
        assert set(re.findall(FLAG, span)) <= set().union(*map(flags, owners)), span


def test_public_names_are_those_of_the_manual():
    assert set(re.findall(r"\bwt\.(\w+)", TEXT)) == {*wt.__all__, "open"}


@pytest.mark.parametrize(
    ("name", "pages"),
    [
        *((name, ["specs.md"]) for name in ("Operation", "Field", "Work", "C", "Python")),
        *((name, ["specs.md", "cuda.md"]) for name in ("Launch", "Cuda")),
        ("Triton", ["specs.md", "triton.md"]),
        ("Command", ["specs.md", "outside-programs.md"]),
        ("tuned", ["triton.md"]),
        ("load", ["run-time.md"]),
        ("perf_dispatch", ["perf-dispatch.md"]),
        ("Entry", ["commands.md"]),
    ],
)
def test_keywords_are_described(name, pages):
    parameters = inspect.signature(getattr(wt, name)).parameters.values()
    keywords = {p.name for p in parameters if p.kind == p.KEYWORD_ONLY or p.default is not p.empty}

    assert keywords - set().union(*(names(prose(ROOT / "docs" / page)) for page in pages)) == set()


def test_environment_variables_are_those_of_the_manual():
    code = "".join(path.read_text() for folder in FOLDERS for path in (ROOT / folder).rglob("*.py"))

    assert set(re.findall(r"WARPTUNE_\w+", TEXT)) == set(re.findall(r'\b(WARPTUNE_\w*[A-Z])["=]', code))


@pytest.mark.parametrize("table", [RUNS, TRIALS, FINALS, RANKS, SECTIONS], ids=lambda table: table.name)
def test_a_table_is_described_with_all_its_columns(table):
    row = re.search(rf"^\| `{table.name}` \|(.*)", page_named("formats.md"), re.M)[1]

    assert names(row) | {"run", "seq"} == set(table.schema.names)


@pytest.mark.parametrize("name", builtins.NAMES)
def test_a_built_in_is_listed_with_its_cuda_and_c_solvers(name):
    cells = re.search(rf"^\| `{name}` \|(.*?)\|(.*?)\|", page_named("built-ins.md"), re.M).groups()
    operations = load_spec(name)

    for cell, kind in zip(cells, (wt.Cuda, wt.C), strict=True):
        solvers = {solver.name for one in operations for solver in one.solvers if isinstance(solver, kind)}
        assert names(cell) - {one.name for one in operations} == solvers
