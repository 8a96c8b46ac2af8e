"""Look-up: the answer that a program gets from a published file, and why. Needs no NumPy or Arrow."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol

from warptune.storage.lookup.rules import METHODS, Choice, Recipe, Rule, category, read_rule
from warptune.tasks.core.devices import is_gpu, local_devices, most_alike, parse_device, real_kinds
from warptune.tasks.core.errors import OptionError, StorageError, suggest
from warptune.tasks.core.fields import Field, make_geometry
from warptune.tasks.core.platform import BUILT_IN, HOST, all_kinds, is_kind, platform_of
from warptune.tasks.core.values import Scalar, Value, as_text

if TYPE_CHECKING:
    from warptune.tasks.core.records import Entry

EntryValues = dict[str, Any]  # an `Entry`'s values. Importing the records would take a tenth of a program's start-up
Key = tuple[Any, ...]  # an operation, a device, and a geometry's values in the fields' order
RuleKey = tuple[str, str, frozenset[tuple[str, Scalar]]]  # an operation, a device and a category
Legal = Callable[[str, dict[str, Scalar], str, dict[str, Value]], object]  # operation, geometry, solver, config


def as_entry(row: EntryValues) -> "Entry":
    from warptune.tasks.core.records import Entry

    return Entry(**row)


class ReadOnly(dict[str, Any]):
    """A dict that refuses changes. Answers are cached, so a caller's change would reach every later caller."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("an answer's config and geometry cannot be changed. Change a copy: dict(answer.config).")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return dict, (dict(self),)


class Answer(NamedTuple):
    """The solver and config that a look-up gives, and how they matched."""

    solver: str
    config: dict[str, Value]
    match: str  # "exact", "predicted" or "default"
    why: str  # empty if exact
    operation: str
    device: str
    geometry: dict[str, Scalar]
    row: EntryValues | None = None  # if exact: `entry` as a dict
    ranking: tuple[Choice, ...] = ()  # if predicted: best first, legal or not, and then the default
    is_legal: bool = True  # false if the spec or the caller refused even the default
    doubt: str = ""  # the end of `why`, if the solver may not apply and nothing checked that
    recipe: Recipe | None = None  # how to build it, if the file or the spec says

    @property
    def entry(self) -> "Entry | None":
        """The tuned `Entry`, with its times, if the match is exact."""
        return as_entry(self.row) if self.row else None

    def to_json(self) -> dict[str, Any]:
        """The answer as `warptune lookup --json` prints it."""
        from warptune.tasks.core.records import Entry

        if self.entry:
            return self.entry.to_json() | {"match": self.match}
        known = {name: getattr(self, name, None) for name in Entry.__dataclass_fields__}
        if self.recipe is None:
            del known["recipe"]
        ranking = [{"solver": choice.solver, "config": choice.config} for choice in self.ranking]
        return known | {"confirmed": False, "ties": 0, "match": self.match, "why": self.why, "ranking": ranking}

    def __repr__(self) -> str:
        return f"Answer(solver={self.solver!r}, config={self.config!r}, match={self.match!r}, why={self.why!r})"

    def _repr_html_(self) -> str:
        from warptune.tasks.core.display import Summary
        from warptune.tasks.core.formatting import choice, microseconds

        time = microseconds(self.row["time_us"] if self.row else None)
        row = [self.operation, as_text(self.geometry), self.match, time, choice(self.solver, self.config)]
        headers = ["operation", "geometry", "match", ">time", "config"]
        return Summary(f"Answer, on {self.device}", headers, [row], notes=[self.why] if self.why else []).html()


class Definition(NamedTuple):
    """An operation's fields and default, as they were on one device."""

    fields: Mapping[str, Field]
    default_solver: str
    default_config: Mapping[str, Value]
    conditional: Sequence[str] = ()  # the solvers that have `applies`
    default_recipe: Recipe | None = None
    kernel: str = ""  # the id of a recorded kernel


