"""The few configs that lose least, for a library that must ship few binaries."""

from dataclasses import replace

import numpy as np

from warptune.storage.publish.heuristics.evidence import TimeMatrix
from warptune.tasks.core.records import Entry
from warptune.tasks.core.values import as_key

_SWAP_PASSES = 4


def best_few(times: TimeMatrix, most: int) -> list[int]:
    """Picks `most` configs by greedy maximum coverage and then swaps. A config earns nothing where unmeasured."""
    rows, columns, fractions = times.rows, times.columns, times.fractions()

    def best_beside(others: list[int]) -> tuple[int, np.ndarray]:
        reached, held = np.zeros(len(times.entries)), np.isin(columns, others)
        np.maximum.at(reached, rows[held], fractions[held])
        gains = np.bincount(columns, np.maximum(fractions - reached[rows], 0), len(times.names))
        return int(np.argmax(gains)), gains

    chosen: list[int] = []
    while len(chosen) < min(most, len(times.names)):
        column, gains = best_beside(chosen)
        if gains[column] <= 0:
            break
        chosen.append(column)
    for _ in range(_SWAP_PASSES):
        before = list(chosen)
        for place in range(len(chosen)):
            column, gains = best_beside(chosen[:place] + chosen[place + 1 :])
            if gains[column] > gains[chosen[place]]:
                chosen[place] = column
        if chosen == before:
            break
    return sorted(chosen)


def limited(times: TimeMatrix, most: int) -> tuple[TimeMatrix, list[Entry]]:
    """The times of the best `most` configs, and an entry for each geometry on which one is known to work."""
    winners = {(entry.solver, as_key(entry.config)) for entry in times.entries}
    is_within = len(winners) <= most
    few = [n for n, name in enumerate(times.names) if name in winners] if is_within else best_few(times, most)
    kept = times.only(np.isin(times.columns, few))
    if is_within:
        return kept, list(times.entries)
    names = {times.names[column] for column in few}
    entries = {row: one for row, one in enumerate(times.entries) if (one.solver, as_key(one.config)) in names}
    for cell in np.argsort(kept.scores, kind="stable").tolist():
        row, time_us = int(kept.rows[cell]), float(kept.times_us[cell])
        if row not in entries and time_us < np.inf:
            solver, build, config = times.choice(kept.columns[cell])
            entries[row] = replace(
                times.entries[row],
                solver=solver,
                build=build,
                config=config,
                time_us=time_us,
                energy_uj=times.entries[row].energy_uj and float(kept.scores[cell]),
                confirmed=False,
                speedup_interval=None,
                ties=0,
            )
    return kept, [entries[row] for row in sorted(entries)]
