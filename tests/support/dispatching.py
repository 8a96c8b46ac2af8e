"""A dispatcher whose implementations take known times, by a clock that each thread has to itself."""

import threading

import warptune as wt


class Clock(threading.local):
    now = 0.0
    readings = 0

    def __call__(self):
        self.readings += 1
        return self.now


class Race:
    """`costs` are in microseconds: numbers, or functions of the argument."""

    def __init__(self, costs, compatible=None, geometry=lambda n: {"n": n}, **options):
        self.costs, self.clock, self.calls = {}, Clock(), []

        @wt.perf_dispatch(geometry=geometry, clock=self.clock, **{"name": "race"} | options)
        def run(n): ...

        self.run = run
        for name, cost in costs.items():
            self.add(name, cost, (compatible or {}).get(name))

    def add(self, name, cost, compatible=None):
        self.costs[name] = cost

        @self.run.register(name=name, compatible=compatible)
        def implementation(n):
            self.calls.append(name)
            cost = self.costs[name]
            spent = cost(n) if callable(cost) else cost
            self.clock.now += spent / 1e6
            return name

    def repeat(self, count, n=1):
        return [self.run(n) for _ in range(count)]

    def settled(self, n=1):
        """The implementations that are called after plenty of exploring, which must be over."""
        self.repeat(40, n)
        readings, called = self.clock.readings, set(self.repeat(10, n))
        assert self.clock.readings == readings
        return called
