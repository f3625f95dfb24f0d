"""Rebuilds the members of newlib that a link takes, once they are shown to be the toolchain's.

A member is compiled as the toolchain's makers did it, and must give the same code. It is then
preprocessed for size, so that a build under the policy needs neither the source nor its headers.
"""

import functools
import itertools
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.base.folders import scratch_folder
from mlcompopt.toolchains.elf import REL, RELA, Elf
from mlcompopt.toolchains.extra_flags import RebuiltMember
from mlcompopt.toolchains.libraries import LinkedMember

LIBRARY = re.compile(r"lib[cgm](_nano)?\.a")
_FAST = re.compile(r"(aeabi_)?mem(cpy|set|clr)\b.*")
"""These sources stay as they are. For size they would go byte by byte, and they run most."""
_WITHOUT_LTO = re.compile(r"(aeabi_)?mem.*|b(copy|zero|cmp)\b.*|stp.*|str(?!to|ftime|error).*")
"""GCC may come to call these once LTO has dropped them."""
_OF_ITS_BUILD = ("-D_COMPILING_NEWLIB", "-D_LIBC", "-DINTERNAL_NEWLIB", "-D_HAVE_INIT_FINI")
_SECTIONS = ("-ffunction-sections", "-fdata-sections")
_DEFINITION = re.compile(r"-D\w+")
_WRITABLE, _GLOBAL = 0b11, 1
_SHOWN = 3


def require_source(folder: Path) -> Path:
    """The folder `newlib` of a source tree, given that or the tree."""
    for place in (folder / "newlib", folder, *folder.glob("*/newlib")):
        if (place / "configure.host").is_file() and (place / "libc").is_dir():
            return place.absolute()
    raise UserError(
        f"--library_source={folder} is not newlib's unpacked source, which has newlib/libc. On "
        "Debian, install newlib-source, and unpack the archive in /usr/src/newlib."
    )


def is_rebuilt(member: LinkedMember) -> bool:
    return bool(LIBRARY.fullmatch(member.library)) and not _FAST.fullmatch(member.source)


def rebuilt(
    members: Sequence[LinkedMember], source: Path, compiler: Sequence[str], has_lto: bool
) -> tuple[RebuiltMember, ...]:
    """`compiler` is the build's GCC with its flags for the target. Raises if the code differs."""
    due = list(filter(is_rebuilt, members))
    with scratch_folder() as scratch, ThreadPoolExecutor(os.cpu_count()) as threads:
        rebuilder = Rebuilder(require_source(source), compiler, has_lto, scratch)
        found = list(threads.map(rebuilder.rebuild, due))
    if others := [member for member, own in zip(due, found, strict=True) if own is None]:
        raise UserError(
            f"{source} is not the source of this toolchain's {others[0].library}, or not its "
            f"configuration: {len(others)} of the {len(due)} members that the link takes come out "
            f"otherwise, such as {', '.join(each.name for each in others[:_SHOWN])}. Give the "
            "source that the toolchain was built from, with its patches."
        )
    return tuple(filter(None, found))


