"""Runs a command on stub GPUs. `Settings` explains the options."""

import argparse
import dataclasses
import os
import signal
import subprocess
import sys
import tempfile

from support.stub_gpu import CACHE, Settings, environment

parser = argparse.ArgumentParser(prog="run", description=__doc__)
for field in dataclasses.fields(Settings):
    kind = {"action": "store_true"} if field.type is bool else {"type": field.type, "default": field.default}
    parser.add_argument("--" + field.name.replace("_", "-"), **kind)
parser.add_argument("command", nargs=argparse.REMAINDER)
settings = vars(parser.parse_args())
command = settings.pop("command") or parser.error("give a command")

os.environ.setdefault("WARPTUNE_CACHE_DIR", str(CACHE / "warptune"))  # the user's holds binaries of unknown sources
with tempfile.TemporaryDirectory(prefix="stub-gpu-") as folder:
    process = subprocess.Popen(command, env=os.environ | environment(folder, **settings))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to the command too
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    status = process.wait()
sys.exit(status if status >= 0 else 128 - status)
