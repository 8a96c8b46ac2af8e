"""Listed configs, and values that are None or tuples, from the spec to the search and back from the perf-db."""

import dataclasses
import random

import numpy as np
import pytest

import warptune as wt
from support.planned import CARD, Tuning, solver
from warptune.orchestrator.search.guided.features import ConfigEncoder
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.publish.gate import prepare
from warptune.storage.queries.selection import select
from warptune.storage.shapes.configs import parse_config, value_named
from warptune.tasks.core.errors import OptionError, SpecError
from warptune.tasks.core.values import as_key, as_text, from_key
from warptune.tasks.spec.space import space_of

VALUES = [None, 0, 2, 8, 0.5, True, "a", (1, 2), (4, 4), (), (None, ("b",))]


def scattered(count, seed=0):
    """Configs over 30 parameters, whose product passes 64 bits. Each lacks some keys."""
    rng = random.Random(seed)
    return [
        {"id": number} | {f"p{n}": rng.choice(VALUES) for n in range(30) if rng.random() < 0.8}
        for number in range(count)
    ]


def listing(configs, **others):
    return solver(params={}, configs=configs, **others)


def by_id(n, job):
    return 100.0 + abs(job.config["id"] - 17)


def test_a_listed_space_has_its_configs_and_no_other():
    configs = scattered(40)
    space = space_of(listing([*configs, configs[3]]))
    assert space.count == 40
    assert [as_key(space.config(index)) for index in space.indices()] == list(map(as_key, configs))
    assert sorted(space.shuffled("seed")) == sorted(space.index_of_key(as_key(config)) for config in configs)
    assert space.index(configs[0] | {"id": 1}) is None
    assert space.index(configs[0] | {"other": 1}) is None


@pytest.mark.parametrize("strategy", ["exhaustive", "random"])
def test_every_strategy_tries_only_listed_configs(strategy):
    configs = scattered(30)
    offered = [listing(configs, valid=lambda g, c: c.id != g.n)]
    run = Tuning(offered, sizes=(0, 1), time_us=by_id, strategy=strategy, budget=30)
    assert {trial.config for trial in run.trials} == set(map(as_key, configs))
    assert len(run.trials) == 58
    assert run.best_us == [100, 100]


def test_the_guided_search_stays_among_listed_configs():
    configs = [config for config in scattered(90) for config in (config, config | {"id": config["id"] + 100})]
    run = Tuning([listing(configs)], sizes=(1, 2), time_us=by_id, budget=20)
    assert len(run.trials) == 40
    assert {trial.config for trial in run.trials} <= set(map(as_key, configs))


def test_a_config_that_is_added_is_tried_and_one_that_is_removed_cannot_win(tmp_path):
    configs = [{"id": 1, "t": (1, 2)}, {"id": 17, "t": None}, {"id": 1, "t": None}, {"id": 17, "t": (1, 2)}]
    assert Tuning([listing(configs[:2])], db=tmp_path, time_us=by_id).best_us == [100]
    assert not Tuning([listing(configs[:2])], db=tmp_path, time_us=by_id).trials
    added = Tuning([listing(configs[:3])], db=tmp_path, time_us=by_id)
    assert [from_key(trial.config) for trial in added.trials] == [configs[2]]
    removed = Tuning([listing([configs[0], configs[2], {"id": 16}])], db=tmp_path, time_us=by_id)
    assert removed.best_us == [101]


def test_a_config_that_is_removed_is_no_longer_predicted(tmp_path):
    def predicted(configs, sizes):
        Tuning([listing(configs)], sizes, db=tmp_path / "db", time_us=by_id)
        prepare(PerfDb.open(tmp_path / "db"), tmp_path / "tuned.json", force=True).write()
        return wt.load(tmp_path / "tuned.json", device=CARD.id).select("op", n=2)

    assert predicted([{"id": 1}, {"id": 16}, {"id": 17}], (1, 3)).config == {"id": 17}
    answer = predicted([{"id": 1}, {"id": 16}], (5,))
    assert answer.match == "predicted" and {one.config["id"] for one in answer.ranking} == {1, 16}


