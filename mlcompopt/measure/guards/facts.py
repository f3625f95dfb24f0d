"""All that the guards need to know of one linked file."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from mlcompopt.toolchains.binary import linkage
from mlcompopt.toolchains.binary.graph import Node, call_graph, isa_of
from mlcompopt.toolchains.configuration import stem
from mlcompopt.toolchains.elf import Elf
from mlcompopt.toolchains.gcc.callees import frame_name

_ORDINARY_CODE = re.compile(r"\.(text(\..*)?|init|fini|i?plt(\..*)?)")
_NEARBY = 1 << 16


@dataclass(frozen=True, eq=False)
class BinaryFacts:
    """It can be pickled."""

    isa: str
    """Empty if the machine's instructions aren't known. Its calls then come from relocations."""
    word: int
    nodes: Sequence[Node]
    ordinary_sections: frozenset[str]
    """Where code goes that nothing has placed."""
    exported: frozenset[str]
    """Less templates and inline functions, which any build may or may not emit."""
    undefined: frozenset[str]
    """The symbols that nothing is known to provide."""
    hardening: frozenset[str]
    machine: int = 0
    entry: int | None = None
    """The node at which the program starts."""
    loaded_sections: frozenset[str] = frozenset()
    stored_sections: frozenset[str] = frozenset()
    memory_bounds: frozenset[str] = frozenset()
    """The linker's symbols for where the variables start, and where their first values lie."""

    @classmethod
    def of(cls, binary: bytes, frames: Mapping[str, int] | None = None) -> Self:
        """`frames` has what the compiler said of its functions' stack frames."""
        elf = Elf(binary)
        symbols, dynamic = elf.symbols(), linkage.dynamic_symbols(elf)
        nodes = call_graph(elf, symbols, dynamic)
        # A dynamic executable's link has found all that it needs, and exports data for libraries.
        is_executable = bool(elf.content(".interp"))
        exported = {
            each.name
            for each in dynamic
            if each.defined
            and each.info >> 4 != linkage.LOCAL
            and (each.info >> 4 == linkage.GLOBAL or not each.name.startswith("_Z"))
            and (each.info & 15 == linkage.FUNCTION or not is_executable)
        }
        needed = {
            s.name.partition("@")[0]
            for s in symbols
            if not s.section and s.info >> 4 == linkage.GLOBAL
        }
        needed -= {each.name for each in dynamic if each.versioned or is_executable}
        for node in nodes if frames else ():
            told = (frames.get(name, frames.get(frame_name(name))) for name in node.names)  # type: ignore[union-attr]
            node.told_frame = max((each for each in told if each is not None), default=None)
        loaded = list(elf.loaded_sections())
        variables = (
            each
            for each in loaded
            if re.search("data|bss", each.name) and "rodata" not in each.name
        )
        bounds = {place for each in variables for place in (each.address, each.load_address)}
        starts = (
            n for n, node in enumerate(nodes) if node.section and node.start == elf.entry & ~1
        )
        return cls(
            isa_of(elf),
            8 if elf.wide else 4,
            nodes,
            _ordinary_sections(elf, nodes),
            frozenset(exported),
            frozenset(needed),
            linkage.declared_hardening(elf),
            elf.machine,
            next(starts, None),
            frozenset(each.name for each in loaded),
            frozenset(each.name for each in loaded if each.content),
            frozenset(s.name for s in symbols if s.value in bounds and s.name and not s.info & 15),
        )

    @functools.cached_property
    def by_name(self) -> Mapping[str, list[int]]:
        """The nodes that have each of the `keys`."""
        found = defaultdict(list)
        for number, own in enumerate(self.keys):
            for key in own:
                found[key].append(number)
        return dict(found)

    @functools.cached_property
    def keys(self) -> Sequence[frozenset[str]]:
        """For each node, the names by which another build knows it.

        They lack the suffixes of clones and renamed statics, which change from build to build.
        """
        return [
            frozenset(stem(name) if node.section else f"{stem(name)}@plt" for name in node.names)
            for node in self.nodes
        ]

    @functools.cached_property
    def users(self) -> Sequence[list[int]]:
        found: list[list[int]] = [[] for _ in self.nodes]
        for number, node in enumerate(self.nodes):
            for target in node.uses:
                found[target].append(number)
        return found

    def place(self, number: int) -> str:
        """The section that a function was placed in, or the empty string."""
        section = self.nodes[number].section
        return "" if section in self.ordinary_sections else section


def _ordinary_sections(elf: Elf, nodes: Sequence[Node]) -> frozenset[str]:
    """`.text`, or else the section with the most code, and their kin that lie beside it."""
    sizes: defaultdict[str, int] = defaultdict(int)
    for node in nodes:
        sizes[node.section] += len(node.code)
    largest = max(sizes, key=sizes.__getitem__, default="")
    main = ".text" if ".text" in sizes else largest
    # A script may keep `.text` for what must come first, and put the rest in one like `.text_rest`.
    usual = {main, largest} if largest.startswith(".text") else {main}
    titled = ((os.fsdecode(elf.string(elf.names, each.name)), each) for each in elf.sections)
    kin = sorted(
        (each.address, each.size, title)
        for title, each in titled
        if title in usual or _ORDINARY_CODE.fullmatch(title)
    )
    runs: list[set[str]] = []
    end = -_NEARBY
    for address, size, title in kin:
        if address - end >= _NEARBY:
            runs.append(set())
        runs[-1].add(title)
        end = address + size
    return frozenset(next((run for run in runs if main in run), ()))
