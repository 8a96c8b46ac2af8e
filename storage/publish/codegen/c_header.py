"""Writes `--format c-header`: C99 that is also C++, with every user's name behind a prefix."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

from warptune.storage.lookup.rules import Rule, TreeNode
from warptune.storage.publish.codegen import c_kernels, model
from warptune.tasks.core.errors import OptionError
from warptune.tasks.core.values import Scalar, Value, as_key, digest, value_text

_TYPES = {int: "int64_t ", float: "double ", bool: "int ", str: "const char *"}

_USAGE = """/* {mark}

     wt_{op}_geometry g = {{{fields}}};
     wt_{op}_answer answer = wt_{op}_select(NULL, &g, NULL, NULL);

   The first argument is one of wt_{op}_devices, and may be NULL if there is only one. The last two are a function
   that may refuse configs, as the spec's `valid` does, and its last argument. answer.config is the tuned entry, or
   else the first legal prediction, or else the default.

   To call it, compile its solver's function, say `f`, for each number N in WT_NUMBERS_{op}_SOLVER:

     cc -O3 -march=native -include THIS_FILE -DWT_CONFIG_{op}=N -Df=f_N -c f.c -o f_N.o

   WT_KERNELS_{op}_SOLVER(Type, f) declares these functions, and f_of(answer.config) then gives the right one. */
