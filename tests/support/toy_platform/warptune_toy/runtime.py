import os
from dataclasses import replace

import warptune as wt
from warptune.tasks.builder.compile import Compiler
from warptune.tasks.core.devices import devices_of
from warptune.tasks.doctor import examine
from warptune.tasks.platforms.cpu import c
from warptune.tasks.platforms.cpu.backend import CpuBackend


class Toy(wt.C):
    """C, in which TOY_ARCH is the device's generation."""

    kind = "toy"


class ToyBackend(CpuBackend):
    def __init__(self, operations, solvers, scratch, neighbours, former_bytes):
        super().__init__(scratch, neighbours)
        (self.device,), self.slot = devices_of("toy"), f"toy {os.environ['TOY_VISIBLE_DEVICES']}"


def compile_job(job, root):
    return c.compile_job(replace(job, macros=(*job.macros, ("TOY_ARCH", job.target.removeprefix("toy")))), root)


def check():
    return [examine("toys", lambda: f"{len(devices_of('toy'))} found")]


COMPILER = Compiler(toolchain=lambda: "toycc 1", compile_job=compile_job)