class PublishedOperation(NamedTuple):
    """An operation's definition on each device of a published file."""

    general: Definition  # for a device of which the file knows nothing
    devices: Mapping[str, Definition]
    wrong: frozenset[str] = frozenset()  # the keys of listed configs that were wrong anywhere, or if recorded crashed

    def on(self, device: str) -> Definition:
        """The definition for a device. One that is not listed takes that of its kind: a CUDA default fits no CPU."""
        if device in self.devices:
            return self.devices[device]
        alike = next((self.devices[other] for other in most_alike(self.devices, [device])), self.general)
        return alike._replace(default_recipe=None)  # it is for another target


class SpecCheck(Protocol):
    """Checks answers against an operation as it is now, which may not be as it was published."""

    @property
    def fields(self) -> Mapping[str, Field]: ...

    def runs_on(self, device: str) -> bool: ...

    def fault(self, device: str, geometry: dict[str, Scalar], choice: Choice) -> str:
        """Why `choice` must not be used, if that is so. One with no build cannot be stale."""

    def defaults(self, device: str, geometry: dict[str, Scalar], preferred: str | None) -> Iterable[Choice]:
        """Yields one default config or more, starting with the `preferred` solver's."""

    def recipe(self, device: str, geometry: dict[str, Scalar], choice: Choice) -> Recipe | None:
        """How to build a config for this very geometry, if its solver has recipes."""


class Published:
    """A published file in memory: its operations, entries and rules."""

    def __init__(
        self,
        name: str,
        operations: Mapping[str, PublishedOperation],
        index: Mapping[Key, EntryValues],
        rules: Mapping[RuleKey, Mapping[str, Any]],
    ) -> None:
        """`rules` are documents, each of which is checked when it is first used."""
        self.name, self.operations, self.index = name, operations, index
        self._documents = rules
        self._rules: dict[RuleKey, Rule] = {}
        self._tuned_on = sorted({key[:2] for key in index} | {key[:2] for key in rules})
        listed = {device for operation in operations.values() for device in operation.devices}
        self.devices = sorted(listed | {device for _, device in self._tuned_on})

    @property
    def entries(self) -> list["Entry"]:
        return list(map(as_entry, self.index.values()))

    def configs_of(self, keys: Iterable[Key]) -> Iterator[dict[str, Value]]:
        """Yields these entries' configs, and passes over a damaged one."""
        for key in keys:
            with suppress(StorageError):
                yield self.index[key]["config"]

    def lookup(
        self,
        operation: str,
        given: Mapping[str, object],
        device: str | None = None,
        spec: SpecCheck | None = None,
        legal: Legal | None = None,
    ) -> Answer:
        """The entry, or else the first legal config of the prediction, or else the default."""
        if operation not in self.operations and spec is None:
            raise OptionError(f"{self.name} has no operation {operation!r}. {suggest(str(operation), self.operations)}")
        devices = self.devices_for(operation, device, spec)
        lookups = (_Lookup(self, operation, one, given, spec, legal) for one in devices)
        first = next(lookups)
        return (first if first.is_tuned else next((one for one in lookups if one.is_tuned), first)).answer()

    def devices_for(self, operation: str, device: str | None, spec: SpecCheck | None = None) -> list[str]:
        """The ids that `device` stands for: an id, a part of one, a kind, or if None this machine's, GPUs first."""
        if device is not None and (device in self.devices or not is_kind(device)):
            return [self.device_named(device)]
        known = self.operations.get(operation)
        listed = [*(known.devices if known else ()), *self.tuned_devices(operation)]
        if device is None and listed and not any(map(is_gpu, listed)):
            device = HOST  # starting the GPU's driver is slow, and unsafe before a fork
        local = self._local if device is None else [one.id for one in local_devices([device])]
        if device and not local:
            name = platform_of(device).name
            raise OptionError(f"this machine has no {name}. Leave out the device, or name one that the file holds.")
        local = [one for one in local if spec is None or spec.runs_on(one)] or local
        return [one for one in local if one in listed] or (most_alike(local, listed) or local)[:1]

    def device_named(self, name: str) -> str:
        if not name.strip():
            raise OptionError(f"the device's name is empty. {suggest(name, self.devices)}")
        matches = matching_devices(name, self.devices)
        if len(matches) > 1:
            raise OptionError(f"{name!r} fits several devices in {self.name}. Give more of one: {'; '.join(matches)}.")
        return matches[0] if matches else name

    def tuned_devices(self, operation: str) -> list[str]:
        return [device for name, device in self._tuned_on if name == operation]

    def rule_documents(self, operation: str) -> list[Mapping[str, Any]]:
        return [document for key, document in self._documents.items() if key[0] == operation]

    def rule(self, operation: str, device: str, geometry: Mapping[str, Scalar]) -> Rule | None:
        """The rule for a geometry's category, if there is one. Raises ValueError if it is damaged."""
        fields = self.operations[operation].on(device).fields
        key = operation, device, frozenset(category(fields, geometry).items())
        if key not in self._rules and key in self._documents:
            rule = read_rule(self._documents[key], fields)
            choices = [choice._replace(config=ReadOnly(choice.config)) for choice in rule.choices]
            self._rules[key] = rule._replace(choices=choices)
        return self._rules.get(key)

    @cached_property
    def _local(self) -> list[str]:
        held = {parse_device(one).kind for one in self.devices}
        kinds = real_kinds(BUILT_IN if held and held <= BUILT_IN.keys() else all_kinds())  # entry points are slow
        kinds = [kind for kind in kinds if kind in held or platform_of(kind).is_in_lookups]
        return [device.id for device in local_devices(kinds)]


