"""Writes `--format python`."""

import inspect
import textwrap
from collections.abc import Iterator, Sequence

from warptune.storage.lookup import arithmetic
from warptune.storage.lookup.rules import Rule, TreeNode, is_categorical
from warptune.storage.publish.codegen import model

_START = f'''"""{model.MARK}

    answer = select("gemm", m=1024, n=700, k=512)    # .solver, .config and .match
    answer = select("gemm", device, legal, m=1024, n=700, k=512)

`device` is a key of the operation's "defaults", and may be None if there is only one. `legal(solver, config)` may
refuse configs. The answer is the tuned entry, or else the first legal prediction, or else the default.
"""

import math
import operator
from collections import namedtuple
from collections.abc import Sequence

Answer = namedtuple("Answer", "solver config match")


def select(operation, device=None, legal=None, /, **given):
    table = OPERATIONS[operation]
    if device is None:
        if len(table["defaults"]) > 1:
            raise ValueError(f"{{operation}} was tuned on several devices. Give one of {{list(table['defaults'])}}.")
        (device,) = table["defaults"]
    for number, match in _candidates(table, device, _geometry(table["fields"], given), legal):
        solver, config = table["configs"][number]
        if match == "default" or legal is None or legal(solver, dict(config)):
            return Answer(solver, dict(config), match)


def _candidates(table, device, geometry, legal):
    if (key := (device, *geometry.values())) in table["entries"]:
        yield table["entries"][key], "exact"
    category = (device, *(geometry[name] for name in table["categorical"]))
    if rule := table["rules"].get(category):
        # Where nothing checks, a solver comes last if the tuned geometries suggest that it does not apply.
        tests = table["beyond"].get(category, {{}}) if legal is None else {{}}
        beyond = [solver for solver, test in tests.items() if test(geometry)]
        for number in sorted(rule(geometry), key=lambda number: table["configs"][number][0] in beyond):
            yield number, "predicted"
    of_its_kind = table["cpu_default" if device.endswith(" cores)") else "gpu_default"]
    family = device[device.rfind("(") :][:4] if "(" in device else None  # such as sm_ or gfx
    alike = (number for other, number in table["defaults"].items() if other[other.rfind("(") :][:4] == family)
    yield table["defaults"].get(device, next(alike, of_its_kind)), "default"


def _geometry(fields, given):
    if unknown := given.keys() - fields.keys():
        raise ValueError(f"unknown field {{min(unknown)!r}}. Choose from {{list(fields)}}.")
    geometry = {{}}
    for name, (kind, default) in fields.items():
        value = given.get(name, default)
        if value is None or kind(value) != value:
            raise ValueError(f"{{name}} must be given as {{kind.__name__}}, not {{value!r}}.")
        geometry[name] = kind(value)
    return geometry
'''


def render_python(operations: Sequence[model.OperationTable]) -> str:
    shared = (arithmetic.level, arithmetic.weights, arithmetic.cheapest_first)
    start = _START.rstrip()
    if any(table.recipes for table in operations):
        start = start.replace('config match"', 'config match recipe"')
        start = start.replace("(config), match)", '(config), match, table.get("recipes", {}).get(number))')
    parts = [start, *(inspect.getsource(function).rstrip() for function in shared)]
    tables: list[str] = []
    for place, table in enumerate(operations):
        names = [f"_rule_{place}_{number}" for number in range(len(table.rules))]
        parts += ("\n".join(_rule(name, table, *rule)) for name, rule in zip(names, table.rules, strict=True))
        tables += _table(table, names)
    return "\n\n\n".join([*parts, "\n".join(["OPERATIONS = {", *(f"    {line}" for line in tables), "}\n"])])


def _table(table: model.OperationTable, rules: Sequence[str]) -> Iterator[str]:
    fields = ", ".join(f"{name!a}: ({one.type.__name__}, {one.default!a})" for name, one in table.fields.items())
    if table.conditional:
        yield f"# {model.remark(model.caution(table))}"
    yield f"{table.name!a}: {{"
    yield f'    "fields": {{{fields}}},'
    yield f'    "categorical": {[name for name, field in table.fields.items() if is_categorical(field)]!a},'
    yield '    "configs": ['
    yield from (f"        {config!a},  # {number}" for number, config in enumerate(table.configs))
    yield "    ],"
    if table.recipes:
        yield '    "recipes": {'
        yield from (f"        {number}: {recipe!a}," for number, recipe in table.recipes.items())
        yield "    },"
    yield f'    "defaults": {table.defaults!a},'
    yield f'    "gpu_default": {table.gpu_default},'
    yield f'    "cpu_default": {table.cpu_default},'
    yield '    "entries": {'
    yield from (f"        {(device, *geometry)!a}: {config}," for device, geometry, config in table.entries)
    yield "    },"
    yield '    "rules": {'
    for name, (rule, _) in zip(rules, table.rules, strict=True):
        yield f"        {(rule.device, *rule.where.values())!a}: {name},"
    yield "    },"
    yield '    "beyond": {'
    for rule in (rule for rule, _ in table.rules if rule.ranges):
        yield f"        {(rule.device, *rule.where.values())!a}: {{"
        for solver, tests in model.range_tests(rule, lambda name: f"g[{name!a}]"):
            yield f"            {solver!a}: lambda g: {' or '.join(tests)},"
        yield "        },"
    yield "    },"
    yield "},"


def _rule(name: str, table: model.OperationTable, rule: Rule, configs: list[int]) -> Iterator[str]:
    yield f"def {name}(g):"
    yield f"    # {model.title(rule)}"
    if rule.tree:
        yield from _node(rule.tree, table, configs, "    ")
        return
    yield _wrapped("    configs = ", tuple(configs))
    yield _wrapped("    points = ", tuple(map(tuple, rule.points)))
    yield "    costs = ("
    yield from (f"{_wrapped(' ' * 8, tuple(row))}," for row in rule.costs)
    yield "    )"
    yield f"    shares = weights({rule.method!a}, points, [level(g[name]) for name in {list(rule.axes)!a}])"
    yield "    return [configs[place] for place in cheapest_first(shares, costs)]"


def _node(node: TreeNode, table: model.OperationTable, configs: list[int], indent: str) -> Iterator[str]:
    if "ranking" in node:
        ranking = tuple(configs[place] for place in node["ranking"])
        yield f"{indent}# First: {model.describe(*table.configs[ranking[0]])}"
        yield _wrapped(f"{indent}return ", ranking)
        return
    test, meaning = model.level_test(node, lambda name: f"g[{name!a}]", lambda name: f"level(g[{name!a}])")
    yield f"{indent}if {test}:  # {meaning}"
    yield from _node(node["then"], table, configs, indent + "    ")
    yield from _node(node["else"], table, configs, indent)


def _wrapped(start: str, numbers: tuple[object, ...]) -> str:
    return textwrap.fill(repr(numbers), 119, initial_indent=start, subsequent_indent=" " * (len(start) + 1))
