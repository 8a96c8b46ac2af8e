"""Asks a spec what a perf-db cannot know, for `show --why --spec`: what it rules out, and whether it was edited."""

from collections.abc import Mapping
from itertools import islice

from warptune.storage.lookup.rules import Choice
from warptune.storage.queries.explanations.contest import ContestRecords
from warptune.storage.queries.explanations.winning import Reason
from warptune.storage.queries.selection import IMPORTED_BUILDS, Contest
from warptune.storage.shapes.configs import value_named
from warptune.tasks.core.devices import parse_device
from warptune.tasks.core.errors import OptionError, suggest
from warptune.tasks.core.values import Values, from_key, value_text
from warptune.tasks.spec.space import Space
from warptune.validation import CurrentSpec, operations_of

_MOST_COMPLETIONS = 10_000  # of a config that names only some parameters


def current_spec(spec: str, contest: Contest) -> CurrentSpec:
    operations, name = {one.name: one for one in operations_of(spec)}, contest.operation
    if name not in operations:
        raise OptionError(f"--spec: {spec} has no operation {name!r}. {suggest(name, operations)}")
    if operations[name].fields.keys() != from_key(contest.geometry).keys():
        raise OptionError(f"--spec: the fields of {name} have changed since this geometry was tuned. Tune again.")
    return CurrentSpec(operations[name])


def edits(records: ContestRecords, spec: CurrentSpec) -> list[Reason]:
    """Says which solvers are no longer what was tuned. A perf-db learns of an edit only from the next run."""
    device = parse_device(records.contest.device)
    builds = {name: build for name, build in records.record.builds.items() if build not in IMPORTED_BUILDS}
    solvers = [one.name for one in spec.operation.solvers if one.name in builds and one.runs_on(device.kind)]
    changed = [name for name in solvers if (build := spec.build_on(name, device)) and build.id != builds[name]]
    text = f"The code, flags or compiler of {', '.join(changed)} have changed since these results. Tune again."
    return [Reason("edited", text)] if changed else []


def refusal(contest: Contest, spec: CurrentSpec, name: str, given: Mapping[str, str]) -> str:
    """Why the spec rules out every config of a solver that has these values. Empty if it allows one."""
    device, geometry = contest.device, from_key(contest.geometry)
    solver = next((one for one in spec.operation.solvers if one.name == name), None)
    if solver is None or not solver.runs_on(parse_device(device).kind) or given.keys() - solver.params.keys():
        return "The spec has no such solver or parameter for this kind of device."
    values = {}
    for key, text in given.items():
        try:
            values[key] = value_named(key, text, solver.params[key])
        except OptionError:
            return (
                f"{key}={text} is outside the space, which has {', '.join(map(value_text, solver.params[key][:20]))}."
            )
    space = Space({key: [values[key]] if key in values else own for key, own in solver.params.items()})
    listed = [one for one in solver.configs or () if values.items() <= one.items()]
    configs = [dict(one) for one in listed] or list(map(space.config, islice(space.shuffled(""), _MOST_COMPLETIONS)))
    if not all(spec.fault(device, geometry, Choice(name, "", one)) for one in configs):
        return ""
    words = solver.refusal(parse_device(device), g := Values(geometry))
    words = words or solver.refusal(parse_device(device), g, Values(configs[0]))
    cause = words or f"it {spec.fault(device, geometry, Choice(name, '', configs[0]))}"
    if configs[1:]:
        return f"The spec rules out all {len(configs):,} such configs that were checked. Of one it says: {cause}."
    return f"The spec rules it out: {cause}."
