"""Binaries that spill are dropped unmeasured, once such ones have proved slow."""

import pytest

from support.planned import Tuning, solver
from warptune.orchestrator.scheduling import pipeline
from warptune.orchestrator.search.spills import SpillScreen
from warptune.tasks.builder.compile import Resources
from warptune.tasks.core.values import from_key


def test_it_takes_three_slow_binaries_that_spilled_no_more():
    screen = SpillScreen()
    for binary, spill_bytes in [("a", 16), ("a", 16), ("b", 64), ("none", 0), ("c", 400)]:
        screen.learn(binary, spill_bytes, 0.3)
    assert [screen.is_hopeless(size) for size in (None, 0, 399, 400)] == [False, False, False, True]
    screen.learn("d", 200, 0.9)
    assert not screen.is_hopeless(400)


@pytest.mark.parametrize(
    ("slowdown", "options", "drops"),
    [(5, {}, True), (0.9, {}, False), (5, {"budget": 47}, False), (5, {"effort": "thorough"}, False)],
)
def test_a_search_drops_them_only_on_evidence(monkeypatch, slowdown, options, drops):
    spills = {x for x in range(48) if x * x % 7 in (1, 2)}
    built = pipeline.Pipeline._built

    def with_spills(self, task, binary):
        task.binary, task.resources = str(task.candidate), Resources(255, 96 * (task.candidate.config in spills), 0)
        built(self, task, binary)

    def time_us(n, job):
        return (100 + job.config["x"]) * (slowdown if job.config["x"] in spills else 1)

    monkeypatch.setattr(pipeline.Pipeline, "_built", with_spills)
    run = Tuning([solver(params={"x": range(48)})], time_us=time_us, **options)

    measured = {from_key(trial.config)["x"] for trial in run.trials}
    assert len(measured & spills) < 6 if drops else len(measured) >= 47
    assert run.best_us == [pytest.approx(min(100, 101 * slowdown))]
