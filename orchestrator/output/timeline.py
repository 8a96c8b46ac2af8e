"""Turns the ranks' totals of time into spans, while a run goes on."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from warptune.orchestrator.scheduling.ranks import Rank
from warptune.tasks.core.records import Section

# None is the name of a total, so that no reader that goes by name can mistake the two.
_ACTIVITIES = {"setup": "load", "finals": "final"}
_SEARCH, _RESTART = "search", "restart"
_LOOK_S = 0.05
_SHORTEST_STRETCH_S, _STRETCHES = 0.25, 100


@dataclass(slots=True)
class _Track:
    free_at: float  # no new span starts earlier
    idle_at: float  # when it was last seen with nothing to do
    written_to: float = 0.0
    busy_s: float = 0.0
    restarts: int = 0
    totals: Mapping[str, float] = field(default_factory=dict)
    waiting: dict[str, tuple[float, float]] = field(default_factory=dict)  # first start and seconds, by activity

    def look(self, rank: Rank, earlier: float, now: float) -> None:
        if (busy_s := rank.busy_s) != self.busy_s:
            spent: defaultdict[str, float] = defaultdict(float)
            for name, seconds in rank.sections.items():
                spent[_ACTIVITIES.get(name, _SEARCH)] += seconds - self.totals.get(name, 0.0)
            self.free_at = max(self.free_at, min(earlier, now - (busy_s - self.busy_s)))
            for activity, seconds in spent.items():
                self._add(activity, seconds)
            self.busy_s, self.totals = busy_s, dict(rank.sections)
        if rank.restarts != self.restarts:  # what it did since its last report is lost, a hang included
            self.free_at, self.restarts = max(self.free_at, self.idle_at), rank.restarts
            self._add(_RESTART, now - self.free_at)
        if rank.up and not rank.batches:
            self.idle_at = now

    def spans(self) -> Iterator[tuple[str, float, float]]:
        """One span for each activity since the last call, with its start and seconds."""
        waiting, self.waiting = self.waiting, {}
        for activity, (first, seconds) in waiting.items():
            start = max(first, self.written_to)
            self.written_to = start + seconds
            yield activity, start, seconds

    def _add(self, activity: str, seconds: float) -> None:
        if seconds > 0:
            first, so_far = self.waiting.get(activity, (self.free_at, 0.0))
            self.waiting[activity] = first, so_far + seconds
            self.free_at += seconds


class Timeline:
    """Makes spans of the ranks' time: one for each activity in each stretch, a hundredth of the run so far.

    So a rank's spans add up to its time exactly and never overlap, but their order within a stretch is approximate.
    Their number grows with the logarithm of the run's length.
    """

    def __init__(self, ranks: Mapping[int, Rank], started: float) -> None:
        self._ranks, self._started = ranks, started
        self._tracks: dict[int, _Track] = {}
        self._looked_at = self._due_at = started

    def spans(self, now: float, *, last: bool = False) -> list[Section]:
        """The spans that are due. Costs next to nothing when none is."""
        if now - self._looked_at < _LOOK_S and not last:
            return []
        for number, rank in self._ranks.items():
            if number not in self._tracks:
                self._tracks[number] = _Track(free_at=rank.joined_at, idle_at=rank.joined_at)
            self._tracks[number].look(rank, self._looked_at, now)
        self._looked_at = now
        if now < self._due_at and not last:
            return []
        self._due_at = now + max(_SHORTEST_STRETCH_S, (now - self._started) / _STRETCHES)
        return [
            Section(
                rank=number,
                name=activity,
                seconds=seconds,
                start_s=start - self._started,
                host=self._ranks[number].info.host,
            )
            for number, track in self._tracks.items()
            for activity, start, seconds in track.spans()
        ]
