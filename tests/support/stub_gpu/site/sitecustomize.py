"""Prepares each Python process that has this folder on its path for the stub GPUs."""

from support.stub_gpu import hooks

hooks.install()
