"""What `applies` and `valid` may return."""

import numpy as np
import pytest

import warptune as wt
from warptune.tasks.core.errors import SpecError, SpecWarning
from warptune.tasks.spec.space import Constraint, Space

CPU, G = wt.Device("cpu", "x", "y", 2), wt.Values({"n": 64})


def solver(**functions):
    return wt.Python(name="copy", call=lambda g, c: None, params={"tile": [8, 48, 128]}, **functions)


def allowed(valid):
    one = solver(valid=valid)
    space = Space(one.params)
    constraint = Constraint(one, space, CPU)
    return [space.config(index)["tile"] for index in range(space.size) if constraint.allows(G, index)]


@pytest.mark.parametrize("collect", [list, tuple, set, iter, np.array, lambda parts: [True, [parts]]])
def test_several_conditions_mean_all_of_them(collect):
    assert allowed(lambda g, c: collect([c.tile <= 64, g.n % c.tile == 0])) == [8]
    assert "`applies` is false" in solver(applies=lambda g: collect([True, g.n < 8])).refusal(CPU, G)
    assert solver(applies=lambda g: collect([True, g.n > 8])).refusal(CPU, G) == ""


def test_a_generator_may_read_the_geometry_or_fail():
    assert allowed(lambda g, c: (g.n % (c.tile * k) == 0 for k in (1, 2))) == [8]
    with pytest.raises(SpecError, match=r"'copy': valid failed.*ZeroDivisionError"):
        allowed(lambda g, c: (g.n % k == 0 for k in (1, 0)))


def test_a_dicts_values_and_a_bare_skip_can_refuse():
    assert allowed(lambda g, c: {"fits": c.tile < 9}.values()) == allowed(lambda g, c: c.tile < 9 or wt.Skip) == [8]


def test_a_skip_among_them_gives_its_reason():
    assert solver(applies=lambda g: [True, False, wt.Skip("too short")]).refusal(CPU, G) == "too short"


@pytest.mark.parametrize("wrap", [lambda one: one, lambda one: [True, one]])
def test_text_gives_one_warning(wrap):
    with pytest.warns(SpecWarning, match=r"'copy': `valid` returned text.*wt\.Skip") as caught:
        assert allowed(lambda g, c: wrap(c.tile == 8 or f"{c.tile} does not divide n")) == [8, 48, 128]
    assert len(caught) == 1