def test_a_config_that_is_removed_leaves_the_entries_that_are_not_tuned_again(tmp_path):
    Tuning([listing([{"id": 1}, {"id": 16}, {"id": 17}])], (1,), db=tmp_path, time_us=by_id)
    Tuning([listing([{"id": 1}, {"id": 16}])], (5,), db=tmp_path, time_us=by_id)
    entries = select(PerfDb.open(tmp_path))
    assert [(entry.config, entry.confirmed) for entry in entries] == [({"id": 16}, False), ({"id": 16}, True)]
    Tuning([listing([{"id": 1}, {"id": 16}, {"id": 17}])], (5,), db=tmp_path, time_us=by_id)
    assert [entry.config for entry in select(PerfDb.open(tmp_path))] == [{"id": 17}] * 2


def test_the_default_is_the_first_config_that_fits():
    configs = [{"a": 1, "b": 2}, {"a": 2, "b": 3}, {"a": 2}, {"a": 3, "b": [1, np.int32(2)]}]
    defaults = [listing(configs, default=given).default for given in ({}, {"b": 3}, {"a": 2}, {"b": [1, 2]})]
    assert defaults == [*configs[:3], {"a": 3, "b": (1, 2)}]
    assert dataclasses.replace(listing(configs), name="other").default == configs[0]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"configs": []}, "configs must be a list of dicts"),
        ({"configs": {"a": [1, 2]}}, "configs must be a list of dicts"),
        ({"configs": [{"a": 1}, 7]}, "not 7"),
        ({"configs": [{"a": 1}], "params": {"b": [1]}}, "both params and configs"),
        ({"configs": [{"a b": 1}]}, "letters, digits"),
        ({"configs": [{"a": (1, {})}]}, "parameter a: {} is not"),
        ({"configs": [{"a": 1, "b": 1}, {"a": 2, "b": 2}], "default": {"a": 1, "b": 2}}, "none of the configs"),
        ({"params": {"a": [(1, None)]}}, "macro a: None inside a tuple"),
        ({"params": {"a": [(1, 2)], "a_1": [1]}}, "a_1 is a parameter"),
        ({"params": {"a": [(1, "2 // 3")]}}, "cannot be a macro"),
    ],
)
def test_bad_configs_are_refused(keywords, message):
    with pytest.raises(SpecError, match=message):
        wt.C(name="s", source="s.c", entry="k", **keywords)


def test_none_defines_no_macro_and_a_tuple_defines_its_items():
    macros = wt.C(name="s", source="s.c", entry="k").macros({"a": None, "t": (True, (2, "x"))})
    assert dict(macros) == {"t": "1,{2,x}", "t_0": "1", "t_1": "2,x", "t_1_0": "2", "t_1_1": "x"}


@pytest.mark.parametrize("values", [[(8, 1), (16, 1), (64, 1)], [32, 64, 128, None]])
def test_the_model_sees_the_order_of_numbers_among_tuples_and_none(values):
    rows = ConfigEncoder([values]).features(np.arange(len(values))[:, None])
    assert np.linalg.norm(rows[0] - rows[1]) < np.linalg.norm(rows[0] - rows[2])
    assert len({tuple(row) for row in rows}) == len(values)


def test_any_value_can_be_named_on_the_command_line():
    printed = [*VALUES, "fmaf(2,x[i],0)", "a == b", "std::pair<int, int>", "f(a, b=2)", '"x,y=z"', "", (1,)]
    values, rng = [*printed, "none", "2", "a,b=c", "(", " a "], random.Random(0)
    for _ in range(300):
        config = {name: rng.choice(printed) for name in "abc"}
        written = {name: rng.choice(values) for name in "abc"}
        for text, meant in (as_text(config), config), (", ".join(f"{n}={v!r}" for n, v in written.items()), written):
            assert repr({name: value_named(name, one, values) for name, one in parse_config(text).items()}) == repr(
                meant
            )


@pytest.mark.parametrize(("text", "message"), [("tile", "is not name=value"), ("a=1 a=2", "given twice")])
def test_a_bad_config_text_is_refused(text, message):
    with pytest.raises(OptionError, match=message):
        parse_config(text)
