"""Recorded by `warptune record`, which only ever adds lines here.

Delete a line to leave its kernel out. wt.recorded also takes rtol=, atol=, valid=lambda g, c: ... and reference=.
"""

from pathlib import Path

import warptune as wt

kernels = Path(__file__).parent / "kernels"

double = wt.recorded(kernels / "double")
