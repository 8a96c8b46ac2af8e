import collections
import dataclasses
import enum
import inspect
import os
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import warptune as wt
from support.dispatching import Clock, Race


def test_each_geometry_gets_its_own_winner():
    race = Race({"small": lambda n: n, "large": lambda n: 50 + n / 10})
    assert (race.settled(10), race.settled(1000)) == ({"small"}, {"large"})
    assert [(one.geometry, one.winner) for one in race.run.results()] == [({"n": 10}, "small"), ({"n": 1000}, "large")]


def test_in_place_implementations_run_once_a_call():
    @wt.perf_dispatch(geometry=lambda x: x.shape, explore_every=7)
    def increment(x): ...

    @increment.register
    def whole(x):
        x += 1

    @increment.register()
    def by_element(x):
        for i in range(len(x)):
            x[i] += 1

    x = np.zeros(5)
    for _ in range(100):
        increment(x)
    assert x.tolist() == [100] * 5
    assert set(increment.results()[0].samples_us) == {"whole", "by_element"}


def test_faster_incompatible_one_is_never_called():
    race = Race({"slow": 9, "even": 1, "middle": 5}, {"even": lambda n: n % 2 == 0}, explore_every=20)
    assert "even" not in race.repeat(200, 3)
    assert race.run.results()[0].winner == "middle"


@pytest.mark.parametrize("first", [1, 2])
def test_compatible_may_depend_on_more_than_the_geometry(first):
    race = Race({"slow": 9, "even": 1, "middle": 5}, {"even": lambda n: n % 2 == 0}, geometry=lambda n: "all")
    race.settled(first)
    assert [race.settled(n) for n in (2, 1, 2)] == [{"even"}, {"middle"}, {"even"}]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.one_of(st.integers(1, 15), st.sampled_from(["freeze", "thaw"])), max_size=120),
    st.sampled_from([{}, {"explore_every": 3}, {"epsilon": 0.4}, {"max_geometries": 1}]),
)
def test_any_calls_run_exactly_one_compatible_implementation(steps, options):
    bits = {"a": 1, "b": 2, "c": 4, "d": 8}
    compatible = {name: lambda n, bit=bit: n & bit for name, bit in bits.items()}
    race = Race(bits, compatible, geometry=lambda n: n % 3 == 0, samples=2, **options)
    for step in steps * 3:
        if isinstance(step, str):
            race.run.freeze(step == "freeze")
        else:
            race.calls.clear()
            name = race.run(step)
            assert race.calls == [name] and bits[name] & step


def test_none_compatible_is_an_error():
    race = Race({})
    with pytest.raises(wt.WarptuneError, match="Register one"):
        race.run(3)
    race.add("even", 1, lambda n: n % 2 == 0)
    with pytest.raises(wt.WarptuneError, match=r"race has no implementation compatible with n=3\. Widen one of even"):
        race.run(3)


def test_single_one_is_never_timed():
    race = Race({"only": 5, "never": 1}, {"never": lambda n: False}, explore_every=2)
    assert (set(race.repeat(30)), race.clock.readings, race.run.results()) == ({"only"}, 0, [])


def test_neither_a_warm_up_nor_an_outlier_decides():
    compiling = iter([1e6, 1, 1e5, 1, 1, 1])
    race = Race({"steady": 2, "jit": lambda n: next(compiling, 1)})
    assert race.settled() == {"jit"}
    assert race.run.results()[0].samples_us["jit"] == pytest.approx((1, 1e5, 1, 1, 1), rel=1e-3)


@pytest.mark.parametrize("option", [{"explore_every": 50}, {"explore_seconds": 1e-3}, {"epsilon": 0.1}])
def test_winner_that_turns_slow_is_replaced(option):
    race = Race({"a": 10, "b": 20}, **option)
    assert race.repeat(400).count("a") > 320
    race.costs["a"] = 30
    race.repeat(300)
    assert race.repeat(400).count("b") > 320


def test_exploring_comes_as_often_as_asked():
    race = Race({"a": 1, "b": 2}, explore_every=30)
    assert race.repeat(12 + 30 + 10 + 30) == ["a", "b"] * 6 + ["a"] * 30 + ["a", "b"] * 5 + ["a"] * 30
    assert Race({"a": 1, "b": 2}, epsilon=0.1).repeat(8000).count("b") == pytest.approx(400, rel=0.2)


def test_frozen_keeps_the_winner_and_times_nothing():
    race = Race({"first": 2, "second": 1}, explore_every=5)
    race.repeat(12)
    race.run.freeze()
    race.costs["second"] = 9
    assert (race.settled(1), race.settled(2)) == ({"second"}, {"first"})
    race.run.freeze(False)
    race.repeat(40)
    assert race.run.results()[0].winner == "first"


