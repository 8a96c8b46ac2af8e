"""How to add one of warptune's optional extras to the environment that is running."""

import importlib.util
import shlex
import shutil
import sys
from pathlib import Path


def install_hint(extras: str) -> str:
    """It names this Python: another one lacks warptune, so its pip would fetch a package of that name."""
    package = f"warptune[{extras}]"
    if importlib.util.find_spec("pip"):
        words = [sys.executable, "-m", "pip", "install", package]
    else:  # as in the environments that uv makes
        own_uv = Path(sys.prefix).parent / ".tools/bin/uv"  # where scripts/run puts it
        uv = str(own_uv) if own_uv.is_file() and not shutil.which("uv") else "uv"
        words = [uv, "pip", "install", package, "--python", sys.executable]
    return f"To install it, run: {shlex.join(words)}"
