"""The rounds of a final: who is timed next, when enough is known, and who wins.

Samples are taken in alternation: sample i of every contestant is from round i.
"""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from warptune.tasks.runner.program_runner import ProgramSampler
from warptune.tasks.runner.timing import EmulatedSampler, KernelSampler

# A gain under this is a tie however sure it is: it would not survive another day or another card.
SMALLEST_GAIN = 1.005
_STUDENT_95 = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776}
_OPENING_ROUNDS = 4  # everyone gets these
_FEWEST_ROUNDS = 9  # the fewest in which the sign test allows one round to disagree
_MOST_ROUNDS = 61
_OUTCLASSED, _BEATEN = 1.5, 1.02  # one that is surely this much slower leaves: while rounds are cheap, and later
_TOO_LARGE_TO_TIE = 1.05  # such a gap is worth more rounds, however long they take
_REGRET = 0.99  # a rival that may take less than this share of the time of the fastest is worth more rounds
_MOST_LATE_ROUNDS = 21
_CHEAP_S, _PATIENCE_S = 0.05, 0.2  # past these, a final spends rounds only on what may change its winner
_ROUNDS_WITH_A_PROGRAM = 5

AnySampler = KernelSampler | ProgramSampler


def scores_of(sampler: AnySampler) -> list[float]:
    return sampler.samples_uj if isinstance(sampler, KernelSampler) and sampler.samples_uj else sampler.samples


def turns(samplers: Mapping[int, AnySampler], incumbents: Sequence[int] = ()) -> Iterator[int]:
    """Jobs to take one sample of, in alternation. The caller removes from `samplers` any that fails.

    `incumbents` are the jobs that would stay in a tie, in the order of `pick_winner`.
    """
    started = perf_counter()
    running = list(samplers)
    for finished in range(1, _MOST_ROUNDS + 1):
        shift = finished % len(running)  # so that nobody always goes first
        yield from running[shift:] + running[:shift]
        running = [job for job in running if job in samplers]
        if not running or isinstance(samplers[running[0]], EmulatedSampler):
            return
        if finished < _OPENING_ROUNDS:
            continue
        seconds, scores = perf_counter() - started, {job: scores_of(samplers[job]) for job in running}
        is_costly, out_of_time = seconds > _CHEAP_S, seconds > _PATIENCE_S
        best = scores[running[fastest(list(scores.values()))]]
        gains = {job: speedup(best, scores[job]) for job in running}
        close = [job for job in running if gains[job].low < (_BEATEN if is_costly else _OUTCLASSED)]
        # An incumbent wins every tie, so it leaves only when all who may yet be the fastest have beaten it.
        unbeaten = [job for job in incumbents if job in scores and any(_stays(scores[job], scores[n]) for n in close)]
        running = [job for job in running if job in close or job in unbeaten]
        if finished >= _ROUNDS_WITH_A_PROGRAM and any(isinstance(samplers[job], ProgramSampler) for job in running):
            return
        if finished < _FEWEST_ROUNDS:
            if out_of_time and incumbents and incumbents[0] in running:
                holder = scores[incumbents[0]]
                running = [job for job in running if job in incumbents or _may_still_beat(scores[job], holder)]
            if is_costly and len(running) == 1:
                return
            continue
        open_gaps = {job: gain.ratio for job, gain in gains.items() if gain.low <= SMALLEST_GAIN < gain.high}
        if is_costly:  # whether a loser is tied is then not worth knowing
            open_gaps = {job: gap for job, gap in open_gaps.items() if job in incumbents or gains[job].low < _REGRET}
        # Only an incumbent can win from far behind, by a tie.
        is_at_stake = any(open_gaps.get(job, 1) >= _TOO_LARGE_TO_TIE for job in incumbents)
        if not open_gaps or (out_of_time and (not is_at_stake or finished >= _MOST_LATE_ROUNDS)):
            return


def _stays(incumbent: Sequence[float], challenger: Sequence[float]) -> bool:
    return speedup(challenger, incumbent).low <= SMALLEST_GAIN


def _may_still_beat(challenger: Sequence[float], incumbent: Sequence[float]) -> bool:
    """Whether the sign test can still favour the challenger in the fewest rounds, or its lead is worth further ones."""
    ratios = [theirs / ours for ours, theirs in zip(challenger, incumbent, strict=True)]
    if sum(ratio <= SMALLEST_GAIN for ratio in ratios) <= _rounds_outside(_FEWEST_ROUNDS):
        return True
    # Interruptions can spoil the median of a few rounds, but they only ever add time.
    return max(statistics.median(ratios), min(incumbent) / min(challenger)) >= _TOO_LARGE_TO_TIE


@dataclass(frozen=True, slots=True)
class Speedup:
    """A ratio of times, with its 95% confidence interval."""

    ratio: float
    low: float
    high: float

    @property
    def is_tie(self) -> bool:
        """Whether the interval fails to clear the smallest gain. All of it must, since every round looks at it."""
        return self.low <= SMALLEST_GAIN and self.high >= 1 / SMALLEST_GAIN


def speedup(faster: Sequence[float], slower: Sequence[float]) -> Speedup:
    """The median of the rounds' ratios. Pairing cancels drift, and the sign test's interval assumes no distribution."""
    ratios = sorted(slow / fast for fast, slow in zip(faster, slower, strict=False))
    count, median = len(ratios), statistics.median(ratios)
    if count in _STUDENT_95:  # too few for the sign test
        logs = [math.log(ratio) for ratio in ratios]
        centre, reach = statistics.fmean(logs), _STUDENT_95[count] * statistics.stdev(logs) / math.sqrt(count)
        return Speedup(median, min(median, math.exp(centre - reach)), max(median, math.exp(centre + reach)))
    outside = _rounds_outside(count)
    return Speedup(median, ratios[outside], ratios[-1 - outside])


def _rounds_outside(count: int) -> int:
    """How many of `count` rounds may lie beyond each end of the sign test's interval."""
    outside, tail = 0, 1
    while (tail := tail + math.comb(count, outside + 1)) <= 0.025 * 2**count:
        outside += 1
    return outside


def fastest(samples: Sequence[Sequence[float]]) -> int:
    """The contestant that stayed to the last round, and fared best against the rival that beat it most.

    One that left early still wins if it led all of those until then: what had beaten it may since have proved wrong.
    """
    rounds = max(map(len, samples))
    stayers = [n for n, own in enumerate(samples) if len(own) == rounds]
    # Two at a time, so that an interrupted sample counts for no pair but its own.
    logs = np.log([samples[n] for n in stayers])
    behind = np.median(logs[:, None] - logs, axis=2)
    np.fill_diagonal(behind, -np.inf)
    best = stayers[int(behind.max(axis=1).argmin())]
    for n, own in enumerate(samples):
        if len(own) < rounds and all(speedup(own, samples[rival]).ratio > 1 for rival in {best, *stayers}):
            best = n
    return best


def pick_winner(samples: Sequence[Sequence[float]], incumbents: Sequence[int]) -> int:
    """The fastest contestant, unless one of `incumbents`, in order, is within the noise of it."""
    best = fastest(samples)
    for incumbent in incumbents:
        if _stays(samples[incumbent], samples[best]):
            return incumbent
    return best


def relative_noise(samples: Sequence[float]) -> float:
    """The median absolute deviation over the median, scaled to read like a standard deviation."""
    median = statistics.median(samples)
    return 1.4826 * statistics.median(abs(sample - median) for sample in samples) / median
