"""Who wins a final, from samples taken in alternation: sample i of every contestant is from round i."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

# A gain under this is a tie however sure it is: it would not survive another day or another card.
SMALLEST_GAIN = 1.005
_STUDENT_95 = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776}


@dataclass(frozen=True, slots=True)
class Speedup:
    """With its 95% confidence interval."""

    ratio: float
    low: float
    high: float

    @property
    def is_tie(self) -> bool:
        """The whole interval must clear the smallest gain, since a final looks at it after every round."""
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
    """Of those that stayed to the last round, the one that was fastest relative to each round's own pace.

    One that left early still wins if it led that one until then: what outclassed it may since have proved wrong.
    """
    rounds = max(map(len, samples))
    stayers = [n for n, own in enumerate(samples) if len(own) == rounds]
    paces = [statistics.geometric_mean(samples[n][turn] for n in stayers) for turn in range(rounds)]
    best = min(
        stayers, key=lambda n: statistics.median(own / pace for own, pace in zip(samples[n], paces, strict=True))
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
