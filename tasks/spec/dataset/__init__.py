"""Datasets: a geometry's arguments for one seed, with the expected results."""

from warptune.tasks.spec.dataset.base import RECHECK_SEED, SEARCH_SEED, Dataset, Witness
from warptune.tasks.spec.dataset.making import make_dataset

__all__ = ["RECHECK_SEED", "SEARCH_SEED", "Dataset", "Witness", "make_dataset"]