class Rebuilder:
    def __init__(self, root: Path, compiler: Sequence[str], has_lto: bool, scratch: Path) -> None:
        self._root, self._has_lto, self._scratch = root, has_lto, scratch
        self._gcc, self._target = compiler[0], [f for f in compiler[1:] if f.startswith("-m")]
        self._sources = sorted(root.glob("lib[cm]/**/*.c"))
        self._of_hosts = sorted({*_DEFINITION.findall(_text(root / "configure.host"))})

    def rebuild(self, member: LinkedMember) -> RebuiltMember | None:
        if (recipe := self.recipe(member)) is None:
            return None
        source, flags = recipe
        reading = [flag for flag in flags if not flag.startswith(("-m", "-O", "-g"))]
        text = self._run(*self._target, *reading, "-Os", "-E", "-P", source)
        return self._for_size(member, source, text) if text else None

    def recipe(self, member: LinkedMember) -> tuple[Path, list[str]] | None:
        """The source and the flags that give the member's code, if any do."""
        wanted, output = _code(member.content), self._scratch / f"{member.library}-{member.name}"
        for source, flags in self._attempts(member):
            is_compiled = self._run(*flags, "-c", source, "-o", output) is not None
            if is_compiled and _code(output.read_bytes()) == wanted:
                return source, flags
        return None

    def _for_size(self, member: LinkedMember, source: Path, text: bytes) -> RebuiltMember:
        is_in_lto = self._has_lto and not _WITHOUT_LTO.fullmatch(member.source)
        own = [flag for flag in member.flags if flag.startswith("-f") and flag not in _SECTIONS]
        flags = [*self._target, "-Os", "-g1", "-w", *dict.fromkeys([*own, "-fno-builtin"])]
        notice = re.match(rb"\s*/\*.*?\*/", source.read_bytes(), re.S)
        return RebuiltMember.of(
            re.sub(r"\W", "_", re.sub(r"^lib\w?_a-|\.o$", "", member.name)),
            (*flags, *_SECTIONS, *(["-flto"] if is_in_lto else [])),
            _state_of(member.content) if is_in_lto else "",
            (notice[0] + b"\n" if notice else b"") + text,
        )

    def _attempts(self, member: LinkedMember) -> Iterator[tuple[Path, list[str]]]:
        """The likeliest come first. Debug information tells the folder and most of the flags."""
        named = re.search(rb"[^\0]*/%s(?=\0)" % re.escape(member.source.encode()), member.content)
        path = os.fsdecode(named[0]) if named else ""
        sources = [each for each in self._sources if each.name == member.source]
        sources = [s for s in sources if path.endswith(str(s.relative_to(self._root)))] or sources
        sections = _SECTIONS if member.has_sections else ()
        guesses = ([*self._target, level, "-fno-builtin", *sections] for level in ("-O2", "-Os"))
        for own, source in itertools.product([member.flags] if member.flags else guesses, sources):
            flags = [*own, *_OF_ITS_BUILD, f"-I{self._root / 'libm/common'}"]
            flags.append(f"-idirafter{self._root / 'libc/include'}")
            flags += ["--specs=nano.specs"] if "nano" in member.library else []
            # An assertion has the path of its source in it.
            flags.append(f"-fmacro-prefix-map={source.parent}={os.path.dirname(path)}")
            yield from ((source, [*flags, *each]) for each in self._definitions(source))

    def _definitions(self, source: Path) -> list[tuple[str, ...]]:
        """Those that its makefile's rules give some member, and those for some hosts."""
        words = {*re.findall(r"\w+", _text(source))}
        rules = (_DEFINITION.findall(line) for line in _rules(source.parent))
        of_rules = [(*each,) for each in rules if each and {d[2:] for d in each} <= words]
        of_hosts = [each for each in self._of_hosts if each[2:] in words]
        some = [c for count in range(3) for c in itertools.combinations(of_hosts, count)]
        return [(*host, *rule) for host in some for rule in dict.fromkeys([(), *of_rules])]

    def _run(self, *arguments: object) -> bytes | None:
        argv = [self._gcc, *map(str, arguments)]
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True)
        return None if done.returncode else done.stdout


@functools.cache
def _rules(folder: Path) -> list[str]:
    makefile = folder / "Makefile.am"
    lines = _text(makefile).splitlines() if makefile.is_file() else []
    return [line for line in lines if line.startswith("\t")]


def _text(path: Path) -> str:
    return path.read_text(errors="replace")


def _code(content: bytes) -> list[tuple[str, object]]:
    """All of an object that a program gets: its sections, and what is to be filled in there."""
    elf, found = Elf(content), list[tuple[str, object]]()
    symbols = elf.symbols()
    for section in elf.sections:
        if section.is_stored or section.flags & _WRITABLE == _WRITABLE:
            found.append((elf.name_of(section), section.is_stored and elf.bytes_of(section)))
        elif section.kind in (REL, RELA) and elf.sections[section.info].is_stored:
            # The numbers in the names of local labels depend on the debug information.
            names = (re.sub(r"\d", "", symbols[r.symbol].name) for r in elf.relocations(section))
            found.append((elf.name_of(section), [*names]))
    return found


def _state_of(content: bytes) -> str:
    """A symbol by which a second copy of the member shows, if it has variables of its own."""
    elf = Elf(content)
    if not any(each.size and each.flags & _WRITABLE == _WRITABLE for each in elf.sections):
        return ""
    return next((s.name for s in elf.symbols() if s.section and s.info >> 4 == _GLOBAL), "")
