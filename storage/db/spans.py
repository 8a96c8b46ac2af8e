"""Sets of row ids, held as ranges. Reading each row once, merging and snapshots are all arithmetic on these."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Span(NamedTuple):
    """Every row of one stream that `run` numbered from `first` to `last`, both included."""

    run: str
    first: int
    last: int


class Spans:
    """An immutable set of ids, which iterates as sorted spans that neither overlap nor touch."""

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        by_run: defaultdict[str, list[Span]] = defaultdict(list)
        for span in sorted(spans):
            joined = by_run[span.run]
            if joined and span.first <= joined[-1].last + 1:
                joined[-1] = joined[-1]._replace(last=max(span.last, joined[-1].last))
            else:
                joined.append(span)
        self._by_run = dict(by_run)

    @property
    def runs(self) -> set[str]:
        return set(self._by_run)

    def __iter__(self) -> Iterator[Span]:
        return (span for spans in self._by_run.values() for span in spans)

    def __bool__(self) -> bool:
        return bool(self._by_run)

    def has(self, run: str, seq: int) -> bool:
        return next(self._outside(Span(run, seq, seq)), None) is None

    def __or__(self, other: "Spans") -> "Spans":
        return Spans([*self, *other])

    def __and__(self, other: "Spans") -> "Spans":
        return self - (self - other)

    def __sub__(self, other: "Spans") -> "Spans":
        return Spans(rest for span in self for rest in other._outside(span))

    def _outside(self, span: Span) -> Iterator[Span]:
        run, first, last = span
        spans = self._by_run.get(run, [])
        for index in range(bisect_left(spans, first, key=lambda own: own.last), len(spans)):
            own = spans[index]
            if own.first > last:
                break
            if own.first > first:
                yield Span(run, first, own.first - 1)
            first = max(first, own.last + 1)
        if first <= last:
            yield Span(run, first, last)
