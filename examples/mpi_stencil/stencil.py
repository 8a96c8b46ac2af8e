"""Smooths a periodic grid, divided among MPI ranks that exchange halos. It knows nothing of warptune but its files."""

import argparse
import itertools
import contextlib
import fcntl
import json
import os
from time import perf_counter

import numpy as np
from mpi4py import MPI


def exchange_halos(u, ranks):
    for axis, lines in enumerate((u, u.T)):
        before, after = ranks.Shift(axis, 1)
        for edge, halo, to, source in ((1, -1, before, after), (-2, 0, after, before)):
            line = lines[edge].copy()
            ranks.Sendrecv_replace(line, dest=to, source=source)
            lines[halo] = line


def smooth(u, into, block):
    rows, columns = u.shape[0] - 1, u.shape[1] - 1
    for top, left in itertools.product(range(1, rows, block[0]), range(1, columns, block[1])):
        window = np.s_[top - 1 : top + block[0] + 1, left - 1 : left + block[1] + 1]
        a = u[window]
        into[window][1:-1, 1:-1] = 0.2 * (a[1:-1, 1:-1] + a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:])


def main():
    parser = argparse.ArgumentParser()
    for name in ("--n", "--steps", "--rank-rows"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--block", type=int, nargs=2, required=True)
    options = parser.parse_args()

    n, layout = options.n, (options.rank_rows, MPI.COMM_WORLD.size // options.rank_rows)
    ranks = MPI.COMM_WORLD.Create_cart(layout, periods=(True, True))
    mine = tuple(slice(n * at // parts, n * (at + 1) // parts) for at, parts in zip(ranks.coords, layout, strict=True))
    part = np.memmap("grid.bin", np.float32, "r", shape=(n, n))[mine]
    u, spare = np.pad(part, 1), np.pad(part, 1)

    halo_s = compute_s = 0.0
    ranks.Barrier()
    for _ in range(options.steps):
        started = perf_counter()
        exchange_halos(u, ranks)
        exchanged = perf_counter()
        smooth(u, spare, options.block)
        u, spare = spare, u
        halo_s += exchanged - started
        compute_s += perf_counter() - exchanged

    with open("out.bin", "r+b") as out:  # in place, since the other ranks write their parts too
        with contextlib.suppress(OSError):  # without a lock, NFS clients overwrite each other's parts of a page
            fcntl.lockf(out, fcntl.LOCK_EX)
        for row, values in enumerate(u[1:-1, 1:-1], mine[0].start):
            os.pwrite(out.fileno(), values.tobytes(), values.itemsize * (row * n + mine[1].start))

    points = options.steps * part.size
    work = {"flops": 5 * points, "bytes": 8 * points, "points": points, "shape": part.shape}
    with open(os.environ["WARPTUNE_SECTIONS"], "w") as report:
        print(json.dumps({"name": "compute", "seconds": compute_s, **work}), file=report)
        print(json.dumps({"name": "halo", "seconds": halo_s}), file=report)


if __name__ == "__main__":
    main()
