"""The size of a set of objects once linked."""

import os
from collections.abc import Sequence
from pathlib import Path

from mlcompopt.toolchains.elf import object_size
from mlcompopt.toolchains.llvm.wheel import wheel_linker
from mlcompopt.toolchains.process import Spawner, ToolError, run_tool, spawn

# A final link, since only that merges template copies and strings as a real program's link does.
# A corpus need not be a whole program, so missing and repeated symbols are let through.
_FLAGS = (
    *("-e", "0"),
    "--noinhibit-exec",
    "--unresolved-symbols=ignore-all",
    "--allow-multiple-definition",
    "--no-dependent-libraries",
    "--strip-debug",
    "--threads=1",
)


def linked_size(objects: Sequence[Path], folder: Path, spawner: Spawner = spawn) -> int:
    """Links `objects` in the scratch `folder`. Their order can move the size by a few bytes."""
    if not objects:
        return 0
    # Told to press on, lld would leave out the objects for another target than the first.
    if len({_target(path) for path in objects}) > 1:
        raise ToolError("The modules are for several targets. Make a corpus for each target.")
    # Numbered links spare the response file from quoting users' paths.
    names = [f"{number}.o" for number in range(len(objects))]
    for name, path in zip(names, objects, strict=True):
        os.symlink(path.absolute(), folder / name)
    (folder / "objects").write_text("\n".join(names))
    run_tool([*wheel_linker(), *_FLAGS, "@objects", "-o", "linked"], folder, spawner)
    return object_size((folder / "linked").read_bytes())


def _target(path: Path) -> bytes:
    """An ELF file's word size, byte order and machine."""
    with path.open("rb") as file:
        header = file.read(20)
    return header[4:6] + header[18:]
