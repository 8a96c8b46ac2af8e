"""The rounds of a final: who is timed next, when enough is known, and who wins.

Samples are taken in alternation: sample i of every contestant is from round i.
"""

import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from warptune.tasks.runner.emulated import EmulatedSampler
from warptune.tasks.runner.program_runner import ProgramSampler
from warptune.tasks.runner.timing import KernelSampler

# A gain under this is a tie however sure it is: it would not survive another day or another card.
SMALLEST_GAIN = 1.005
_STUDENT_95 = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776}
_OPENING_ROUNDS = 4  # everyone gets these
_FEWEST_ROUNDS = 9
_MOST_ROUNDS = 61
_OUTCLASSED = 1.5
_TOO_LARGE_TO_TIE = 1.05  # such a gap is worth more rounds, however long they take
_MOST_LATE_ROUNDS = 21
_PATIENCE_S = 0.5
_ROUNDS_WITH_A_PROGRAM = 5

AnySampler = KernelSampler | ProgramSampler


def _scores(sampler: AnySampler) -> list[float]:
    return sampler.samples_uj if isinstance(sampler, KernelSampler) and sampler.samples_uj else sampler.samples


def turns(samplers: Mapping[int, AnySampler]) -> Iterator[int]:
    """Jobs to take one sample of, in alternation. The caller removes from `samplers` any that fails."""
    started = time.perf_counter()
    running = list(samplers)
    for finished in range(1, _MOST_ROUNDS + 1):
        shift = finished % len(running)  # so that nobody always goes first
        yield from running[shift:] + running[:shift]
        running = [job for job in running if job in samplers]
        if not running or isinstance(samplers[running[0]], EmulatedSampler):
            return
        if finished < _OPENING_ROUNDS:
            continue
        samples = [_scores(samplers[job]) for job in running]
        best = samples[fastest(samples)]
        gains = {job: speedup(best, _scores(samplers[job])) for job in running}
        running = [job for job in running if gains[job].low < _OUTCLASSED]
        if finished >= _ROUNDS_WITH_A_PROGRAM and any(isinstance(samplers[job], ProgramSampler) for job in running):
            return
        open_gaps = [gain.ratio for gain in gains.values() if gain.low <= SMALLEST_GAIN < gain.high]
        out_of_time = time.perf_counter() - started > _PATIENCE_S
        if finished < _FEWEST_ROUNDS:
            if out_of_time and len(running) == 1:
                return
        elif not open_gaps or (out_of_time and (max(open_gaps) < _TOO_LARGE_TO_TIE or finished >= _MOST_LATE_ROUNDS)):
            return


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
    outside, tail = 0, 1
    while (tail := tail + math.comb(count, outside + 1)) <= 0.025 * 2**count:
        outside += 1
    return Speedup(median, ratios[outside], ratios[-1 - outside])


def fastest(samples: Sequence[Sequence[float]]) -> int:
    """The contestant that stayed to the last round, and was fastest relative to each round's geometric mean.

    One that left early still wins if it led that one until then: what outclassed it may since have proved wrong.
    """
    rounds = max(map(len, samples))
    stayers = [n for n, own in enumerate(samples) if len(own) == rounds]
    round_means = [statistics.geometric_mean(samples[n][turn] for n in stayers) for turn in range(rounds)]
    best = min(
        stayers, key=lambda n: statistics.median(own / mean for own, mean in zip(samples[n], round_means, strict=True))
    )
    for n, own in enumerate(samples):
        if len(own) < rounds and speedup(own, samples[best]).ratio > 1:
            best = n
    return best


def pick_winner(samples: Sequence[Sequence[float]], incumbents: Sequence[int]) -> int:
    """The fastest contestant, unless one of `incumbents`, in order, is within the noise of it."""
    best = fastest(samples)
    for incumbent in incumbents:
        if speedup(samples[best], samples[incumbent]).low <= SMALLEST_GAIN:
            return incumbent
    return best


def relative_noise(samples: Sequence[float]) -> float:
    """The median absolute deviation over the median, scaled to read like a standard deviation."""
    median = statistics.median(samples)
    return 1.4826 * statistics.median(abs(sample - median) for sample in samples) / median
