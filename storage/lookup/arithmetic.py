"""How a rule is evaluated: in whole numbers that fit 63 bits, so that Python and any C compiler agree.

`publish --format python` copies these functions into the file that it writes.
"""

import math
import operator
from collections.abc import Sequence

OCTAVE = 256  # levels to a doubling


def level(value: float) -> int:
    """About 256 * log2(value), so that a product is a sum. Goes on falling through zero and below."""
    floor = -24 if isinstance(value, float) else -1
    size = min(abs(float(value)), 2.0**64)
    if size < 2.0**floor:
        return 256 * floor
    mantissa, exponent = math.frexp(size)
    step = int(mantissa * 512) - 256
    result = 256 * (exponent - 1) + step + step * (256 - step) * 89 // 65536
    return result if value > 0 else 512 * floor - result


def weights(method: str, points: Sequence[Sequence[int]], levels: Sequence[int]) -> list[int]:
    """How much each tuned geometry's row of costs counts."""
    gaps = [math.isqrt(sum([(a - b) ** 2 for a, b in zip(point, levels, strict=True)])) for point in points]
    least = min(gaps)
    if method == "vote":
        return [((least + 1) * 1024 // (gap + 1)) ** 3 for gap in gaps]
    if method == "nearest":
        return [int(gap == least) for gap in gaps]
    return gaps


def cheapest_first(shares: Sequence[int], costs: Sequence[Sequence[int]]) -> list[int]:
    """Ranks configs by cost. Each row of `costs` is a constant, and then a number for each tuned geometry."""
    factors = [1, *shares]
    totals = [sum(map(operator.mul, factors, row)) for row in costs]
    return sorted(range(len(totals)), key=totals.__getitem__)
