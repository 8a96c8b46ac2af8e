"""A solver of one or several Triton launches. Importing this does not import Triton."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from warptune.tasks.core.devices import Kind
from warptune.tasks.core.errors import SpecError
from warptune.tasks.core.platform import platform_of
from warptune.tasks.core.values import Values, as_key, as_value
from warptune.tasks.spec.operation import Operation
from warptune.tasks.spec.preparation import argument_specs
from warptune.tasks.spec.solvers import Solver, defines_of
from warptune.tasks.triton import compat, compiler
from warptune.tasks.triton.arguments import DescribableArrays
from warptune.tasks.triton.kernel import Kernel

_NOT_GIVEN: Any = type("NotGiven", (dict,), {})()  # `params={}` means no parameters, and not the autotuner's


class _AnyGeometry(Values):
    def __getitem__(self, name: str) -> int:
        return 1

    __getattr__ = __getitem__


class _Config(dict[str, Any]):
    """A config's values, with what else its `triton.Config` held, so that `dataclasses.replace` keeps that."""

    def __init__(self, values: Mapping[str, Any], pre_hook: Callable[..., object] | None, is_own: bool) -> None:
        super().__init__(values)
        self.pre_hook, self.is_own = pre_hook, is_own

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class TritonLaunch:
    """One launch of a `Triton` solver, which stands for `kernel[grid](*arguments, **named)`.

    `kernel`: one of those that the solver lists.
    `grid`: one to three numbers of programs.
    `arguments`, `named`: what the kernel is passed. The config reaches it only through these, as with `**c`.
    """

    def __init__(self, kernel: Any, grid: object, /, *arguments: Any, **named: Any) -> None:
        self.kernel, self.grid, self.arguments, self.named = kernel, grid, arguments, named
        self.fills: Mapping[str, float] = {}  # what a recorded hook puts into arrays first, by parameter


