"""previous = 2 current - previous + velocity * laplacian(current), on a grid of nx x ny x nz points.

`velocity` holds (c dt / h)^2. A call is one time step, so tuning times a few steps and never a whole simulation.
To go on, swap `previous` with `current` and call again.

The three float32 arrays have one shape, with x last. The grid lies inside a halo of order / 2 points, which is read
and keeps its values. Rows are padded, so that the grid's part of each starts on a cache line: see `shape` and `inside`.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

import warptune as wt

MARGIN = 16  # floats of a row before the grid
WIDEST_HALO = 8
REFERENCE_BLOCK = 1 << 20  # elements of one float64 temporary

# At order 16 the outermost weight is a millionth of the centre's, so on plain noise a kernel could leave it out and
# hide in the rounding. The inputs therefore have spikes, wherever x + 9 y + 10 z has one remainder modulo 91. No
# point's stencil holds two of those, so they never cancel, and the tolerance can be tight.
SPIKE, SPIKE_STEP_Y, SPIKE_STEP_Z, SPIKE_PERIOD = 1e6, 9, 10, 91
TOLERANCE = 5e-5

MOST_THREADS, MOST_BLOCKS = 1024, 65_535  # in a CUDA block; along y or z of a CUDA grid
SHALLOWEST = 16  # planes that a streaming block walks: with fewer, it would mostly be filling its queue


def radius(g: wt.Values) -> int:
    return int(g.order // 2)


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def shape(g: wt.Values) -> tuple[int, int, int]:
    return g.nz + g.order, g.ny + g.order, MARGIN + MARGIN * ceil_div(g.nx + WIDEST_HALO, MARGIN)


def inside(g: wt.Values) -> tuple[slice, slice, slice]:
    """Where the grid is in an array."""
    return slice(radius(g), radius(g) + g.nz), slice(radius(g), radius(g) + g.ny), slice(MARGIN, MARGIN + g.nx)


def arguments(g: wt.Values, rng: np.random.Generator) -> dict[str, Any]:
    def uniform(low: float, high: float) -> Any:
        values = rng.random(shape(g), np.float32)
        values *= high - low
        values += low
        return values

    current = uniform(-1, 1)
    _, y, x = np.ogrid[tuple(map(slice, shape(g)))]
    remainders, first = (x[0] + SPIKE_STEP_Y * y[0]) % SPIKE_PERIOD, rng.integers(SPIKE_PERIOD)
    for z, plane in enumerate(current):
        plane[remainders == (first - SPIKE_STEP_Z * z) % SPIKE_PERIOD] *= SPIKE
    return {
        "previous": uniform(-1, 1),
        "current": current,
        "velocity": uniform(0.08, 0.16),  # stepping is stable up to 0.179, at order 16
        **{name: np.int32(g[name]) for name in ("nx", "ny", "nz")},
        "row": np.int32(shape(g)[2]),
    }


def weights(reach: int) -> list[float]:
    """The weights of the central difference for a second derivative, from the centre outwards."""
    outer = [
        -2 * (-1) ** r * math.comb(2 * reach, reach - r) / (r * r * math.comb(2 * reach, reach))
        for r in range(1, reach + 1)
    ]
    return [-2 * sum(outer), *outer]


def reference(g: wt.Values, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Takes the step in float64, a few planes at a time. Works on NumPy and on CuPy arrays."""
    result, (planes, rows, columns) = arrays["previous"].copy(), inside(g)
    depth = ceil_div(REFERENCE_BLOCK, g.nx * g.ny)
    for z in range(planes.start, planes.stop, depth):
        part = (slice(z, min(z + depth, planes.stop)), rows, columns)
        centre = arrays["current"][part].astype(np.float64)
        laplacian = 3 * weights(radius(g))[0] * centre
        for distance, weight in enumerate(weights(radius(g))[1:], 1):
            ring = np.zeros_like(centre)
            for axis in range(3):
                ring += arrays["current"][moved(part, axis, -distance)]
                ring += arrays["current"][moved(part, axis, distance)]
            laplacian += weight * ring
        result[part] = 2 * centre - result[part] + arrays["velocity"][part] * laplacian
    return {"previous": result}


def moved(part: tuple[slice, ...], axis: int, distance: int) -> tuple[slice, ...]:
    return (*part[:axis], slice(part[axis].start + distance, part[axis].stop + distance), *part[axis + 1 :])


def work(g: wt.Values) -> wt.Work:
    points = g.nx * g.ny * g.nz
    return wt.Work(points=points, flops=(7 * radius(g) + 5) * points, bytes=16 * points)  # three reads and a write


def defines(g: wt.Values) -> dict[str, int]:
    return {"RADIUS": radius(g), "MARGIN": MARGIN}