"""

_SELECT = """\
static inline OP_answer OP_select(const char *device, const OP_geometry *g, OP_legal legal, void *user) {
  const int devices = (int)(sizeof OP_devices / sizeof *OP_devices);
  int number = 0, low = 0, high = ENTRIES, ranking[RANKED], count, place;
  OP_answer answer;
  if (!device) device = devices == 1 ? OP_devices[0] : "";
  while (number < devices && strcmp(device, OP_devices[number])) number++;
  while (low < high) {
    const int middle = low + (high - low) / 2, order = OP_compare(number, g, &OP_entries[middle]);
    if (!order) {
      answer.config = &OP_configs[OP_entries[middle].config];
      answer.match = WT_EXACT;
      if (!legal || legal(g, answer.config, user)) return answer;
      break;
    }
    if (order < 0) high = middle;
    else low = middle + 1;
  }
  count = OP_predict(number, g, ranking);
  for (place = 0; !legal && place < count; place++) {
    answer.config = &OP_configs[ranking[place]];
    answer.match = WT_PREDICTED;
    if (!OP_beyond(number, g, answer.config->solver)) return answer;
  }
  for (place = 0; place < count; place++) {
    answer.config = &OP_configs[ranking[place]];
    answer.match = WT_PREDICTED;
    if (!legal || legal(g, answer.config, user)) return answer;
  }
  for (place = 0; number == devices && place < devices; place++) { /* one of its family, such as sm_ or gfx */
    const char *ours = strrchr(device, '('), *theirs = strrchr(OP_devices[place], '(');
    if (ours && theirs && !strncmp(ours, theirs, 4)) number = place;
  }
  answer.config = &OP_configs[OP_defaults[number < devices ? number : devices + warptune_is_cpu(device)]];
  answer.match = WT_DEFAULT;
  return answer;
}"""


def render_c_header(operations: Sequence[model.OperationTable]) -> str:
    names = model.identifiers(table.name for table in operations)
    tables = {names[table.name]: table for table in operations}
    parts = [part for name, table in tables.items() for part in _Writer(table, f"wt_{name}").parts()]
    body = "\n\n".join([*parts, *c_kernels.kernel_macros(tables)])
    guard = f"WARPTUNE_TABLE_{digest(body).upper()}"
    runtime = files("warptune.storage.publish.codegen").joinpath("runtime.h").read_text()
    example = next(iter(tables), "OP")
    fields = ", ".join(model.identifiers(operations[0].fields if operations else ()).values()) or "0"
    return "\n".join([
        _USAGE.format(mark=model.MARK, op=example, fields=fields),
        *c_kernels.config_macros(tables),
        "#else /* A kernel gets only its macros, which could clash with the names below. */\n",
        runtime,
        f"#ifndef {guard}\n#define {guard}\n\n{body}\n\n#endif\n#endif\n",
    ])  # fmt: skip


class _Writer:
    """Writes one operation's C. Each name is the prefix and one word, so no two operations can share one."""

    def __init__(self, table: model.OperationTable, prefix: str) -> None:
        self._table, self._op = table, prefix
        self._members = {name: f"g_{word}" for name, word in model.identifiers(table.fields).items()}
        self._devices = {device: number for number, device in enumerate(table.defaults)}

    def parts(self) -> Iterator[str]:
        table = self._table
        yield f"/* ---- {model.remark(table.name)} ---- */"
        if table.conditional:
            yield f"/* {model.remark(model.caution(table))} */"
        for lines in (self._geometry(), self._configs(), self._interface(), self._entries(), self._compare()):
            yield "\n".join(lines)
        for number, (rule, configs) in enumerate(table.rules):
            yield "\n".join(self._rule(number, rule, configs))
        yield "\n".join(self._predict())
        yield "\n".join(self._beyond())
        ranked = max((len(configs) for _, configs in table.rules), default=1)
        select = _SELECT.replace("ENTRIES", str(len(table.entries))).replace("RANKED", str(ranked))
        yield select.replace("OP_", f"{self._op}_")

    def _geometry(self) -> Iterator[str]:
        yield "typedef struct {"
        for name, field in self._table.fields.items():
            default = "" if field.default is None else f", by default {field.default}"
            yield f"  {_TYPES[field.type]}{self._members[name]}; /* {model.remark(name + default)} */"
        if not self._members:
            yield "  int unused;"
        yield f"}} {self._op}_geometry;"

    def _configs(self) -> Iterator[str]:
        values = defaultdict(list)
        for _, config in self._table.configs:
            for name, value in config.items():
                values[name].append(value)
        words = model.identifiers(sorted(values))
        members = [member for name, word in words.items() for member in _members(name, word, values[name])]
        recipes = self._table.recipes
        yield from self._recipes() if recipes else ()
        yield "typedef struct {"
        yield "  const char *solver;"
        yield "  const char *json; /* the whole config. Below, another solver's parameter is 0 or NULL */"
        yield from (f"  {member.declaration}" for member in members)
        if recipes:
            yield f"  const {self._op}_recipe *recipe; /* NULL if it is not known for this geometry */"
        yield f"}} {self._op}_config;\n"
        yield f"static const {self._op}_config {self._op}_configs[] = {{"
        for number, (solver, config) in enumerate(self._table.configs):
            own = [member.literal(config.get(member.parameter)) for member in members]
            own += [f"&{self._op}_recipe{number}" if number in recipes else "0"] if recipes else []
            yield f"  {{{', '.join([_literal(solver), _literal(as_key(config)), *own])}}}, /* {number} */"
        yield "};"

    def _recipes(self) -> Iterator[str]:
        op = self._op
        yield "/* How to build a config, in the spec's folder. Both lists end with NULL. */"
        yield "typedef struct {\n  const char *compiler, *source;\n  const char *const *entries, *const *arguments;"
        yield f"}} {op}_recipe;\n"
        for number, recipe in self._table.recipes.items():
            for name in ("entries", "arguments"):
                texts = ", ".join([*map(_literal, recipe[name]), "0"])
                yield f"static const char *const {op}_{name}{number}[] = {{{texts}}};"
            texts = f"{_literal(recipe['compiler'])}, {_literal(recipe['source'])}"
            lists = f"{op}_entries{number}, {op}_arguments{number}"
            yield f"static const {op}_recipe {op}_recipe{number} = {{{texts}, {lists}}};\n"

    def _interface(self) -> Iterator[str]:
        op, table = self._op, self._table
        yield f"typedef struct {{\n  const {op}_config *config;\n  warptune_match match;\n}} {op}_answer;\n"
        yield f"typedef int (*{op}_legal)(const {op}_geometry *g, const {op}_config *config, void *user);\n"
        yield f"static const char *const {op}_devices[] = {{{', '.join(map(_literal, self._devices))}}};"
        yield "/* Each device's, and then those of any other GPU and CPU. */"
        yield _array(f"int {op}_defaults", [*table.defaults.values(), table.gpu_default, table.cpu_default], "")

    def _entries(self) -> Iterator[str]:
        op = self._op
        yield f"typedef struct {{\n  int device;\n  {op}_geometry geometry;\n  int config;\n}} {op}_entry;\n"
        yield f"static const {op}_entry {op}_entries[] = {{"
        for device, geometry, config in self._table.entries:
            yield f"  {{{self._devices[device]}, {{{', '.join(map(_literal, geometry)) or '0'}}}, {config}}},"
        if not self._table.entries:
            yield f"  {{-1, {{{', '.join('0' * max(len(self._members), 1))}}}, 0}}, /* C has no empty array */"
        yield "};"

    def _compare(self) -> Iterator[str]:
        op = self._op
        yield f"static inline int {op}_compare(int device, const {op}_geometry *g, const {op}_entry *entry) {{"
        yield "  if (device != entry->device) return device - entry->device;"
        for name, field in self._table.fields.items():
            ours, theirs = self._value(name), f"entry->geometry.{self._members[name]}"
            if field.type is str:
                yield f"  if (strcmp({ours}, {theirs})) return strcmp({ours}, {theirs});"
            else:
                yield f"  if ({ours} != {theirs}) return {ours} < {theirs} ? -1 : 1;"
        yield "  (void)g;\n  return 0;\n}"

    def _rule(self, number: int, rule: Rule, configs: list[int]) -> Iterator[str]:
        yield f"/* {model.title(rule)} */"
        yield f"static inline int {self._op}_rule{number}(const {self._op}_geometry *g, int *ranking) {{"
        if rule.tree:
            yield from ["  (void)g;"] if "ranking" in rule.tree else []
            yield from self._node(rule.tree, configs, "  ")
        else:
            points, axes = len(rule.points), len(rule.axes)
            yield _array("int configs", configs, "  ")
            yield _array("int32_t points", [level for point in rule.points for level in point], "  ")
            yield _array("int32_t costs", [cost for row in rule.costs for cost in row], "  ")
            yield f"  const int64_t levels[] = {{{', '.join(map(self._level, rule.axes))}}};"
            yield f"  int64_t shares[{points}], totals[{len(configs)}];\n  int point;"
            yield f"  for (point = 0; point < {points}; point++)"
            yield f"    shares[point] = warptune_gap(points + {axes} * point, levels, {axes});"
            yield f"  warptune_weigh(WT_{rule.method.upper()}, shares, {points});"
            yield f"  return warptune_rank(shares, {points}, costs, configs, {len(configs)}, totals, ranking);"
        yield "}"

    def _node(self, node: TreeNode, configs: list[int], indent: str) -> Iterator[str]:
        if "ranking" in node:
            ranking = [configs[place] for place in node["ranking"]]
            yield f"{indent}/* First: {model.describe(*self._table.configs[ranking[0]])} */"
            yield _array("int configs", ranking, indent)
            yield f"{indent}return warptune_copy(configs, {len(ranking)}, ranking);"
            return
        test, meaning = model.level_test(node, self._value, self._level)
        yield f"{indent}if ({test}) {{ /* {meaning} */"
        yield from self._node(node["then"], configs, indent + "  ")
        yield f"{indent}}} else {{"
        yield from self._node(node["else"], configs, indent + "  ")
        yield f"{indent}}}"

    def _predict(self) -> Iterator[str]:
        yield f"static inline int {self._op}_predict(int device, const {self._op}_geometry *g, int *ranking) {{"
        for number, (rule, _) in enumerate(self._table.rules):
            yield f"  if ({self._is_for(rule)}) return {self._op}_rule{number}(g, ranking);"
        yield "  (void)device, (void)g, (void)ranking;\n  return 0;\n}"

    def _beyond(self) -> Iterator[str]:
        yield "/* Whether the tuned geometries suggest that a solver does not apply. */"
        yield f"static inline int {self._op}_beyond(int device, const {self._op}_geometry *g, const char *solver) {{"
        for rule, _ in self._table.rules:
            for solver, tests in model.range_tests(rule, self._value):
                yield f"  if ({self._is_for(rule)} && !strcmp(solver, {_literal(solver)}))"
                yield f"    return {' || '.join(tests)};"
        yield "  (void)device, (void)g, (void)solver;\n  return 0;\n}"

    def _is_for(self, rule: Rule) -> str:
        tests = [f"device == {self._devices[rule.device]}", *(self._equals(*one) for one in rule.where.items())]
        return " && ".join(tests)

    def _value(self, name: str) -> str:
        member = f"g->{self._members[name]}"
        return f"({member} != 0)" if self._table.fields[name].type is bool else member

    def _level(self, name: str) -> str:
        return f"warptune_level((double){self._value(name)}, {-1 if self._table.fields[name].type is int else -24})"

    def _equals(self, name: str, value: Scalar) -> str:
        ours, theirs = self._value(name), _literal(value)
        return f"!strcmp({ours}, {theirs})" if isinstance(value, str) else f"{ours} == {theirs}"


