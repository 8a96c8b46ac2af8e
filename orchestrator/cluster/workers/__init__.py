"""The actors that are no ranks, and their jobs: binaries, datasets and fitted models."""