def fits_cuda(g: wt.Values) -> bool | wt.Skip:
    if max(g.ny, g.nz) > MOST_BLOCKS:
        return wt.Skip(f"needs ny and nz of at most {MOST_BLOCKS:,}")
    return math.prod(shape(g)[1:]) < 2**31 or wt.Skip("needs planes of fewer than 2^31 points")


def pointwise_block(g: wt.Values, c: wt.Values) -> tuple[int, int, int]:
    return c.block_x or min(g.nx, MOST_THREADS), c.block_y, c.block_z


def pointwise_valid(g: wt.Values, c: wt.Values) -> bool | wt.Skip:
    if c.block_x >= g.nx or c.block_y > g.ny or c.block_z > g.nz:
        return wt.Skip("the block is larger than the grid")
    return math.prod(pointwise_block(g, c)) <= MOST_THREADS or wt.Skip(f"a block has at most {MOST_THREADS:,} threads")


def pointwise_launch(g: wt.Values, c: wt.Values) -> wt.Launch:
    block = pointwise_block(g, c)
    return wt.Launch(grid=list(map(ceil_div, (g.nx, g.ny, g.nz), block)), block=block)


def streaming_applies(g: wt.Values) -> bool | wt.Skip:
    return fits_cuda(g) if g.nx >= 32 and g.ny >= 8 else wt.Skip("needs planes of at least 32 x 8 points")


def streaming_valid(g: wt.Values, c: wt.Values, device: wt.Device) -> bool | wt.Skip:
    launch = streaming_launch(g, c)
    if c.block_x > g.nx or c.block_y > g.ny or c.block_z >= g.nz:
        return wt.Skip("the block is larger than the grid")
    if launch.block[0] > 512:
        return wt.Skip("the queues of more than 512 threads do not fit in the registers")
    is_shallow = (c.block_z or g.nz) <= SHALLOWEST
    return is_shallow or math.prod(launch.grid) >= device.units / 2 or wt.Skip("most SMs would be idle")


def streaming_launch(g: wt.Values, c: wt.Values) -> wt.Launch:
    grid = ceil_div(g.nx, c.block_x), ceil_div(g.ny, c.block_y), ceil_div(g.nz, c.block_z or g.nz)
    return wt.Launch(grid=grid, block=c.block_x // 4 * c.block_y)


def blocked_valid(g: wt.Values, c: wt.Values, device: wt.Device) -> bool | wt.Skip:
    if c.block_x >= g.nx or c.block_y >= g.ny or c.block_z >= g.nz:
        return wt.Skip("the block is larger than the grid")
    # `units` counts the whole machine. A rank may have fewer cores, so the kernel itself keeps within those.
    return c.max_threads < device.units or wt.Skip("it would not limit the threads")


# A block size of 0 leaves that axis whole. On either kind of device, the default is the unblocked loop.
stencil = wt.Operation(
    name="stencil",
    fields={
        "nx": wt.Field(int, minimum=1),
        "ny": wt.Field(int, minimum=1),
        "nz": wt.Field(int, minimum=1),
        "order": wt.Field(int, default=8, choices=(4, 8, 16)),
    },
    arguments=arguments,
    reference=reference,
    gpu_reference=reference,
    rtol=TOLERANCE,
    atol=TOLERANCE,
    work=work,
    shapes=[
        *({"nx": 256, "ny": 256, "nz": 256, "order": order} for order in (4, 8, 16)),
        {"nx": 401, "ny": 401, "nz": 94},  # the SEG/EAGE overthrust model, at half its resolution
    ],
    solvers=[
        wt.Cuda(
            name="pointwise",
            source="pointwise.cu",
            entry="stencil",
            params={"block_x": [0, 32, 64, 128], "block_y": [1, 2, 4, 8], "block_z": [1, 2, 4]},
            applies=fits_cuda,
            valid=pointwise_valid,
            defines=defines,
            launch=pointwise_launch,
        ),
        wt.Cuda(
            name="streaming",
            source="streaming.cu",
            entry="stencil",
            params={
                "block_x": [32, 64, 128],
                "block_y": [8, 16, 32],
                "block_z": [0, SHALLOWEST, 32, 64, 128, 256],
                "evict_first": [False, True],
            },
            default={"block_x": 64, "block_y": 16, "block_z": 64, "evict_first": True},
            applies=streaming_applies,
            valid=streaming_valid,
            defines=defines,
            launch=streaming_launch,
        ),
        wt.C(
            name="blocked",
            source="blocked.c",
            entry="stencil",
            params={
                "block_x": [0, 64, 256],
                "block_y": [0, 8, 16, 32, 64],
                "block_z": [0, 16],
                "max_threads": [0, 1, 2, 4, 8, 16, 32, 64],
            },
            valid=blocked_valid,
            defines=lambda g: {**defines(g), "ROW": shape(g)[2], "PLANE": shape(g)[1] * shape(g)[2]},
        ),
    ],
)
