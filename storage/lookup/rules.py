"""A fitted rule, as the published file holds it. Programs import this, so it needs no NumPy."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from warptune.storage.lookup.arithmetic import cheapest_first, level, weights
from warptune.tasks.core.fields import Field
from warptune.tasks.core.values import Scalar, Value, as_config

# In order of preference among equals.
METHODS = {
    "interpolation": "interpolation between the tuned geometries",
    "vote": "a distance-weighted vote of the tuned geometries",
    "tree": "a decision tree",
    "nearest": "the nearest tuned geometry",
    "single": "the best single config",
}

# {"ranking": [config]}, or a test with "then" and "else". The tests:
# {"field": name, "multiple_of": n} and {"powers": {name: 1 or -1}, "below": the level of their product}
TreeNode = dict[str, Any]

Recipe = dict[str, Any]  # how to build a config: "compiler", "source", "entries" and "arguments"
DefaultRecipes = Mapping[tuple[str, str], Recipe | None]  # by operation and device

_LARGEST = 2**40


class Choice(NamedTuple):
    """A config that a look-up may give, with its solver and build."""

    solver: str
    build: str
    config: dict[str, Value]
    recipe: Recipe | None = None

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


class Rule(NamedTuple):
    """Ranks configs for one operation, device and category, by a tree, or else by points and costs."""

    operation: str
    device: str
    where: dict[str, Scalar]
    method: str
    choices: list[Choice]
    tree: TreeNode | None = None
    axes: Sequence[str] = ()
    points: Sequence[Sequence[int]] = ()  # the tuned geometries' levels on `axes`
    costs: Sequence[Sequence[int]] = ()  # see `cheapest_first`
    # By conditional solver and field: the least and the most at which it ran, where other solvers ran further.
    ranges: Mapping[str, Mapping[str, Sequence[Any]]] = {}

    def rank(self, geometry: Mapping[str, Any]) -> list[int]:
        """Ranks the choices for a geometry, as positions in `choices`, best first."""
        node = self.tree
        if node is None:
            levels = [level(geometry[name]) for name in self.axes]
            return cheapest_first(weights(self.method, self.points, levels), self.costs)
        while "ranking" not in node:
            node = node["then" if _passes(node, geometry) else "else"]
        return list(node["ranking"])

    def is_beyond(self, solver: str, geometry: Mapping[str, Any]) -> bool:
        """Whether the tuned geometries suggest that `solver` does not apply."""
        return any(
            (least is not None and geometry[name] < least) or (most is not None and geometry[name] > most)
            for name, (least, most) in self.ranges.get(solver, {}).items()
        )

    def to_json(self) -> dict[str, Any]:
        unused = ["axes", "points", "costs"] if self.tree else ["tree"]
        unused += [] if self.ranges else ["ranges"]
        document = {name: value for name, value in self._asdict().items() if name not in unused}
        return document | {"choices": [choice.to_json() for choice in self.choices]}


def is_categorical(field: Field) -> bool:
    """Whether nothing lies between two of its values, so that no prediction may cross it."""
    return field.type in (str, bool) or field.choices is not None


def category(fields: Mapping[str, Field], geometry: Mapping[str, Scalar]) -> dict[str, Scalar]:
    return {name: geometry[name] for name, field in fields.items() if is_categorical(field)}


def read_rule(document: Mapping[str, Any], fields: Mapping[str, Field]) -> Rule:
    """Reads a published rule. Raises ValueError unless it can rank every geometry."""
    try:
        rule = Rule(**{name: document[name] for name in Rule._fields if name in document})
        rule = rule._replace(
            choices=[
                Choice(one["solver"], one["build"], as_config(one["config"]), one.get("recipe"))
                for one in document["choices"]
            ]
        )
        numeric = {name: field.type for name, field in fields.items() if not is_categorical(field)}
        if rule.method in METHODS and all(map(_is_choice, rule.choices)) and _is_sound(rule, numeric):
            return rule
    except (TypeError, KeyError, AttributeError, ValueError, RecursionError):
        pass
    raise ValueError("its rule is damaged, or is from a newer warptune")


def _passes(node: TreeNode, geometry: Mapping[str, Any]) -> bool:
    if "multiple_of" in node:
        return bool(geometry[node["field"]] % node["multiple_of"] == 0)
    return bool(sum(power * level(geometry[name]) for name, power in node["powers"].items()) < node["below"])


def _is_choice(choice: Choice) -> bool:
    return isinstance(choice.recipe, dict | None) and isinstance(choice.solver, str) and isinstance(choice.build, str)


def _is_sound(rule: Rule, numeric: Mapping[str, type]) -> bool:
    if not all(name in numeric and _is_range(ends) for one in rule.ranges.values() for name, ends in one.items()):
        return False
    if rule.tree is not None:
        return _is_tree(rule.tree, numeric, len(rule.choices))
    return (
        all(name in numeric for name in rule.axes)
        and len(rule.points) > 0
        and len(rule.costs) == len(rule.choices)
        and all(len(point) == len(rule.axes) and _are_whole(point) for point in rule.points)
        and all(len(row) == 1 + len(rule.points) and _are_whole(row) for row in rule.costs)
    )


def _is_range(ends: Sequence[Any]) -> bool:
    return isinstance(ends, list) and len(ends) == 2 and all(end is None or type(end) in (int, float) for end in ends)


def _is_tree(node: TreeNode, numeric: Mapping[str, type], choices: int) -> bool:
    if "ranking" in node:
        return _are_whole(node["ranking"]) and all(0 <= position < choices for position in node["ranking"])
    if "multiple_of" in node:
        is_test = numeric[node["field"]] is int and _are_whole([node["multiple_of"]]) and node["multiple_of"] > 0
    else:
        is_test = node["powers"].keys() <= numeric.keys() and _are_whole([node["below"], *node["powers"].values()])
    return is_test and _is_tree(node["then"], numeric, choices) and _is_tree(node["else"], numeric, choices)


def _are_whole(values: Sequence[Any]) -> bool:
    return set(map(type, values)) <= {int} and max(map(abs, values), default=0) < _LARGEST


def read_recipe(text: str) -> Recipe | None:
    """A trial's recipe, as it is published."""
    return {name: value for name, value in json.loads(text).items() if name != "any_geometry"} if text else None
