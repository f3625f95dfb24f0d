"""A real program's link, replayed by lld in a scratch folder with some of its objects replaced."""

import functools
import os
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.base.words import response_file_bytes
from mlcompopt.toolchains import linker_script
from mlcompopt.toolchains.archive import Member, archive_of, read_archive
from mlcompopt.toolchains.linker_script import Relaxation
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.tuning import Kind

OUTPUT = ".program"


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
) -> tuple[list[str], Relaxation]:
    """Has `run` write `OUTPUT` from what is laid out in `folder`, relaxed if it is too large.

    Returns the script's regions, which the output says more of, and that relaxation. `first` and
    `last` go before and after the recipe's arguments.
    """
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.name[0] != ".")
    texts = {path: text for path in files if (text := linker_script.script_text(path.name, path))}
    regions: list[str] = []
    for path, text in texts.items():
        if not regions and (regions := linker_script.region_names(text)):
            texts[path] += linker_script.asking_for(regions).decode("latin-1")

    def attempt(relaxation: Relaxation) -> None:
        for path, text in texts.items():
            path.unlink()  # It may be a link to the corpus's file.
            path.write_bytes(linker_script.relaxed(text, relaxation))
        lenient = [linker_script.LENIENT] if relaxation else []
        words = [*first, *recipe.arguments, *last, *lenient, "-o", OUTPUT]
        (folder / ".arguments").write_bytes(response_file_bytes(words))
        run([*linker, "--threads=1", "--error-limit=0", "--strip-debug", "@.arguments"])

    return regions, linker_script.link_relaxed(attempt, texts.values(), Relaxation())