@pytest.mark.parametrize("value", ["slow", "other=x, race = slow", "fast,race=slow"])
def test_environment_forces_one_where_it_is_compatible(monkeypatch, value):
    monkeypatch.setenv("WARPTUNE_DISPATCH", value)
    race = Race({"middle": 5, "fast": 1, "slow": 9}, {"slow": lambda n: n > 0}, geometry=lambda n: 0)
    assert (set(race.repeat(20)), race.clock.readings) == ({"slow"}, 0)
    assert (race.settled(0), race.settled(1)) == ({"fast"}, {"slow"})


def test_environment_freezes_and_names_a_misspelling(monkeypatch):
    monkeypatch.setenv("WARPTUNE_DISPATCH_FREEZE", "1")
    assert set(Race({"slow": 9, "fast": 1}).repeat(30)) == {"slow"}
    monkeypatch.setenv("WARPTUNE_DISPATCH", "race=fats")
    with pytest.raises(wt.WarptuneError, match="Did you mean 'fast'"):
        Race({"fast": 1}).run(1)


def test_exceptions_propagate_and_one_that_keeps_raising_is_given_up():
    race = Race({"broken": lambda n: {}["key"], "sound": 5})
    raised = 0
    for _ in range(40):
        try:
            race.run(1)
        except KeyError as error:
            raised += error.__context__ is None
    assert (len(race.calls), raised, race.settled()) == (40, 6, {"sound"})


def test_bad_input_counts_against_nobody():
    race = Race({"slow": lambda n: 9 / n, "fast": lambda n: 1 / n}, geometry=lambda n: 0)
    for _ in range(31):
        with pytest.raises(ZeroDivisionError):
            race.run(0)
    assert race.settled() == {"fast"}


def test_registering_after_first_use():
    race = Race({"first": 5})
    race.settled()
    for name, cost in {"second": 3, "third": 1}.items():
        race.add(name, cost)
        assert race.settled() == {name}


def test_exploring_inside_a_call_is_not_held_against_it():
    inner = Race({"awful": 1000, "good": 1})
    outer = wt.perf_dispatch(geometry=lambda: 0, name="outer", clock=inner.clock)(lambda: None)
    outer.register(lambda: inner.repeat(2) and "nested", name="nested")
    outer.register(lambda: setattr(inner.clock, "now", inner.clock.now + 50e-6), name="flat")
    assert [outer() for _ in range(60)][-1] == "nested"


def test_recursion():
    @wt.perf_dispatch(geometry=lambda items: len(items) > 8)
    def total(items): ...

    total.register(lambda items: sum(items), name="flat")
    total.register(lambda items: items[0] + total(items[1:]), name="recursive", compatible=len)
    assert {total(range(30)) for _ in range(80)} == {435}
    assert {"key": True} in [one.geometry for one in total.results()]


def test_methods_keywords_and_defaults():
    class Scaler:
        factor = 3

        @wt.perf_dispatch(geometry=lambda self, x, offset, *rest, power, **more: (offset, power))
        def apply(self, dict, /, offset=10, *rest, power=1, **more):
            """Scales."""

        @apply.register
        def one(self, dict, /, offset, *rest, power, **more):
            return (self.factor * dict + offset) ** power, rest, more

        apply.register(one, name="two", compatible=lambda *_, power, **__: power == 1)

    for _ in range(20):
        assert Scaler().apply(2) == (16, (), {})
        assert Scaler().apply(2, power=2, offset=0, given=1) == (36, (), {"given": 1})
        assert Scaler().apply(2, 1, "more") == (7, ("more",), {})
    assert (Scaler.apply.__doc__, str(inspect.signature(Scaler().apply))[:19]) == ("Scales.", "(dict, /, offset=10")
    assert {one.operation for one in Scaler.apply.results()} == {"Scaler.apply"}


async def asynchronous(x, k=1): ...


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: 0, {}, r"takes \(x\), but the prototype takes \(x, k=1\)"),
        (lambda y, k=1: 0, {}, "Make them the same"),
        (lambda x, *, k=1: 0, {}, "Make them the same"),
        (lambda x, k=2: 0, {}, "Make them the same"),
        (lambda x, k: 0, {"compatible": lambda x: True}, "compatible must be a function that takes"),
        (lambda x, k: 0, {"compatible": True}, "compatible must be a function that takes"),
        (lambda x, k: 0, {"name": None}, "'<lambda>' cannot be a name"),
        (lambda x, k: 0, {"name": "taken"}, "already has an implementation 'taken'"),
        (asynchronous, {}, "async"),
    ],
)
def test_bad_registration(function, options, message):
    prototype = wt.perf_dispatch(geometry=lambda x, k: k, name="p")(lambda x, k=1: None)
    prototype.register(lambda x, k: 0, name="taken")
    with pytest.raises(wt.WarptuneError, match=message):
        prototype.register(function, **{"name": "new"} | options)


