"""The rounds of a final: who is timed next, and when enough is known."""

import time
from collections.abc import Iterator, Mapping

from warptune.tasks.runner.program_runner import ProgramWatch
from warptune.tasks.runner.timing import Stopwatch
from warptune.tasks.runner.verdict import SMALLEST_GAIN, fastest, speedup

_OPENING_ROUNDS = 4  # everyone gets these
_FEWEST_ROUNDS = 9
_MOST_ROUNDS = 61
_OUTCLASSED = 1.5
_TOO_LARGE_TO_TIE = 1.05  # such a gap is worth more rounds, however long they take
_MOST_LATE_ROUNDS = 21
_PATIENCE_S = 0.5
_ROUNDS_WITH_A_PROGRAM = 5

Watch = Stopwatch | ProgramWatch


def _scores(watch: Watch) -> list[float]:
    return watch.samples_uj if isinstance(watch, Stopwatch) and watch.samples_uj else watch.samples


def turns(watches: Mapping[int, Watch]) -> Iterator[int]:
    """Jobs to take one sample of, in alternation. The caller removes from `watches` any that fails."""
    started = time.perf_counter()
    running = list(watches)
    for finished in range(1, _MOST_ROUNDS + 1):
        shift = finished % len(running)  # so that nobody always goes first
        yield from running[shift:] + running[:shift]
        running = [job for job in running if job in watches]
        if not running:
            return
        if finished < _OPENING_ROUNDS:
            continue
        samples = [_scores(watches[job]) for job in running]
        best = samples[fastest(samples)]
        gains = {job: speedup(best, _scores(watches[job])) for job in running}
        running = [job for job in running if gains[job].low < _OUTCLASSED]
        if finished >= _ROUNDS_WITH_A_PROGRAM and any(isinstance(watches[job], ProgramWatch) for job in running):
            return
        open_gaps = [gain.ratio for gain in gains.values() if gain.low <= SMALLEST_GAIN < gain.high]
        out_of_time = time.perf_counter() - started > _PATIENCE_S
        if finished < _FEWEST_ROUNDS:
            if out_of_time and len(running) == 1:
                return
        elif not open_gaps or (out_of_time and (max(open_gaps) < _TOO_LARGE_TO_TIE or finished >= _MOST_LATE_ROUNDS)):
            return
