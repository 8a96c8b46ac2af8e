import itertools

import pytest

from warptune.orchestrator.search.sampling import Sampler
from warptune.tasks.spec.space import Space

HUGE = Space({f"p{n}": range(1, 11) for n in range(12)})
TIGHT = {
    "small": lambda v: sum(v) <= 22,
    "large": lambda v: sum(v) >= 108,
    "equal": lambda v: all(v[n] == v[n + 6] for n in range(6)),
    "divides": lambda v: all(b % a == 0 for a, b in itertools.pairwise(v)),
}


def rule(name):
    return lambda config: TIGHT[name](list(HUGE.config(config).values()))


def test_a_small_space_yields_every_valid_config_once():
    sampler = Sampler(Space({"a": range(20), "b": "xyz"}), lambda config: config % 7 == 0, "seed")
    assert sorted(sampler.draw(100)) == list(range(0, 60, 7))
    assert sampler.finished
    assert sampler.why_empty() is None


@pytest.mark.parametrize("name", TIGHT)
def test_a_tight_huge_space_yields_distinct_valid_configs(name):
    drawn = Sampler(HUGE, rule(name), "seed").draw(50)
    assert len(set(drawn)) == 50
    assert all(map(rule(name), drawn))
    assert drawn == Sampler(HUGE, rule(name), "seed").draw(50)


def test_an_anchor_leads_to_a_region_that_no_guess_would_find():
    anchor = 381_947_205_116
    drawn = Sampler(HUGE, lambda config: config // 100 == anchor // 100, "seed", [anchor]).draw(20)
    assert len(set(drawn)) == 20


def test_a_call_stops_at_its_checks():
    sampler = Sampler(HUGE, lambda _: False, "seed")
    assert (sampler.draw(1, checks=100), sampler.checked, sampler.why_empty()) == ([], 100, None)


@pytest.mark.parametrize(("space", "reason"), [(Space({"a": range(9)}), "refuses all 9"), (HUGE, "no valid config")])
def test_an_empty_space_says_whether_that_is_certain(space, reason):
    sampler = Sampler(space, lambda _: False, "seed")
    assert sampler.draw(1) == []
    assert reason in sampler.why_empty()
