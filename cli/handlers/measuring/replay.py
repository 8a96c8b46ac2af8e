"""Runs `replay`."""

import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from warptune.cli.terminal.layout import Row, styled, table
from warptune.cli.terminal.output import Exit, Output, PipeClosed, warn, warn_of
from warptune.orchestrator.model.options import Options, SearchKeywords
from warptune.orchestrator.simulation.replay import Replay, replay
from warptune.storage.lookup.published import geometry_order
from warptune.storage.replay_spaces import RecordedSpace, read_space
from warptune.tasks.core.formatting import MISSING, choice, count, microseconds
from warptune.tasks.core.values import as_text


def run(path: str, operation: str | None, device: str | None, keywords: SearchKeywords, *, as_json: bool) -> Exit:
    output, options = Output(as_json), Options.parse(keywords)
    space = read_space(path, operation, device)
    warn_of(space.notes, "note")
    result = replay(space, options)
    with suppress(PipeClosed):
        output.result(result.to_json(), _lines(space, result, output.width, whole=not output.is_terminal))
    if unsolved := len(space.geometries) - len(result.selected):
        warn(f"failed: no working config for {count(unsolved, 'geometry')}.")
    return Exit.FAILED if unsolved else Exit.DONE


def _lines(space: RecordedSpace, result: Replay, width: int, *, whole: bool) -> Iterator[str]:
    trials, rows = Counter(step.trial.geometry for step in result.steps), []
    for key, geometry in sorted(space.geometries.items(), key=lambda item: geometry_order(item[1])):
        entry, recorded = result.selected.get(key), sum(len(one.readings.get(key, ())) for one in space.solvers)
        times = [microseconds(entry.time_us if entry else None), microseconds(space.optimum_us(key))]
        fraction = f"{result.fractions[key]:.3f}" if key in result.fractions else MISSING
        cells = [as_text(geometry) or MISSING, f"{trials[key]:,}", f"{recorded:,}", *times, fraction]
        chosen = entry and (choice(entry.solver, entry.config) if len(space.solvers) > 1 else as_text(entry.config))
        rows.append(Row(cells, [chosen] if chosen else []))
    yield styled(f"{space.operation} on {space.device}", "bold")
    yield from table(["geometry", ">trials", ">of", ">selected", ">optimum", ">fraction"], rows, width, whole=whole)
    if fractions := list(result.fractions.values()):
        worst = f" on average, {min(fractions):.3f} at worst" if len(fractions) > 1 else ""
        mean = statistics.fmean(fractions)
        yield from ("", f"Fraction of the optimum after {count(len(result.steps), 'trial')}: {mean:.3f}{worst}")
