"""An operation: what is computed, on which inputs, and what counts as right."""

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from warptune.tasks.core.errors import SpecError, call_spec
from warptune.tasks.core.fields import Field, as_field, weighted_geometry
from warptune.tasks.core.values import Scalar, Values, as_key, grouped
from warptune.tasks.spec.solvers import Solver
from warptune.tasks.spec.solvers.base import solvers_summary

Arrays = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Out:
    """An argument that the kernel must fill. It starts poisoned, so an element that is not written fails the check.

    `shape`: a number or a tuple. Or, without `dtype`, a view of an array or tensor, whose place the output takes.
    `dtype`: one of NumPy's or PyTorch's.
    """

    shape: Any
    dtype: Any = ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Work:
    """What one call does, from which rates and operational intensity follow.

    `flops`: arithmetic operations.
    `bytes`: read and written.
    `points`: of a grid, updated.
    """

    flops: float = 0
    bytes: float = 0
    points: float = 0

    def __post_init__(self) -> None:
        for name in ("flops", "bytes", "points"):
            amount = getattr(self, name)
            if not isinstance(amount, numbers.Real) or not 0 <= float(amount) < float("inf"):
                raise SpecError(f"wt.Work: {name} must be a number, zero or more, not {amount!r}.")
            object.__setattr__(self, name, float(amount))