@dataclass(kw_only=True, eq=False)
class Triton(Solver):
    """A Triton kernel. The config is passed to it by name, and the operation's arguments fill the rest.

    See docs/triton.md.

    `kernel`: a `@triton.jit` function, which may be under `@triton.autotune` or `@triton.heuristics`. With `launch`, it
        may be a list.
    `params`: a list of values for each of the kernel's parameters, and for options such as `num_warps` and
        `num_stages`.
    `configs`: in place of `params`, a list of dicts or `triton.Config`s. With neither, the kernel's own autotuner gives
        the list.
    `grid`: a function of `(g, c)` that gives one to three numbers of programs.
    `defines`: a function of `g` that gives more keywords for the kernel, such as strides.
    `launch`: in place of `grid` and `defines`, a function of `(g, c, a)` that gives a `TritonLaunch`, or a list of
        them.
    """

    kernel: Any
    params: Mapping[str, Any] = field(default_factory=lambda: _NOT_GIVEN)
    configs: Any = None  # dicts, or `triton.Config`s
    grid: Callable[..., object] | None = None  # (g, c)
    defines: Callable[[Values], Mapping[str, object]] | None = None
    launch: Callable[..., object] | None = None  # (g, c, a)

    def __post_init__(self) -> None:
        compiler.toolchain()
        listed = self.kernel if isinstance(self.kernel, list | tuple) and self.kernel else [self.kernel]
        self.kernels = [Kernel(one, self.error) for one in listed]
        tuner = None if self.launch else self.kernels[0].tuner
        has_no_space = self.params is _NOT_GIVEN and self.configs is None
        self.has_own_configs = bool(tuner and has_no_space and not self._defines_any(tuner.configs[0].all_kwargs()))
        if tuner and self.has_own_configs:
            self.configs = tuner.configs
        elif tuner and isinstance(self.configs, tuple):
            self.has_own_configs = all(isinstance(one, _Config) and one.is_own for one in self.configs)
        self.hooks: dict[str, Callable[..., object]] = {}  # by config
        if isinstance(self.configs, list | tuple):
            self.configs = list(map(self._as_dict, self.configs))
        super().__post_init__()
        if self.hooks or self.has_own_configs:
            hooks, is_own = self.hooks, self.has_own_configs
            self.configs = tuple(_Config(one, hooks.get(as_key(one)), is_own) for one in self.configs)
        self._require_functions("defines", "launch")
        self._check_launching()

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the functions that only the driver uses: Triton's objects in them cannot be pickled."""
        left_out = dict.fromkeys(("kernel", "kernels", "hooks", "grid", "defines", "launch", "applies", "valid"))
        left_out["baselines"] = None
        return vars(self) | left_out | {"workspace": self.workspace and True}  # a rank asks only if there is one

    @property
    def pruning(self) -> tuple[Any, ...]:
        """What its kernel's autotuner prunes configs by. A product of `params` is not pruned."""
        tuner = self.kernels[0].tuner
        return tuner.pruning if tuner and self.configs and not self.launch else ()

    def runs_on(self, kind: Kind) -> bool:
        return platform_of(kind).runs_triton

    def fitted_to(self, operation: Operation) -> "Triton":
        """Without the autotuner's list, if the spec makes a whole call of the kernel and sets one of its names."""
        for g in sample_geometries(operation) if self.has_own_configs and not self.prepare else ():
            with contextlib.suppress(SpecError, MemoryError):
                arguments = self.parameters(argument_specs(operation, g)[0], None)
                defines = defines_of(self, self.defines, g, params=())
                takers, missing = self.kernels[0].takers(arguments, defines)
                scalars = (
                    name for name, one in zip(takers, arguments.values(), strict=True) if isinstance(one, np.generic)
                )
                is_set = not missing and "" not in takers and self.params.keys() & {*defines, *scalars}
                return replace(self, params={}, configs=None, default={}) if is_set else self
        return self

    def prepared(self, g: Values, c: Values, a: Mapping[str, Any], descriptors: dict[str, Any] | None = None) -> object:
        """What `prepare` gives, with its array in place of each descriptor. Those are added to `descriptors`."""
        arrays = DescribableArrays(a)
        if not isinstance(given := super().prepared(g, c, arrays), Mapping):
            return given
        found = {name: one for name, one in given.items() if type(one).__name__ == "TensorDescriptor"}
        if descriptors is not None:
            descriptors.update(found)
        return {name: arrays.plain(one.base if name in found else one) for name, one in given.items()}

    def _defines_any(self, names: Mapping[str, Any]) -> bool:
        """Whether `defines` sets one of these, as far as it tells before any geometry is known."""
        try:
            return bool(self.defines and names.keys() & self.defines(_AnyGeometry({})).keys())
        except Exception:
            return False

    def _as_dict(self, config: Any) -> Any:
        values = compat.values_of(config) if compat.is_config(config) else config
        if getattr(config, "pre_hook", None):
            with contextlib.suppress(ValueError):  # the value is named when all configs are read
                self.hooks[as_key({name: as_value(value) for name, value in values.items()})] = config.pre_hook
        return values

    def _check_launching(self) -> None:
        if self.launch and (self.grid or self.defines):
            raise self.error("each launch has its own grid and keywords. Remove grid and defines, or launch.")
        if self.launch and self.hooks:
            raise self.error("a config's pre_hook cannot tell the launches apart. Do its work in a launch of its own.")
        if not self.launch and len(self.kernels) > 1:
            raise self.error("several kernels need launch(g, c, a), which returns a wt.TritonLaunch for each.")
        if not self.launch and not callable(self.grid):
            raise self.error("grid must be a function of (g, c) that returns one to three whole numbers.")
        for name in () if self.launch else self.params:
            self.kernels[0].require_parameter("a config" if self.configs else "params", name)
        # In a list, such a config is only one that fails to compile.
        if not self.configs and set(self.params.get("num_ctas", ())) - {1}:
            raise self.error("clusters of blocks are not supported, so num_ctas can only be 1. Leave it out.")


def sample_geometries(operation: Operation) -> Iterator[Values]:
    """Geometries on which to learn what all have in common, until the spec takes one. The first is cheap."""
    return map(Values, [operation.made_up_geometry(16), *operation.shapes[:1], operation.made_up_geometry(128)])
