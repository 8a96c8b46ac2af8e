import random
from dataclasses import replace

import numpy as np
import pytest

from support.perfdb_records import operation, start, write_run
from support.search_harness import Problem, drive
from support.searches import CONFIGS, PARAMS, noisy, planted, sampled, stored, timed
from warptune.orchestrator.search.guided.strategy import Guided
from warptune.storage.queries.explanations.importance import Finding, importance
from warptune.tasks.spec.space import Space


def ranking(path, trials):
    return {" or ".join(effect.names): effect.factor for effect in importance(stored(path, trials)).effects}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", PARAMS)
def test_the_one_parameter_of_five_that_matters_is_the_only_one_ranked(tmp_path, name, seed):
    assert ranking(tmp_path, sampled(planted(name, seed), seed)) == {name: pytest.approx(1.5, rel=0.1)}


@pytest.mark.parametrize(("seed", "name"), [(0, "block"), (1, "layout"), (2, "stages")])
def test_it_is_found_in_the_biased_sample_of_the_guided_search(tmp_path, name, seed):
    space, rule, rng, trials = Space(PARAMS), planted(name, seed, 2), random.Random(seed), []

    def problem(number, n):
        def time_us(candidate):
            config = space.config(candidate.config)
            trials.append(timed(config, n * rule(config) * noisy(rng), n))
            return trials[-1].time_us

        return Problem(number, {"n": n}, time_us, lambda _: True)

    drive(Guided, [space], [problem(0, 64), problem(1, 4096)], 25, seed)
    found = importance(stored(tmp_path, trials))

    assert [effect.names for effect in found.effects] == [(name,)]
    places = next(one.places for one in found.parameters if one.name == name)
    assert np.bincount(places).max() > 1.5 * len(places) / len(PARAMS[name])  # or the sample is not biased


@pytest.mark.parametrize("seed", range(2))
def test_two_parameters_that_matter_only_together_are_both_found(tmp_path, seed):
    trials = sampled(lambda c: 1.6 if c["prefetch"] == (c["unroll"] > 2) else 1, seed, 80)

    assert ranking(tmp_path, trials).keys() == {"prefetch", "unroll"}


def test_a_large_effect_goes_before_a_small_one_whatever_the_sizes_and_the_sample(tmp_path):
    large, small = planted("stages", 1, 3), planted("layout", 1, 1.2)
    trials = sampled(lambda c: large(c) * small(c), 0, 30, sizes=[2**power for power in range(20)])

    assert list(ranking(tmp_path, trials).items()) == [
        ("stages", pytest.approx(3, rel=0.1)),
        ("layout", pytest.approx(1.2, rel=0.05)),
    ]


@pytest.mark.parametrize("seed", [0, 2])  # samples that do not prove it
def test_an_effect_that_few_trials_cannot_prove_is_not_denied(tmp_path, seed):
    large, small, rng = planted("block", seed, 5), planted("prefetch", seed, 1.3), random.Random(seed)
    trials = [timed(one, large(one) * small(one) * noisy(rng, 0.15)) for one in rng.sample(CONFIGS, 30)]

    found = importance(stored(tmp_path, trials))

    assert [effect.names for effect in found.effects] == [("block",)] and "prefetch" in found.undecided


def test_an_effect_that_is_reversed_on_another_geometry_does_not_cancel(tmp_path):
    trials = [one for n in (8, 9) for one in sampled(lambda c, n=n: 1 + (c["prefetch"] == n % 2), n, 30, [n])]

    assert ranking(tmp_path, trials) == {"prefetch": pytest.approx(2, rel=0.1)}


def test_a_parameter_that_a_constraint_ties_to_the_cause_gets_no_credit(tmp_path):
    valid = [one for one in CONFIGS if 128 <= one["block"] * one["unroll"] <= 512]

    assert list(ranking(tmp_path, sampled(lambda c: c["block"] ** 0.4, 0, configs=valid))) == ["block"]


def test_parameters_that_always_changed_together_are_named_together(tmp_path):
    listed = [one for one in CONFIGS if one["unroll"] == 2 ** (one["stages"] - 1)]

    found = ranking(tmp_path, sampled(planted("stages", 0, 2), 0, configs=listed))

    assert found == {"stages or unroll": pytest.approx(2, rel=0.1)}


@pytest.mark.parametrize("seed", range(6))
def test_noise_is_not_ranked(tmp_path, seed):
    assert ranking(tmp_path, sampled(lambda _: 1, seed, 20 + 10 * seed, sizes=(1, 1000))) == {}


def test_an_interrupted_trial_is_not_blamed_on_a_parameter(tmp_path):
    for seed in range(12):
        first, *others = sampled(lambda _: 1, seed, 30)
        assert ranking(tmp_path / str(seed), [replace(first, time_us=3 * first.time_us), *others]) == {}


def test_copies_of_one_binary_do_not_make_its_noise_an_effect(tmp_path):
    binaries = [one for one in CONFIGS if one["stages"] == 1 and one["layout"] == "row" and not one["prefetch"]]
    measured = [timed(one, noisy(random.Random(place), 0.1)) for place, one in enumerate(binaries)]
    pairs = zip(binaries, measured, strict=True)
    copies = [timed(one | {"stages": n}, own.time_us, copied=True) for one, own in pairs for n in (2, 3, 4)]

    found = importance(stored(tmp_path, measured + copies))

    assert (found.effects, found.compared) == ([], len(binaries))


@pytest.mark.parametrize(
    ("trials", "spread", "finding"),
    [(8, 0.5, Finding.TOO_FEW), (40, 0.01, Finding.ALIKE), (40, 0.5, Finding.NO_PATTERN)],
)
def test_it_says_why_nothing_is_ranked(tmp_path, trials, spread, finding):
    rng = random.Random(trials)
    search = stored(tmp_path, [timed(one, noisy(rng, spread)) for one in rng.sample(CONFIGS, trials)])

    assert importance(search).finding == finding


@pytest.mark.parametrize(("status", "expected"), [("compile_error", ["layout"]), ("too_slow", ["block", "layout"])])
def test_a_failure_has_no_time_and_a_trial_cut_short_is_among_the_slowest(tmp_path, status, expected):
    trials = sampled(planted("layout", 0), 0, 80)
    trials = [replace(one, status=status, time_us=None) if '"block":512' in one.config else one for one in trials]

    assert sorted(ranking(tmp_path, trials)) == expected


def test_only_the_newest_trials_of_the_current_build_count(tmp_path):
    stale = [replace(one, build="b0") for one in sampled(planted("block", 0, 9), 1)]
    write_run(tmp_path, start(operation("b0")), *stale)
    write_run(tmp_path, start(operation()), *sampled(planted("unroll", 0, 9), 0))

    assert list(ranking(tmp_path, sampled(planted("layout", 0), 0))) == ["layout"]


def test_values_of_every_type_and_configs_that_lack_a_parameter(tmp_path):
    values = [1, 1.0, True, "1", None, (8, 4)]
    configs = [{"x": x, "y": y} for x in values for y in range(4)] + [{"y": y} for y in range(4)]

    found = importance(stored(tmp_path, [timed(one, 1 + ("x" not in one) + one["y"] / 1e3) for one in configs]))

    assert [effect.names for effect in found.effects] == [("x",)]
    assert sorted(found.parameters[0].values) == ["(8,4)", "(not set)", "1", "1", "1.0", "none", "true"]
