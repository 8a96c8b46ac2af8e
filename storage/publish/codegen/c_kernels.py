"""The header's macros for compiling a kernel once for each config, and for finding those functions."""

import re
from collections.abc import Iterator, Mapping
from itertools import count

from warptune.storage.publish.codegen import model
from warptune.tasks.core.values import Value, as_macros

# Even in a skipped #if, compilers object to an open quote or a trigraph, and a raw string could run past its line.
_CLOSED = re.compile(r"""(?!.*(\?\?[=/'()!<>-]|\b(u8|[uUL])?R"[^\s()]*\())([^"'\\]|"([^"\\]|\\.)*"|'([^'\\]|\\.)+')*""")


def config_macros(tables: Mapping[str, model.OperationTable]) -> Iterator[str]:
    """The branches of an `#if` that gives a kernel its config's macros. `tables` are by their names in C."""
    yield "#if 0"
    for op, table in tables.items():
        for number, (solver, config) in enumerate(table.configs):
            if (lines := _definitions(config)) is not None:
                yield f"#elif defined(WT_CONFIG_{op}) && WT_CONFIG_{op} == {number} /* {model.remark(solver)} */"
                yield from lines
        yield f"#elif defined(WT_CONFIG_{op})"
        yield f'#error "WT_CONFIG_{op} must be one of the WT_NUMBERS_{op}_... in this header."'


def kernel_macros(tables: Mapping[str, model.OperationTable]) -> Iterator[str]:
    """Each solver's config numbers and functions. One with none has them too, so that a program still builds."""
    taken: set[str] = set()
    for op, table in tables.items():
        for solver, word in model.identifiers(table.solvers).items():
            names = (f"{op}_{word}_{repeat}" if repeat > 1 else f"{op}_{word}" for repeat in count(1))
            taken.add(name := next(one for one in names if one not in taken))
            numbers = [
                number
                for number, (owner, config) in enumerate(table.configs)
                if owner == solver and _definitions(config) is not None
            ]
            lines = [
                f"#define WT_KERNELS_{name}(Type, name)",
                *(f"  WARPTUNE_EXTERN Type name##_{number};" for number in numbers),
                f"  static inline Type *name##_of(const wt_{op}_config *wt_config) {{",
                f"    switch (wt_config - wt_{op}_configs) {{",
                *(f"      case {number}: return name##_{number};" for number in numbers),
                "      default: return 0;",
                "    }",
                "  }",
            ]
            listed = " ".join([f"#define WT_NUMBERS_{name}", *map(str, numbers)])
            yield f"/* ---- {model.remark(f'{table.name}, solver {solver}')} ---- */\n{listed}\n" + " \\\n".join(lines)


def _definitions(config: Mapping[str, Value]) -> list[str] | None:
    """None if the config cannot be macros, as a Python solver's need not be."""
    try:
        lines = [f"#define {name} {text}" for name, text in as_macros(config)]
    except ValueError:
        return None
    return lines if all(line.isprintable() and _CLOSED.fullmatch(line) for line in lines) else None
