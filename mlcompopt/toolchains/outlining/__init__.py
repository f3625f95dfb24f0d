"""A machine outliner for the assembly that GCC writes for Thumb-2, Thumb-1 and RV32.

This package uses only the standard library and relative imports, so that a copy of its folder
works anywhere and under any name: `python3 -I -S FOLDER SETTINGS.json FILE.s`.

`reader` turns a file into a `model.Program`, `rewriter` runs the passes over that, and `writer`
turns it back into text.
"""

from .rewriter import outline
from .settings import PASSES, Settings
from .survey import shared_sequences

__all__ = ["PASSES", "Settings", "outline", "shared_sequences"]