class _Lookup:
    """The look-up of one geometry on one device."""

    def __init__(
        self,
        file: Published,
        operation: str,
        device: str,
        given: Mapping[str, object],
        spec: SpecCheck | None,
        legal: Legal | None,
    ) -> None:
        self._file, self._operation, self._device, self._spec, self._legal = file, operation, device, spec, legal
        self._definition = file.operations[operation].on(device) if operation in file.operations else None
        published = self._definition.fields if self._definition else {}
        self._fields = spec.fields if spec else published
        self._geometry = ReadOnly(make_geometry(self._fields, given, operation))
        self._is_known = self._definition is not None and (not spec or have_same_types(self._fields, published))
        self._is_unchecked = spec is None and legal is None
        self._values = [self._geometry.get(name) for name in published]
        self.is_tuned = self._is_known and (operation, device, *self._values) in file.index

    def answer(self) -> Answer:
        if self._definition and not self._is_known:
            return self._default(f"The fields of {self._operation} have changed since it was tuned.")
        if not self.is_tuned:
            return self._predicted(self._explain_miss())
        try:
            row = self._file.index[self._operation, self._device, *self._values]
        except StorageError as error:
            return self._default(str(error))
        choice = choice_of(row)
        if self._spec and (fault := self._spec.fault(self._device, self._geometry, choice)):
            return self._default(f"The entry {fault}.")
        if self._is_refused(choice):
            return self._predicted("The caller refused the entry.")
        return self._answer(choice, "exact", "")._replace(row=row)

    def _predicted(self, why: str) -> Answer:
        if self._device not in self._file.tuned_devices(self._operation):
            return self._default(why)
        try:
            rule = self._file.rule(self._operation, self._device, self._geometry)
        except ValueError as error:
            return self._default(f"{why} Nothing is predicted, since {error}.")
        if rule is None:
            where = as_text(category(self._fields, self._geometry))
            needs = "one needs two tuned geometries, and a checked config that was never wrong"
            return self._default(f"{why} The file has no rule{f' for {where}' if where else ''}: {needs}.")
        ranking = [rule.choices[position] for position in rule.rank(self._geometry)]
        if self._is_unchecked:
            ranking.sort(key=lambda choice: rule.is_beyond(choice.solver, self._geometry))
        for place, choice in enumerate(ranking):
            if not self._fault(choice):
                passed = f", as number {place + 1}: the first {self._fault(ranking[0])}" if place else ""
                answer = self._answer(choice, "predicted", f"{why} Predicted by {METHODS[rule.method]}{passed}.")
                return answer._replace(ranking=(*ranking, self._default_choice()[0]))
        first = f": the first {self._fault(ranking[0])}" if ranking else ""
        return self._default(f"{why} No predicted config is legal{first}.")

    def _default(self, why: str) -> Answer:
        choice, fault = self._default_choice()
        answer = self._answer(choice, "default", f"{why} Even the default {fault}." if fault else why)
        return answer._replace(is_legal=not fault)

    def _default_choice(self) -> tuple[Choice, str]:
        """The first legal default, or else the very first and its fault."""
        definition = self._definition
        if self._spec:
            choices = self._spec.defaults(self._device, self._geometry, definition and definition.default_solver)
        else:
            assert definition
            choices = [
                Choice(definition.default_solver, "", ReadOnly(definition.default_config), definition.default_recipe)
            ]
        first = None
        for choice in choices:
            if not (fault := self._fault(choice)):
                return choice, ""
            first = first or (choice, fault)
        assert first
        return first

    def _fault(self, choice: Choice) -> str:
        fault = self._spec.fault(self._device, self._geometry, choice) if self._spec else ""
        return fault or ("was refused by the caller" if self._is_refused(choice) else "")

    def _is_refused(self, choice: Choice) -> bool:
        return bool(self._legal and not self._legal(self._operation, self._geometry, choice.solver, choice.config))

    def _answer(self, choice: Choice, match: str, why: str) -> Answer:
        answer = Answer(choice.solver, choice.config, match, why, self._operation, self._device, self._geometry)
        if recipe := choice.recipe or (self._spec and self._spec.recipe(self._device, self._geometry, choice)):
            answer = answer._replace(recipe=recipe)
        if (
            match != "exact"
            and self._is_unchecked
            and self._definition
            and choice.solver in self._definition.conditional
        ):
            doubt = f"{choice.solver!r} applies to some geometries only, and without the spec nothing checked this one."
            return answer._replace(why=f"{why} {doubt}", doubt=doubt)
        return answer

    def _explain_miss(self) -> str:
        operation, device, text = self._operation, self._device, as_text(self._geometry)
        tuned = self._file.tuned_devices(operation)
        if elsewhere := [other for other in tuned if (operation, other, *self._values) in self._file.index]:
            return f"{text} was tuned only on other devices, not on {device}: {'; '.join(elsewhere)}."
        if device in tuned:
            return f"{text} was not tuned on {device}, though other geometries of {operation} were."
        if tuned:
            return f"{operation} was tuned only on other devices, not on {device}: {'; '.join(tuned)}."
        return f"{operation} was not tuned on any device."


def matching_devices(wanted: str | None, known: Collection[str]) -> list[str]:
    """The device whose id is `wanted`, or else those that contain it, in any case. None matches all."""
    part = (wanted or "").strip().casefold()
    return [one for one in known if one == wanted] or [one for one in known if part in one.casefold()]


def choice_of(row: EntryValues) -> Choice:
    """An entry's solver, build and config. Another tool's result has no build of ours."""
    is_ours = row["checked"] or "bad_reference" in row["marks"]
    return Choice(row["solver"], row["build"] if is_ours else "", ReadOnly(row["config"]), row["recipe"])


def have_same_types(ours: Mapping[str, Field], theirs: Mapping[str, Field]) -> bool:
    return ours.keys() == theirs.keys() and all(field.type is theirs[name].type for name, field in ours.items())
