import itertools
import random
from types import SimpleNamespace
from unittest import mock

import pytest

from warptune.tasks.runner import finals as final_rounds
from warptune.tasks.runner.finals import fastest, pick_winner, relative_noise, speedup


def final(times, noise, sample_s=0.0, incumbents=()):
    """The samples of a final, in which `noise(contestant, turn)` multiplies each time, and each takes `sample_s`."""
    watches = {job: SimpleNamespace(samples=[]) for job in range(len(times))}
    with mock.patch.object(
        final_rounds, "perf_counter", lambda: sample_s * sum(len(w.samples) for w in watches.values())
    ):
        for job in final_rounds.turns(watches, incumbents):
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


@pytest.mark.parametrize("interrupted", [(1, 5), (0, 1)])
def test_a_few_interruptions_do_not_make_a_large_gap_a_tie(interrupted):
    samples = final([30, 10], lambda job, turn: 40 if job == 1 and turn in interrupted else 1, 1, [0])
    assert pick_winner(samples, [0]) == 1


def test_an_incumbent_stays_in_the_final_until_whoever_may_win_has_beaten_it():
    samples = final([30, 10.1, 10], lambda job, turn: 40 if (job, turn) == (2, 1) else 1, 1, [0])
    assert pick_winner(samples, [0]) == 2


@pytest.mark.parametrize(
    ("times", "noise", "most_rounds"),
    [
        ((1, 1, 1, 1), 0.015, 5),
        ((1.02, 1), 0.005, 9),
        ((1.03, 1), 0.015, 8),
        ((1.025, 1, 1.025, 1.025), 0.015, 6.5),
        ((1.025, 1, 1.025, 1.025), 0.04, 6.5),
        ((1.3, 1, 1.025, 1.025), 0.015, 9),
    ],
)
def test_a_long_final_ends_sooner_than_nine_full_rounds_and_is_right_as_often(times, noise, most_rounds):
    rng, right, right_in_nine, rounds = random.Random(0), 0, 0, 0
    for _ in range(300):
        factors = [[rng.lognormvariate(0, noise) * (1 + (rng.random() < 0.05)) for _ in range(21)] for _ in times]
        samples = final(times, lambda job, turn, factors=factors: factors[job][turn], 0.1, [0])
        nine = [[time * factor for factor in own[:9]] for time, own in zip(times, factors, strict=True)]
        right += pick_winner(samples, [0]) == times.index(1)
        right_in_nine += pick_winner(nine, [0]) == times.index(1)
        rounds += sum(map(len, samples)) / len(times)
    assert right >= right_in_nine - 3 and rounds / 300 < most_rounds


def test_outlasting_the_others_is_not_winning():
    """Both lost to a third, which then failed its last check. The noisier one had taken longer to rule out."""
    assert fastest([[20] * 4, [30] * 7]) == 0
    assert fastest([[30] * 4, [20] * 7]) == 1


def test_a_third_contestants_interruptions_do_not_decide_between_two():
    quicker, slower = [32, 32, 32, 32, 32, 64, 64, 64, 64], [37] * 9
    interrupted = [40, 40, 40, 400, 400, 400, 400, 400, 400]
    for order in itertools.permutations([quicker, slower, interrupted]):
        assert order[fastest(order)] is quicker


def test_the_previous_winner_comes_before_the_default():
    assert pick_winner([[10.0] * 9, [10.01] * 9, [10.02] * 9], [2, 1]) == 2
    assert pick_winner([[10.0] * 9, [10.01] * 9, [11.0] * 9], [2, 1]) == 1


def test_noise_reads_like_a_standard_deviation():
    rng = random.Random(0)
    assert relative_noise([rng.gauss(10, 0.2) for _ in range(2000)] + [1e6]) == pytest.approx(0.02, rel=0.1)
