"""A Devito operator for the acoustic wave equation, and a way to call it that costs only microseconds."""

import functools

import numpy as np

DT = 1.0  # and the grid's spacing is 1
# u keeps three time levels, so after three steps they are back in their places and the next call goes on from there.
STEPS = 3


class Propagator:
    def __init__(self, shape, order):
        # Here and not at the top, since it takes seconds, and only the process that runs the operator needs it.
        import devito

        grid = devito.Grid(shape, extent=[size - 1 for size in shape], dtype=np.float32)
        u = devito.TimeFunction(name="u", grid=grid, space_order=order, time_order=2)
        m = devito.Function(name="m", grid=grid, space_order=0)
        step = devito.Eq(u.forward, devito.solve(m * u.dt2 - u.laplace, u.forward))
        self.operator = devito.Operator([step], subs=grid.spacing_map, language="openmp")
        self._u = self._m = self._arguments = None

    def arguments(self, u, m, **options):
        """What `operator.apply` works out at every call, in Python. `u` is a NumPy array with its halo."""
        return self.operator.arguments(u=u, m=m, dt=DT, time_m=1, time_M=STEPS, **options)

    def run(self, u, m, block_sizes):
        """The first call compiles, and the first with these arrays prepares them. warptune times neither."""
        if u is not self._u or m is not self._m:
            self._u, self._m, self._arguments = u, m, self.arguments(u, m)
        values = {**self._arguments, **block_sizes}
        self.operator.cfunction(*[values[parameter.name] for parameter in self.operator.parameters])


@functools.lru_cache(maxsize=4)  # each keeps its arrays alive
def propagator(shape, order):
    return Propagator(shape, order)
