import os

from warptune.tasks.core.platform import Lazy, Platform

CARDS = {"0": ("Toy Small", "toy1", 4), "1": ("Toy Large", "toy2", 16)}


class ToyPlatform(Platform):
    name, noun, product, unit = "toy", "a toy", "toy", "tiles"
    visibility_variable, arrays = "TOY_VISIBLE_DEVICES", "numpy"
    arch_pattern, typical_arch = r"toy\d", "toy1"

    compiler = Lazy("warptune_toy.runtime:COMPILER")
    open_backend = Lazy("warptune_toy.runtime:ToyBackend")
    check = Lazy("warptune_toy.runtime:check")
    binding = Lazy("warptune.tasks.platforms.cpu.binding")

    def discover(self, may_initialise=True):
        return [CARDS[slot] for slot in os.environ.get(self.visibility_variable, "0,1").split(",") if slot in CARDS]
