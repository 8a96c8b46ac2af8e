"""Turns a file that `perf_dispatch` saved into finals and trials."""

import json
import re
from collections import defaultdict
from statistics import median

from warptune.storage.formats.imported import ForeignFile, Imported
from warptune.storage.lookup.dispatch_file import MARK, REMEDY, DispatchResult, canonical_text, parse_saved
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.fields import Field
from warptune.tasks.core.records import Contestant, Final, OperationRecord, Run, RunState, Status, Trial
from warptune.tasks.core.values import as_key

_BUILD = "perf_dispatch"


def is_dispatch_file(file: ForeignFile) -> bool:
    return file.text.lstrip().startswith("{") and bool(re.search(rf'"{MARK}"\s*:\s*[0-9]', file.text))


def import_dispatch_file(file: ForeignFile) -> Imported:
    """Makes one run, whose id follows from the contents. Nothing in it was checked against a reference."""
    try:
        saved = parse_saved(str(file.path), json.loads(file.text), REMEDY)
    except (ValueError, RecursionError) as error:
        raise StorageError(f"{file.path} cannot be read as JSON: {error}. {REMEDY}") from None
    groups = defaultdict[tuple[str, str], list[DispatchResult]](list)
    for result in saved.results.values():
        groups[result.operation, result.device].append(result)
    operations, run = {key: _operation(group) for key, group in groups.items()}, saved.run_id
    finals = [
        _final(one, operations[one.operation, one.device], run, number + 1, saved.earlier)
        for number, one in saved.results.items()
    ]
    timed = ((final, contestant) for final in finals for contestant in final.contestants)
    trials = [_trial(*pair, seq) for seq, pair in enumerate(timed, max(saved.results, default=0) + 2)]
    start = Run(
        state=RunState.FINISHED, options={"imported": _BUILD}, operations=tuple(operations.values()), run=run, seq=1
    )
    return Imported(run, [start, *finals, *trials], notes=[])


def _operation(results: list[DispatchResult]) -> OperationRecord:
    fields = {}
    for name in dict.fromkeys(name for one in results for name in one.geometry):
        types = {type(one.geometry.get(name, "")) for one in results}
        fields[name] = Field(types.pop() if len(types) == 1 else float if types == {int, float} else str)
    solvers = tuple(dict.fromkeys(name for one in results for name in (one.default, *one.samples_us)))
    return OperationRecord(
        name=results[0].operation,
        device=results[0].device,
        fields=fields,
        solvers=solvers,
        builds=dict.fromkeys(solvers, _BUILD),
        default_solver=results[-1].default,
        default_config={},
        imported=True,
    )


def _final(result: DispatchResult, operation: OperationRecord, run: str, seq: int, earlier: list[str]) -> Final:
    geometry = {
        name: (canonical_text if field.type is str else field.type)(result.geometry.get(name, ""))
        for name, field in operation.fields.items()
    }
    names, best = list(result.samples_us), result.samples_us[result.winner]
    return Final(
        operation=result.operation,
        device=result.device,
        geometry=as_key(geometry),
        contestants=tuple(_contestant(name, samples, best) for name, samples in result.samples_us.items()),
        winner=0,
        default=names.index(result.default) if result.default in names else None,
        noise=median(abs(sample / median(best) - 1) for sample in best),
        supersedes=tuple(f"{other}:{seq}" for other in earlier),
        checked=False,
        run=run,
        seq=seq,
    )


def _contestant(name: str, samples_us: tuple[float, ...], best_us: tuple[float, ...]) -> Contestant:
    """Makes a contestant. With so few samples, the interval of the speed-up is that of their extremes."""
    is_winner = samples_us is best_us
    return Contestant(
        solver=name,
        build=_BUILD,
        config="{}",
        time_us=median(samples_us),
        samples_us=samples_us,
        speedup=median(samples_us) / median(best_us),
        speedup_low=1.0 if is_winner else min(samples_us) / max(best_us),
        speedup_high=1.0 if is_winner else max(samples_us) / min(best_us),
        tied=not is_winner and min(samples_us) <= max(best_us),
    )


def _trial(final: Final, contestant: Contestant, seq: int) -> Trial:
    return Trial(
        operation=final.operation,
        device=final.device,
        geometry=final.geometry,
        solver=contestant.solver,
        build=_BUILD,
        config="{}",
        status=Status.OK,
        time_us=contestant.time_us,
        samples_us=contestant.samples_us,
        checked=False,
        run=final.run,
        seq=seq,
    )