class Operation:
    """What is computed, on which inputs, what counts as right, and the solvers that compete to do it.

    In its functions, `g` is a geometry, which is one problem size, and `a` is a dict of the kernel's arguments. See
    docs/specs.md.

    `name`: its name in the perf-db and in look-ups.
    `fields`: what a geometry consists of. For each name, a type (`int`, `float`, `bool` or `str`), a default value, or
        a `Field`.
    `arguments`: a function of `(g, rng)` that gives a dict of the kernel's arguments in call order: arrays, sized
        scalars such as `np.int32(n)`, and an `Out` for each output. Draw values from `rng`, so that finalists can be
        checked on other inputs.
    `reference`: a function of `(g, a)` that gives, by name, what outputs and in-place arrays must hold after a call. An
        array that it leaves out must not change.
    `solvers`: a list of implementations. The first that applies gives the default config, against which speed-ups are
        measured.
    `work`: a function of `g` that gives the `Work` of one call, from which rates follow.
    `shapes`: a list of dicts, which are the geometries to tune when a run names none. Each may have a `weight`.
    `rtol`, `atol`: replace the default tolerance.
    `check`: a function of `(g, a, expected)` that replaces the comparison. It rejects a result by returning False or a
        message, or by raising.
    `gpu_reference`: a reference for CuPy arrays, which GPU ranks use instead.
    `check_arguments`: a list of functions like `arguments`. Each finalist is checked on their inputs too, untimed.
    `allow_non_finite`: true if a reference that overflows, or has no finite value, is meant.
    `arrays`: with `"torch"`, the spec's functions get tensors.
    `keep_strides`: true passes NumPy's views as they are, and not as dense copies.
    """

    # These two, `trusted_config` and `known_specs` are for `wt.recorded`.
    kernel_id = ""  # by which a running program's kernel finds its results
    is_checked_by_agreement = False  # of its first solver's configs, in place of `reference`

    def __init__(
        self,
        *,
        name: str,
        fields: Mapping[str, type | Scalar | Field],
        arguments: Callable[[Values, Any], Arrays],
        reference: Callable[[Values, Arrays], Arrays],
        solvers: Sequence[Solver],
        work: Callable[[Values], Work] | None = None,
        shapes: Iterable[Mapping[str, object]] = (),
        rtol: float | None = None,
        atol: float | None = None,
        check: Callable[[Values, Arrays, Arrays], object] | None = None,
        gpu_reference: Callable[[Values, Arrays], Arrays] | None = None,
        check_arguments: Sequence[Callable[[Values, Any], Arrays]] = (),
        allow_non_finite: bool = False,
        arrays: Literal["numpy", "torch"] = "numpy",
        keep_strides: bool = False,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise SpecError(f"an operation's name must be text, not {name!r}.")
        self.name = name
        self.arguments, self.reference, self.gpu_reference = arguments, reference, gpu_reference
        self.work, self.rtol, self.atol, self.check = work, rtol, atol, check
        self.check_arguments, self.allow_non_finite = check_arguments, allow_non_finite
        self.arrays, self.keep_strides = arrays, keep_strides
        self._check_settings()
        self.fields = self._read_fields(fields)
        self.solvers = self._read_solvers(solvers)
        self.shapes, self.weights = self._read_shapes(shapes)
        self.solvers = tuple(solver.fitted_to(self) for solver in self.solvers)

    def __repr__(self) -> str:
        return f"<Operation {self.name}: {', '.join(solver.name for solver in self.solvers)}>"

    def _repr_html_(self) -> str:
        return solvers_summary(f"Operation {self.name}({', '.join(self.fields)})", self.solvers).html()

    @property
    def has_device_reference(self) -> bool:
        """Whether a GPU's rank runs the reference itself."""
        return self.gpu_reference is not None or self.arrays == "torch"

    def trusted_config(self, g: Values) -> Mapping[str, Any]:
        """The config whose results count, unless most others agree on different ones."""
        return self.solvers[0].default

    def known_specs(self, g: Values) -> dict[str, Any] | None:
        """The types of a geometry's arguments, if they are known without making them."""
        return None

    def made_up_geometry(self, size: int) -> dict[str, Scalar]:
        """A geometry to try the spec's functions on, where none is given. They may well refuse it."""
        return {
            name: next(one for one in (field.default, *(field.choices or ()), field.type(size)) if one is not None)
            for name, field in self.fields.items()
        }

    def work_of(self, g: Values) -> Work:
        if self.work is None:
            return Work()
        work = call_spec(f"{self.name}: work", self.work, g)
        if not isinstance(work, Work):
            raise self._error(f"work must return wt.Work(flops=, bytes=, points=), not {work!r}.")
        return work

    def _error(self, text: str) -> SpecError:
        return SpecError(f"operation {self.name!r}: {text}")

    def _check_settings(self) -> None:
        for name in ("arguments", "reference", "gpu_reference", "work", "check"):
            function = getattr(self, name)
            if not callable(function) and (function is not None or name in ("arguments", "reference")):
                raise self._error(f"{name} must be a function, not {function!r}.")
        if not isinstance(self.check_arguments, list | tuple) or not all(map(callable, self.check_arguments)):
            raise self._error(
                f"check_arguments must be a list of functions like `arguments`, not {self.check_arguments!r}."
            )
        for name in ("allow_non_finite", "keep_strides"):
            if not isinstance(getattr(self, name), bool):
                raise self._error(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if not isinstance(self.arrays, str) or self.arrays not in ("numpy", "torch"):
            raise self._error(f'arrays must be "numpy" or "torch", not {self.arrays!r}.')
        for name in ("rtol", "atol"):
            limit = getattr(self, name)
            if limit is not None and not (isinstance(limit, numbers.Real) and 0 <= float(limit) < float("inf")):
                raise self._error(f"{name} must be a number, zero or more, not {limit!r}.")

    def _read_fields(self, fields: object) -> dict[str, Field]:
        if not isinstance(fields, Mapping) or not all(isinstance(name, str) and name.isidentifier() for name in fields):
            raise self._error("fields must be a dict from names to types, as in {'n': int}.")
        return {name: as_field(declared) for name, declared in fields.items()}

    def _read_shapes(self, shapes: object) -> tuple[list[dict[str, Scalar]], Mapping[str, float]]:
        """The geometries, and their summed weights by key."""
        listed: list[Any] = list(shapes) if isinstance(shapes, Iterable) else [shapes]
        if not all(isinstance(shape, Mapping) for shape in listed):
            raise self._error("shapes must be a list of dicts, as in [{'n': 1024}].")
        read = [weighted_geometry(self.fields, shape, f"{self.name}, shape {n}") for n, shape in enumerate(listed, 1)]
        by_key = grouped(read, lambda shape: as_key(shape[0]))
        return [one for one, _ in read], {key: sum(weight for _, weight in own) for key, own in by_key.items()}

    def _read_solvers(self, solvers: object) -> tuple[Solver, ...]:
        if not isinstance(solvers, list | tuple) or not solvers or not all(isinstance(s, Solver) for s in solvers):
            raise self._error("solvers must be a list of at least one solver, such as wt.Cuda, wt.C or wt.Triton.")
        names = [solver.name for solver in solvers]
        for name in names:
            if names.count(name) > 1:
                raise self._error(f"two solvers are named {name!r}. Rename one.")
        return tuple(solvers)
