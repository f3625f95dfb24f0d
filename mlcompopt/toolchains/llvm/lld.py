"""A real program's link, replayed by lld in a scratch folder with some of its objects replaced."""

import functools
import os
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.base.words import response_file_bytes
from mlcompopt.toolchains.archive import Member, archive_of, read_archive
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.process import ToolError
from mlcompopt.toolchains.tuning import Kind

OUTPUT = ".program"
_OVERFLOW = re.compile(r"will not fit in region '([^']+)': overflowed by (\d+) bytes")
_REGION = r"(?<![\w.]){}\s*(?:\([^)]*\))?\s*:\s*(?:ORIGIN|org|o)\s*=[^;]*?\b(?:LENGTH|len|l)\s*="
_MAX_SCRIPT_BYTES = 1 << 22
_MAX_TRIES = 8


@dataclass(frozen=True)
class Recipe:
    """Lld's arguments, less the output. They name inputs by paths that lead from one folder."""

    arguments: tuple[str, ...]
    kind: Kind
    slots: Mapping[str, tuple[str, int | None]]
    """For each module, the input that is its object, or the library and the member's number."""
    overflow: Mapping[str, int]
    """By how many bytes the program is too large for each region of its linker script."""


def program_linker(toolchain: Clang, kind: Kind) -> tuple[str, ...]:
    """The lld that belongs to this clang. Without LTO, the wheel's can stand in."""
    if toolchain.request == "wheel":
        return toolchain.linker
    if found := _own_lld(toolchain.clang[0]):
        return (found,)
    if kind.has_lto:
        raise UserError(
            f"An LTO link needs the lld that belongs to {toolchain}. Install it; on Debian, "
            "lld-22 goes with clang-22."
        )
    return toolchain.linker


@functools.cache
def _own_lld(clang: str) -> str | None:
    asked = subprocess.run([clang, "-print-prog-name=ld.lld"], capture_output=True)
    beside = os.path.join(os.path.dirname(os.path.realpath(clang)), "ld.lld")
    return shutil.which(beside) or shutil.which(os.fsdecode(asked.stdout.strip()))


def lay_out(
    recipe: Recipe, files: Mapping[str, Path], objects: Mapping[str, Path | None], folder: Path
) -> None:
    """Puts the inputs in `folder`, with `objects` in place of those modules'. None leaves one out.

    Each keeps its name and its place, which a linker script may go by.
    """
    changes: defaultdict[str, dict[int | None, Path | None]] = defaultdict(dict)
    for module, path in objects.items():
        name, member = recipe.slots[module]
        changes[name][member] = path
    for name, source in files.items():
        target, change = folder / name, changes.get(name, {None: source})
        target.parent.mkdir(parents=True, exist_ok=True)
        if replacement := change.get(None):
            target.symlink_to(replacement.resolve(strict=True))
            continue
        members = []
        for number, stored in enumerate([] if None in change else read_archive(source)):
            if number not in change:
                members.append(stored)
            elif path := change[number]:
                members.append(Member(stored.name, path.read_bytes()))
        target.write_bytes(archive_of(members))


def link_program(
    recipe: Recipe,
    linker: Sequence[str],
    folder: Path,
    run: Callable[[list[str]], object],
    first: Sequence[str] = (),
    last: Sequence[str] = (),
) -> dict[str, int]:
    """Has `run` write `OUTPUT` from what is laid out in `folder`, and returns the overflow.

    Lld writes no image that is too large for its memory, so the script's regions are enlarged.
    `first` and `last` go before and after the recipe's arguments.
    """
    overflow: dict[str, int] = {}
    excess, added = dict(recipe.overflow), dict[str, int]()
    for _ in range(_MAX_TRIES):
        for region, size in excess.items():
            overflow[region] = added.get(region, 0) + size
            added[region] = added.get(region, 0) + _enlarge(folder, region, size)
        # Regions may now run into each other, and a script may assert that they don't.
        lenient = ["--no-check-sections", "--noinhibit-exec"] if overflow else []
        words = [*first, *recipe.arguments, *last, *lenient, "-o", OUTPUT]
        (folder / ".arguments").write_bytes(response_file_bytes(words))
        try:
            run([*linker, "--threads=1", "--error-limit=0", "--strip-debug", "@.arguments"])
            return overflow
        except ToolError as error:
            # Each section past the end is named, and the last one by the whole excess.
            excess = {name: int(size) for name, size in _OVERFLOW.findall(error.output)}
            if not excess:
                raise
    raise ToolError(f"The image keeps overflowing {', '.join(overflow)}. Enlarge that region.")


def _enlarge(folder: Path, region: str, excess: int) -> int:
    """Adds ample room to the region in whichever script declares it, and says how much."""
    room = 1 << max(2 * excess, 1 << 16).bit_length()
    pattern = re.compile(_REGION.format(re.escape(region)).encode())
    for path in list(folder.rglob("*")):
        if path.is_file() and path.stat().st_size < _MAX_SCRIPT_BYTES:
            text = path.read_bytes()
            if b"\0" not in text and pattern.search(text):
                path.unlink()  # It may be a link to the corpus's file.
                path.write_bytes(pattern.sub(rb"\g<0> %d + " % room, text))
                return room
    raise ToolError(
        f"The image overflows {region} by {excess:,} bytes, and no linker script gives that "
        "region a LENGTH. Enlarge it by hand, and extract again."
    )