class _Member(NamedTuple):
    """A member of the struct of configs."""

    parameter: str
    declaration: str
    literal: Callable[[Any], str]  # of the parameter's value, or of None for a config that lacks it


def _members(name: str, word: str, values: Sequence[Value]) -> Iterator[_Member]:
    """A parameter's member, which is an array for flat tuples of one length. If it may be None, a flag follows."""
    given = [value for value in values if value is not None]
    rows = [one for one in given if isinstance(one, tuple) and all(isinstance(item, Scalar) for item in one)]
    length = len(rows[0]) if len(rows) == len(given) and len(set(map(len, rows))) == 1 else 0
    kind = _common_type([item for row in rows for item in row] if length else given)

    def scalar(value: Value) -> str:
        return "0" if value is None else _literal(value_text(value) if isinstance(value, tuple) else kind(value))

    def array(value: Sequence[Value] | None) -> str:
        return f"{{{', '.join(map(scalar, value or [None] * length))}}}"

    declared = f"{_TYPES[kind]}p_{word}{f'[{length}]' if length else ''}"
    yield _Member(name, f"{declared}; /* {model.remark(name)} */", array if length else scalar)
    if None in values:
        yield _Member(name, f"int has_{word}; /* 0 for None */", lambda value: str(int(value is not None)))


def _common_type(values: Sequence[Value]) -> type:
    """The C type that holds all of a parameter's values: text, where no number does."""
    if all(isinstance(value, int) and abs(value) < 2**63 for value in values):
        return int
    is_real = all(isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53) for value in values)
    return float if is_real else str


def _literal(value: Scalar) -> str:
    if not isinstance(value, str):
        return repr(value if isinstance(value, float) else int(value))
    if "\0" in value:
        raise OptionError(f"a C string cannot hold the NUL character in {value!r}. Use --format python or json.")
    special = {ord('"'): '\\"', ord("\\"): "\\\\", ord("?"): "\\?"}  # `?` could start a trigraph
    data = value.encode(errors="surrogatepass")
    escaped = "".join(special.get(byte) or (chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}") for byte in data)
    return f'"{escaped}"'


def _array(declaration: str, numbers: Iterable[int], indent: str) -> str:
    text = f"static const {declaration}[] = {{{', '.join(map(str, numbers))}}};"
    return textwrap.fill(
        text,
        120,
        initial_indent=indent,
        subsequent_indent=indent + "    ",
        break_on_hyphens=False,
        break_long_words=False,
    )
