"""`wt.recorded`: the operation that one kernel of a recording stands for."""

import io
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from warptune.tasks.arrays.layouts import ALIGNMENT
from warptune.tasks.core.errors import SpecError, install_hint
from warptune.tasks.core.fields import Field, make_geometry
from warptune.tasks.core.values import Scalar, Value, Values, as_key, from_key
from warptune.tasks.recordings import arrays, folder
from warptune.tasks.spec.operation import Arrays, Operation
from warptune.tasks.spec.shape_inference import ArraySpec, Specs
from warptune.tasks.spec.solvers import Skip
from warptune.tasks.triton import compat, packing
from warptune.tasks.triton.solver import Triton, TritonLaunch

_DAMAGE = (OSError, ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile, zlib.error)
_unpack = cache(packing.unpack)


def recorded(
    path: str | os.PathLike[str],
    *,
    rtol: float | None = None,
    atol: float | None = None,
    valid: Callable[[Values, Values], object] | None = None,
    reference: Callable[[Values, Arrays], Arrays] | None = None,
) -> Operation:
    """Makes an `Operation` of a kernel that `warptune record` saw. See docs/triton-programs.md.

    `path`: the kernel's folder in the recording.
    `rtol`, `atol`: replace the default tolerance.
    `valid`: a function of `(g, c)` that says whether a config is worth trying.
    `reference`: as for `Operation`. Without one, configs are checked against each other.
    """
    return RecordedOperation(_Launches(Path(path)), rtol, atol, valid, reference)


class _Launch:
    """One recorded geometry."""

    def __init__(self, place: Path) -> None:
        self.place, document = place, folder.read(place / folder.LAUNCH)
        try:
            self.geometry: dict[str, Scalar] = dict(document["geometry"])
            self.layouts, self.values = arrays.layouts_of(document["arrays"]), dict(document["values"])
            self.grid_code: str = document["grid_code"]
            self.config = from_key(as_key(document["config"]))  # that the program ran
            # What each config is launched with, by solver: its grid, its heuristics' values, and what its hook does.
            self.plans = {
                solver: {as_key(config): plan for plan in document["plans"] for config in plan.get(solver, ())}
                for solver in (folder.OWN, folder.WIDER)
            }
            self.archive = (place / folder.ARRAYS).read_bytes()
            zipfile.ZipFile(io.BytesIO(self.archive))  # one that was cut short has no index
        except (*_DAMAGE, AttributeError) as error:
            raise folder.damaged(place, error) from None


