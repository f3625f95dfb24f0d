"""Stock clang: finding it, answering its inliner, and measuring what it writes.

The compiler launcher imports the channel on every compile. So nothing here imports numpy, and
these names are imported on first use.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["ToolError", "Toolchain", "find_toolchain", "object_size", "wheel_dir"]

if TYPE_CHECKING:
    from mlcompopt.llvm.elf import object_size
    from mlcompopt.llvm.process import ToolError
    from mlcompopt.llvm.toolchain import Toolchain, find_toolchain
    from mlcompopt.llvm.wheel import wheel_dir
else:
    _HOMES = {
        "ToolError": "process",
        "Toolchain": "toolchain",
        "find_toolchain": "toolchain",
        "object_size": "elf",
        "wheel_dir": "wheel",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