@pytest.mark.parametrize(
    "option", [{"samples": 0}, {"epsilon": 1}, {"explore_seconds": "1m"}, {"timer": "gpu"}, {"geometry": lambda: 0}]
)
def test_bad_option(option):
    with pytest.raises(wt.WarptuneError, match=f"{next(iter(option))} must be"):
        Race({}, **option)


@pytest.mark.parametrize(
    ("make", "geometry"),
    [
        (lambda: [3, [4, None]], {"key": "(3, (4, None))"}),
        (lambda: {"shape": [2, 3], "dtype": np.dtype("f4")}, {"shape": "(2, 3)", "dtype": "float32"}),
        (lambda: {"n": np.int64(4), "kind": np.float32}, {"n": 4, "kind": "float32"}),
        (lambda: float("nan"), {"key": "nan"}),
        (lambda: {2: "b", 1: {"a"}}, {"key": "{(1, {a}), (2, b)}"}),
        (lambda: collections.namedtuple("G", "m big")(1, 2**70), {"m": 1, "big": str(2**70)}),
        (lambda: dataclasses.make_dataclass("G", ["mode"])(enum.Enum("Mode", "FAST").FAST), {"mode": "FAST"}),
    ],
)
def test_odd_geometries_settle(make, geometry):
    race = Race({"slow": 2, "fast": 1}, geometry=lambda n: make())
    assert race.settled() == {"fast"}
    assert [one.geometry for one in race.run.results()] == [geometry]


def test_geometry_with_no_stable_name_is_refused():
    endless = []
    endless.append(endless)
    for geometry, message in [(object(), "address"), (np.ones(3), "an array"), (endless, "deep"), ("x" * 9999, "long")]:
        with pytest.raises(wt.WarptuneError, match=message):
            Race({"a": 1}, geometry=lambda n: n).run(geometry)


@pytest.mark.parametrize("compatible", [{}, {"fast": lambda n: n == -1}])
def test_endless_geometries_take_bounded_memory_and_spare_what_was_learnt(compatible):
    race = Race({"slow": 2, "fast": 1}, compatible, max_geometries=40)
    race.settled(-1)
    tracemalloc.start()
    sizes = []
    for start in (1000, 2000):
        for n in range(start, start + 1000):
            race.run(n)
        race.calls.clear()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 50_000
    assert set(race.repeat(12, -1)) == {"fast"}


@pytest.mark.parametrize("options", [{}, {"explore_every": 30}, {"epsilon": 0.2}, {"max_geometries": 3}])
def test_many_threads(options):
    race = Race({"slow": 9, "even": 1, "middle": 5}, {"even": lambda n: n % 2 == 0}, **options)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(16) as pool:
            answers = list(pool.map(lambda _: [(n % 4, race.run(n % 4)) for n in range(200)], range(16)))
    finally:
        sys.setswitchinterval(interval)
    assert collections.Counter(name for answer in answers for _, name in answer) == collections.Counter(race.calls)
    assert not any(n % 2 and name == "even" for answer in answers for n, name in answer)
    for n in range(4):
        race.repeat(40, n)
        assert {one.geometry["n"]: one.winner for one in race.run.results()}[n] == ("middle" if n % 2 else "even")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_child_settles_though_a_thread_was_being_timed_at_the_fork():
    entered, release = threading.Event(), threading.Event()

    def held(n):
        if n:
            entered.set()
            release.wait()
        return 1

    race = Race({"held": held, "other": 2}, geometry=lambda n: 0, samples=1)
    thread = threading.Thread(target=race.run, args=[1])
    thread.start()
    entered.wait()
    if (child := os.fork()) == 0:
        status = 1
        try:
            status = ThreadPoolExecutor(1).submit(race.settled, 0).result(60) != {"held"}
        finally:
            os._exit(status)
    release.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_clock_that_never_moves():
    run = wt.perf_dispatch(geometry=lambda: None, name="still", clock=Clock())(lambda: None)
    for name in "ab":
        run.register(lambda: 0, name=name)
    assert [run() for _ in range(20)] == [0] * 20
    assert min(run.results()[0].samples_us["a"]) > 0
