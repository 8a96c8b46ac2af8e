"""What a settled `perf_dispatch` adds to a call, beside plain Python calls. Status 1 if the target is missed.

    python benchmarks/dispatch.py

The added time includes the `geometry` and `compatible` functions. The target is under 1 microsecond or 10 plain calls.
"""

import sys
import timeit

import warptune as wt

CALLS, ROUNDS = 2000, 300
CASES = {
    "a number as the geometry": {"geometry": lambda m, n: m},
    "a tuple": {"geometry": lambda m, n: (m, n)},
    "a dict": {"geometry": lambda m, n: {"m": m, "n": n}},
    "a dict, with compatible": {"geometry": lambda m, n: {"m": m, "n": n}, "compatible": lambda m, n: m > 0},
    "a dict, with explore_every": {"geometry": lambda m, n: {"m": m, "n": n}, "explore_every": 10**9},
    "a dict, with explore_seconds": {"geometry": lambda m, n: {"m": m, "n": n}, "explore_seconds": 3600},
}


def plain(m, n):
    return m


def settled(compatible=None, **options):
    dispatched = wt.perf_dispatch(**options)(plain)
    for name in ("first", "second", "third"):
        dispatched.register(plain, name=name, compatible=compatible)
    for m in range(1, 1001):
        for _ in range(20):
            dispatched(m, 64)
    assert len(dispatched.results()) == 1000
    return dispatched


def main():
    functions = {"plain": plain} | {name: settled(**options) for name, options in CASES.items()}
    timers = {name: timeit.Timer("f(500, 64)", globals={"f": function}) for name, function in functions.items()}
    timers["loop"] = timeit.Timer()
    # In turns, and the least of many short rounds, since other work on the machine only ever adds time.
    rounds = [{name: timer.timeit(CALLS) for name, timer in timers.items()} for _ in range(ROUNDS)]
    best_ns = {name: 1e9 * min(times[name] for times in rounds) / CALLS for name in timers}
    call_ns = best_ns["plain"] - best_ns["loop"]
    print(f"A plain call takes {call_ns:.0f} ns. With 3 implementations and 1,000 geometries, dispatch adds:")
    added_ns = {name: best_ns[name] - best_ns["plain"] for name in CASES}
    for name, ns in added_ns.items():
        print(f"  {name:30} {ns:5.0f} ns = {ns / call_ns:4.1f} plain calls")
    return int(max(added_ns.values()) >= max(1000, 10 * call_ns))


if __name__ == "__main__":
    sys.exit(main())
