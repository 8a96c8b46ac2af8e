"""The ranks' time lines, on a virtual clock."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.perfdb_records import one_of_each, start, write_run
from warptune.orchestrator.monitoring.run_list import rank_lines
from warptune.orchestrator.output.timeline import Timeline
from warptune.orchestrator.scheduling.ranks import Rank
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.queries.timelines import ActivitySpan, timelines
from warptune.tasks.core.devices import typical_gpu
from warptune.tasks.core.records import RankSummary, Section
from warptune.tasks.runner.messages import RankInfo, Report
from warptune.tasks.spec.operation import Work

STARTED = 1000.0
ACTIVITY = {"setup": "load", "check": "search", "timing": "search", "cooldown": "search", "finals": "final"}


class Watched:
    def __init__(self):
        info = RankInfo(device=typical_gpu(), host="node", slot="", capacity_bytes=1)
        self.rank = Rank(3, info, STARTED)
        self.timeline, self.now, self.spans = Timeline({3: self.rank}, STARTED), STARTED, []

    def wait(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.spans += self.timeline.spans(self.now)
            self.now = min(end, self.now + 0.1)

    def work(self, name, seconds):
        self.wait(seconds)
        self.rank.add(Report(sections={name: seconds}), Work())

    def end(self):
        self.spans += self.timeline.spans(self.now, last=True)
        return [(span.name, span.start_s, span.seconds) for span in self.spans]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([*ACTIVITY, None]), st.sampled_from([0.001, 0.03, 0.4, 7])), max_size=40))
def test_spans_add_up_to_the_totals_never_overlap_and_end_with_the_run(steps):
    watched, expected, seen = Watched(), Counter(), Counter()
    for name, seconds in steps:
        watched.work(name, seconds) if name else watched.wait(seconds)
        expected.update({ACTIVITY[name]: seconds} if name else {})

    spans = watched.end()

    for name, _, seconds in spans:
        seen[name] += seconds
    assert seen == pytest.approx(expected)
    assert all(one[1] + one[2] <= following[1] + 1e-9 for one, following in pairwise(spans))
    assert all(0 <= at <= watched.now - STARTED + 0.2 - seconds for _, at, seconds in spans)


def test_a_long_trial_and_a_hang_lie_where_they_happened_and_idle_time_is_neither():
    watched = Watched()
    watched.wait(5)
    watched.work("timing", 10)
    watched.wait(5)
    watched.rank.batches.append("a batch")
    watched.wait(30)
    watched.rank.batches.clear()
    watched.rank.restarts += 1
    watched.wait(5)

    def near(seconds):
        return pytest.approx(seconds, abs=0.25)

    assert watched.end() == [("search", near(5), near(10)), ("restart", near(20), near(30))]


def test_an_hour_takes_few_rows_and_a_kill_loses_a_hundredth_of_it():
    watched = Watched()
    for _ in range(3600):
        watched.work("timing", 0.7)
        watched.work("finals", 0.3)

    assert len(watched.spans) < 1200
    assert sum(span.seconds for span in watched.spans) > 0.989 * 3600


def test_totals_and_spans_are_read_apart(tmp_path):
    summary = next(record for record in one_of_each() if isinstance(record, RankSummary))
    rows = [
        Section(rank=2, name="check", seconds=0.25),
        Section(rank=2, name="search", seconds=9.0, start_s=0.0, host="h"),
        Section(rank=2, name="search", seconds=float("nan"), start_s=9.0),
    ]
    run = write_run(tmp_path, start(), summary, replace(summary, rank=5), *rows)[0].partition(":")[0]
    db = PerfDb.open(tmp_path)

    assert rank_lines(db)[run][0]["sections"] == {"check": 0.25}
    assert [line.spans for line in timelines(db, ["another", run])] == [{2: [ActivitySpan(0.0, 9.0, "search")], 5: []}]
