"""Stock clang: finding it, answering its inliner, and measuring what it writes.

Nothing here imports numpy, so that a compiler launcher can start clang first.
"""

from mlcompopt.llvm.elf import object_size
from mlcompopt.llvm.process import ToolError
from mlcompopt.llvm.toolchain import Toolchain, find_toolchain, wheel_dir

__all__ = ["ToolError", "Toolchain", "find_toolchain", "object_size", "wheel_dir"]
