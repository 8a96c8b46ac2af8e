import random
from types import SimpleNamespace

import pytest

from warptune.tasks.runner import finals as final_rounds
from warptune.tasks.runner.finals import fastest, pick_winner, relative_noise, speedup


def final(times, noise):
    """The samples of a final, in which `noise(contestant, turn)` multiplies each time."""
    watches = {job: SimpleNamespace(samples=[]) for job in range(len(times))}
    for job in final_rounds.turns(watches):
        watches[job].samples.append(times[job] * noise(job, len(watches[job].samples)))
    return [watch.samples for watch in watches.values()]


@pytest.mark.parametrize(("rounds", "spikes"), [(4, 0), (5, 0), (6, 0.1), (9, 0.1), (30, 0.1), (61, 0.1)])
def test_the_interval_holds_the_true_ratio_95_times_in_100(rounds, spikes):
    rng = random.Random(rounds)

    def samples(time_us):
        return [time_us * rng.lognormvariate(0, 0.02) * (3 if rng.random() < spikes else 1) for _ in range(rounds)]

    gains = [speedup(samples(10), samples(12)) for _ in range(1000)]
    assert 930 <= sum(gain.low <= 1.2 <= gain.high for gain in gains) <= 985


@pytest.mark.parametrize(
    ("times", "noise", "least", "most"),
    [
        ((10.02, 10), 0.02, 94, 100),
        ((10.02, 10, 10, 10), 0.02, 94, 100),
        ((10.02, 10), 0.0001, 100, 100),
        ((10.3, 10), 0.02, 0, 2),
        ((10.1, 10), 0.002, 0, 0),
    ],
)
def test_the_incumbent_stays_in_a_tie_and_only_then(times, noise, least, most):
    rng = random.Random(0)
    finals = [final(times, lambda *_: rng.lognormvariate(0, noise)) for _ in range(100)]
    assert least <= sum(pick_winner(samples, [0]) == 0 for samples in finals) <= most
    assert least <= sum(speedup(samples[1], samples[0]).is_tie for samples in finals) <= most


def test_drift_cancels():
    samples = final([10.2, 10], lambda job, turn: 1 + turn)
    assert pick_winner(samples, [0]) == 1
    assert speedup(samples[1], samples[0]).ratio == pytest.approx(1.02)


def test_the_outclassed_leave_early():
    assert [len(own) for own in final([10, 11, 100], lambda *_: 1)] == [9, 9, 4]


def test_a_few_interruptions_do_not_make_a_large_gap_a_tie(monkeypatch):
    monkeypatch.setattr(final_rounds, "_PATIENCE_S", 0)
    samples = final([30, 10], lambda job, turn: 40 if job == 1 and turn in (1, 5) else 1)
    assert pick_winner(samples, [0]) == 1


def test_outlasting_the_others_is_not_winning():
    """Both lost to a third, which then failed its last check. The noisier one had taken longer to rule out."""
    assert fastest([[20] * 4, [30] * 7]) == 0
    assert fastest([[30] * 4, [20] * 7]) == 1


def test_the_previous_winner_comes_before_the_default():
    assert pick_winner([[10.0] * 9, [10.01] * 9, [10.02] * 9], [2, 1]) == 2
    assert pick_winner([[10.0] * 9, [10.01] * 9, [11.0] * 9], [2, 1]) == 1


def test_noise_reads_like_a_standard_deviation():
    rng = random.Random(0)
    assert relative_noise([rng.gauss(10, 0.2) for _ in range(2000)] + [1e6]) == pytest.approx(0.02, rel=0.1)
