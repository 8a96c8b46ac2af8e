"""What both languages write: each operation's configs, numbered, and its entries and rules in those numbers."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from warptune.storage.lookup.arithmetic import OCTAVE
from warptune.storage.lookup.published import entry_order
from warptune.storage.lookup.rules import METHODS, DefaultRecipes, Recipe, Rule, TreeNode
from warptune.tasks.core.devices import is_gpu
from warptune.tasks.core.errors import OptionError
from warptune.tasks.core.fields import Field
from warptune.tasks.core.records import Entry, OperationRecord
from warptune.tasks.core.values import Scalar, Value, as_key, as_text

MARK = "Written by `warptune publish`. Publish again instead of editing it."


class OperationTable(NamedTuple):
    """One operation's entries and rules, in which a config is a position in `configs`."""

    name: str
    fields: Mapping[str, Field]
    configs: list[tuple[str, dict[str, Value]]]  # each with its solver
    defaults: dict[str, int]  # by device, sorted
    gpu_default: int  # for devices that are not listed
    cpu_default: int
    entries: list[tuple[str, tuple[Scalar, ...], int]]  # device, geometry, config; sorted
    rules: list[tuple[Rule, list[int]]]  # each with the config of each of its choices
    conditional: list[str]  # the solvers that have `applies`
    recipes: dict[int, Recipe]  # by config, for those that have one
    solvers: list[str]  # also those with no config here


def operation_tables(
    records: Iterable[OperationRecord], entries: Sequence[Entry], rules: Sequence[Rule], recipes: DefaultRecipes
) -> list[OperationTable]:
    ordered = sorted(records, key=lambda record: (record.name, record.device))
    return [
        _table(
            [record for record in ordered if record.name == name],
            sorted((entry for entry in entries if entry.operation == name), key=entry_order),
            [rule for rule in rules if rule.operation == name],
            recipes,
        )
        for name in dict.fromkeys(record.name for record in ordered)
    ]


def identifiers(names: Iterable[str]) -> dict[str, str]:
    """Distinct identifiers that are safe after a prefix in C and Python. A name that is one stays as it is."""
    plain = {name: re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:40].rstrip("_") or "x" for name in names}
    taken = {name for name, word in plain.items() if name == word}
    for name, word in plain.items():
        if name != word:
            number = 1
            while plain[name] in taken:
                number += 1
                plain[name] = f"{word}_{number}"
            taken.add(plain[name])
    return plain


def remark(text: str) -> str:
    """Makes text safe in a comment: without what could end one, continue its line, or form a trigraph."""
    return re.sub(r"[^ -~]|\\|(?<=\*)/|(?<=/)\*|(?<=\?)\?", "_", text)[:200]


def title(rule: Rule) -> str:
    where = f", {as_text(rule.where)}" if rule.where else ""
    return remark(f"By {METHODS[rule.method]}: {rule.operation} on {rule.device}{where}")


def describe(solver: str, config: Mapping[str, Value]) -> str:
    return remark(f"{solver} {as_text(config)}".strip())


def level_test(node: TreeNode, value: Callable[[str], str], level: Callable[[str], str]) -> tuple[str, str]:
    """A node's test, which reads the same in C and Python, and what it means."""
    if "multiple_of" in node:
        return f"{value(node['field'])} % {node['multiple_of']} == 0", remark(f"{node['field']} is a multiple")
    powers = list(node["powers"].items())
    code = "".join(f" {'+' if power > 0 else '-'} {level(name)}" for name, power in powers).removeprefix(" + ")
    words = "".join(f" {'*' if power > 0 else '/'} {name}" for name, power in powers).removeprefix(" * ")
    limit = 2 ** min(node["below"] / OCTAVE, 1000)
    return f"{code} < {node['below']}", remark(
        f"{words} is below about {limit:{'.0f' if 100 < limit < 1e15 else '.3g'}}"
    )


def range_tests(rule: Rule, value: Callable[[str], str]) -> Iterator[tuple[str, list[str]]]:
    """Each solver, and tests of which any puts a geometry beyond its range. They read the same in C and Python."""
    for solver, ranges in rule.ranges.items():
        ends = ((name, *pair) for name, both in ranges.items() for pair in zip("<>", both, strict=True))
        yield solver, [f"{value(name)} {sign} {end!r}" for name, sign, end in ends if end is not None]


def caution(table: OperationTable) -> str:
    return (
        f"Give `legal` when asking for an untuned geometry of {table.name}, since this code cannot tell whether "
        f"these solvers apply: {', '.join(table.conditional)}."
    )


def _table(
    records: list[OperationRecord], entries: list[Entry], rules: list[Rule], default_recipes: DefaultRecipes
) -> OperationTable:
    first = records[0]
    if other := next((one for one in records if list(one.fields.items()) != list(first.fields.items())), None):
        raise OptionError(
            f"{first.name} has other fields on {other.device} than on {first.device}, and generated code has one "
            "geometry for each operation. Choose a device with --device, or tune both with one spec."
        )
    numbers: dict[tuple[str, str, str], int] = {}
    recipes: dict[int, Recipe] = {}
    configs: list[tuple[str, dict[str, Value]]] = []

    def number(solver: str, config: Mapping[str, Value], recipe: Recipe | None) -> int:
        if (key := (solver, as_key(config), repr(recipe))) not in numbers:
            numbers[key] = len(configs)
            recipes.update({len(configs): recipe} if recipe else {})
            configs.append((solver, dict(sorted(config.items()))))
        return numbers[key]

    defaults = {
        record.device: number(
            record.default_solver, record.default_config, default_recipes.get((record.name, record.device))
        )
        for record in records
    }
    gpu, cpu = (next((n for device, n in defaults.items() if is_gpu(device) == kind), 0) for kind in (True, False))
    listed = [(one.device, tuple(one.geometry.values()), number(one.solver, one.config, one.recipe)) for one in entries]
    numbered = [
        (rule, [number(choice.solver, choice.config, choice.recipe) for choice in rule.choices]) for rule in rules
    ]
    conditional = sorted({solver for record in records for solver in record.conditional} & dict(configs).keys())
    solvers = sorted({solver for record in records for solver in record.solvers} | dict(configs).keys())
    return OperationTable(
        first.name, first.fields, configs, defaults, gpu, cpu, listed, numbered, conditional, recipes, solvers
    )