class _Launches:
    """A kernel's recorded launches. They travel to a cluster's nodes with the operation."""

    def __init__(self, place: Path) -> None:
        self.name, kernel = place.name, folder.read(place / folder.KERNEL)
        try:
            self.id: str = kernel["id"]
            self._packed, self._parameters = kernel["code"], list(kernel["parameters"])
            json.loads(self._packed)
        except _DAMAGE as error:
            raise folder.damaged(place / folder.KERNEL, error) from None
        launches, calls = list(map(_Launch, folder.launches_of(place))), folder.calls_of(place)
        # All that a build's id takes of this object, so that geometries and calls can be added.
        self.code = self.id, *sorted({one.grid_code for one in launches})
        launches.sort(key=lambda one: -calls.get(as_key(one.geometry), 0))
        given = {name: value for one in launches for name, value in one.geometry.items()}
        order = [name for name in self._parameters if name in given] + list(given)
        # An argument that is None in some launches is 0 in their geometries.
        self.fields = {name: Field(str) if isinstance(given[name], str) else Field(int, 0) for name in order}
        keys = [as_key(make_geometry(self.fields, one.geometry, str(one.place))) for one in launches]
        self.by_key = dict(zip(keys, launches, strict=True))
        self.weights = {key: calls.get(as_key(one.geometry), 1) for key, one in self.by_key.items()}

    def __repr__(self) -> str:
        return "<recorded launches>"

    @property
    def kernel(self) -> Any:
        try:
            return _unpack(self._packed)
        except ModuleNotFoundError as error:
            raise SpecError(f"{self.name} cannot be rebuilt: {error}. {install_hint('triton')}") from None

    def at(self, g: Values) -> _Launch:
        if (key := as_key(g)) not in self.by_key:
            raise SpecError(f"{self.name} was not recorded at {g!r}. Record the program at that size.")
        return self.by_key[key]

    def arguments(self, g: Values, rng: Any) -> Arrays:
        launch = self.at(g)
        try:
            return arrays.restore(launch.layouts, launch.archive, rng)
        except _DAMAGE as error:
            raise folder.damaged(launch.place / folder.ARRAYS, error) from None

    def no_reference(self, g: Values, a: Arrays) -> Arrays:
        """A method, since a plain function would bring this module and the whole recording into the build's id."""
        raise SpecError("a recorded kernel has no reference. Give wt.recorded one.")

    def launch(self, g: Values, c: Values, a: Mapping[str, Any]) -> TritonLaunch:
        launch, key = self.at(g), as_key(c)
        plan = launch.plans[folder.OWN].get(key) or launch.plans[folder.WIDER].get(key)
        if plan is None:
            raise SpecError(f"the config {c!r} was not recorded for {g!r}.")
        values = {name: _value(one, a.get(name)) for name, one in (launch.values | plan["values"]).items()}
        known = {*self._parameters, *compat.compiler_options()}
        named = {name: one for name, one in {**a, **vars(c), **values}.items() if name in known}
        started = TritonLaunch(self.kernel, plan["grid"], **named)
        started.fills = plan["fills"]
        return started


class _Allowed:
    """A solver's `valid`: whether the kernel's own pruning kept a config, and the user's function does."""

    def __init__(self, launches: _Launches, solver: str, valid: Callable[[Values, Values], object] | None) -> None:
        self._launches, self._solver, self.fn = launches, solver, valid

    def __repr__(self) -> str:
        return "<recorded pruning>"

    def __call__(self, g: Values, c: Values) -> object:
        if as_key(c) not in self._launches.at(g).plans[self._solver]:
            return Skip("the kernel's own pruning leaves it out")
        return self.fn is None or self.fn(g, c)


class RecordedOperation(Operation):
    def __init__(self, launches: _Launches, rtol: Any, atol: Any, valid: Any, reference: Any) -> None:
        if not launches.by_key:
            raise SpecError(f"the recording holds no launch of {launches.name}. Delete its line, or record again.")
        if valid is not None and not callable(valid):
            raise SpecError(f"wt.recorded: valid must be a function of (g, c), not {valid!r}.")
        self._launches, self.kernel_id = launches, launches.id
        self.is_checked_by_agreement = reference is None
        solvers = []
        for name in (folder.OWN, folder.WIDER):
            if keys := dict.fromkeys(key for one in launches.by_key.values() for key in one.plans[name]):
                configs, allowed = list(map(from_key, keys)), _Allowed(launches, name, valid)
                solver = Triton(
                    name=name, kernel=launches.kernel, configs=configs, launch=launches.launch, valid=allowed
                )
                solver.needs_widen = name == folder.WIDER
                solvers.append(solver)
        super().__init__(
            name=launches.name,
            fields=launches.fields,
            shapes=map(from_key, launches.by_key),
            arguments=launches.arguments,
            reference=reference or launches.no_reference,
            solvers=solvers,
            rtol=rtol,
            atol=atol,
            keep_strides=True,
        )
        self.weights = launches.weights

    def trusted_config(self, g: Values) -> Mapping[str, Value]:
        return self._launches.at(g).config

    def known_specs(self, g: Values) -> Specs:
        return {
            name: ArraySpec(one.shape, one.dtype, strides=one.strides, offset=one.offset % ALIGNMENT * all(one.shape))
            for name, one in self._launches.at(g).layouts.items()
        }


def _value(stored: Any, array: Any) -> Any:
    match stored:
        case {"packed": text}:
            return _unpack(text)
        case {"descriptor": members}:
            return compat.make_descriptor(array, members)
    return stored
