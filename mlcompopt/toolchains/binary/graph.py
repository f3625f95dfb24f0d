"""The functions of a linked file, and which of them calls which."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from mlcompopt.toolchains.binary import branches, frames, linkage
from mlcompopt.toolchains.binary.branches import POINTER, Matches, Numbers, Use
from mlcompopt.toolchains.elf import ARM, EXECUTE, REL, RELA, Elf, Symbol

_ISAS = {linkage.X86: "x86", linkage.X86_64: "x86-64", linkage.AARCH64: "aarch64", ARM: "arm"}
_VENEER = re.compile(r"__\w+?Thunk_(.*)|__(.+)_(?:veneer|from_arm|from_thumb)")
_OUTLINED = re.compile(r"OUTLINED_FUNCTION_|outlined_ir_func_|__riscv_(save|restore)_")
_HOLDS_NO_POINTERS = (".eh_frame", ".ARM.ex", ".dynsym", ".gnu", ".hash", ".gcc_except", ".note")
_SAVE = "__riscv_save_"
_LONGEST_PROLOGUE, _LONGEST_INSTRUCTION = 1024, 15


@dataclass(eq=False, slots=True)
class Node:
    """A function, or an entry of the PLT. The link may have folded several functions into one."""

    names: tuple[str, ...]
    """Empty for an outliner's function, whose name means nothing in another build."""
    section: str = ""
    """Empty for an entry of the PLT."""
    start: int = 0
    code: bytes = b""
    isa: str = ""
    weak: bool = False
    prologue: int = _LONGEST_PROLOGUE
    """The offset of its first call."""
    uses: Counter[int] = field(default_factory=Counter)
    """How often it calls each node, jumps to it or loads its address."""
    calls: set[int] = field(default_factory=set)
    """The nodes that return to it. `POINTER` stands for a call through a pointer."""
    jumps: set[int] = field(default_factory=set)
    pointer_calls: int = 0
    order: list[tuple[int, int]] = field(default_factory=list)
    """The offset and the target of each direct call or jump."""
    address_taken: bool = False
    told_frame: int | None = None
    """What its compiler said of its frame."""
    helper_frame: int = 0
    """What a routine such as `__riscv_save_0` takes for it."""
    _frame: int | None = None

    @property
    def frame(self) -> int:
        """Its bytes of stack."""
        if self._frame is None:
            known = self.isa and self.code
            arguments = self.code, self.prologue, self.isa, self.start & 3
            self._frame = frames.frame_size(*arguments) + self.helper_frame if known else 0
        return max(self._frame, self.told_frame or 0)


def isa_of(elf: Elf) -> str:
    """Empty for a machine whose instructions aren't known."""
    if elf.order != "<":
        return ""
    if elf.machine == linkage.RISCV:
        return "riscv64" if elf.wide else "riscv32"
    return _ISAS.get(elf.machine, "")


def is_decoded(triple: str, flags: Sequence[str]) -> bool:
    """Whether `isa_of` will know the code that a compiler makes for this target."""
    is_big_endian = re.match(r"\w*(eb|_be)\b", triple) or "-mbig-endian" in flags
    return bool(re.match(r"x86|i\d86|arm|thumb|aarch64|riscv|$", triple)) and not is_big_endian


def call_graph(elf: Elf, symbols: list[Symbol], dynamic: list[linkage.Dynamic]) -> list[Node]:
    """Nodes go by their place in the list. A call through a veneer counts as a direct one."""
    nodes = _functions(elf, symbols)
    functions = len(nodes)
    leads_to = {node.start: number for number, node in enumerate(nodes)}
    named = {name: number for number, node in enumerate(nodes) for name in node.names}
    for node in nodes:
        if node.names and (veneer := _VENEER.fullmatch(node.names[0])):
            literal = int.from_bytes(node.code[-8 if elf.wide else -4 :], "little") & ~1
            target = named.get(veneer[1] or veneer[2], leads_to.get(literal or node.start))
            node.names = ()
            if target is not None:
                leads_to[node.start], node.code = target, b""
    indirect = {s.value: s.name for s in symbols if s.info & 15 == linkage.INDIRECT_FUNCTION}
    entries: dict[str, int] = {}
    for address, name in linkage.table_entries(elf, dynamic, indirect).items():
        if name not in entries:
            entries[name] = len(nodes)
            nodes.append(Node((name,), jumps={named[name]} if name in named else set()))
        leads_to[address] = entries[name]
    if not functions:
        return nodes

    starts = np.array([node.start for node in nodes[:functions]], np.uint64).view(np.int64)
    ends = starts + [len(node.code) for node in nodes[:functions]]
    known = np.array([*leads_to], np.uint64).view(np.int64)
    leads_to = dict(zip(known.tolist(), leads_to.values(), strict=True)) | {POINTER: POINTER}
    known = np.sort(np.append(known, POINTER))
    order = np.argsort(starts)
    matches = _matches(elf, starts) if isa_of(elf) else _relocated(elf, symbols, starts)
    for use, sites, targets, isa in matches:
        hit = known[np.searchsorted(known, targets).clip(max=len(known) - 1)] == targets
        sites, targets = sites[hit], targets[hit]
        owners = order[np.searchsorted(starts[order], sites, "right") - 1]
        inside = (starts[owners] <= sites) & (sites < ends[owners])
        rows = (each.tolist() for each in (owners, inside, sites - starts[owners], targets))
        for owner, is_inside, offset, address in zip(*rows, strict=True):
            target = leads_to[address]
            if use is Use.ADDRESS and target != POINTER:
                nodes[target].address_taken = True
            if is_inside and isa in ("", nodes[owner].isa):
                _record(nodes, owner, offset, use, target)
    saves = {elf.start_of(s): s.name for s in symbols if s.name.startswith(_SAVE)}
    for node in nodes[:functions]:
        if not node.isa and branches.may_call_pointer(node.code, elf.machine):
            node.calls.add(POINTER)
        for target in [each for each in node.calls - {POINTER} if nodes[each].start in saves]:
            # It returns with the frame in place: the return address, and that many registers.
            words = int(saves[nodes[target].start].removeprefix(_SAVE)) + 1
            node.helper_frame = -(-words * (8 if elf.wide else 4) // 16) * 16
            node.calls.remove(target)
    return nodes


def _record(nodes: list[Node], owner: int, offset: int, use: Use, target: int) -> None:
    node = nodes[owner]
    if target == owner and not node.isa:  # It may be a loop. The frame isn't counted twice anyway.
        return
    if use is Use.SHORT_JUMP:
        decoded = frames.instructions(node.code[: offset + _LONGEST_INSTRUCTION], node.isa)
        if target == owner or not any(each[:2] == (offset, 2) for each in decoded):
            return
    if target != POINTER:
        node.uses[target] += 1
        if use is not Use.ADDRESS:
            node.order.append((offset, target))
    if use is Use.CALL:
        node.pointer_calls += target == POINTER
        node.calls.add(target)
        if target != POINTER and nodes[target].names:
            node.prologue = min(node.prologue, offset)
    elif use is not Use.ADDRESS:
        node.jumps.add(target)


def _functions(elf: Elf, symbols: list[Symbol]) -> list[Node]:
    titles = [*map(elf.name_of, elf.sections)]
    at: dict[int, list[Symbol]] = {}
    for symbol in symbols:
        # Start-up code in assembly often states no type.
        is_entry = symbol.value == elf.entry and symbol.info == linkage.GLOBAL << 4
        if (is_entry or symbol.info & 15 == linkage.FUNCTION) and 0 < symbol.section < len(titles):
            at.setdefault(elf.start_of(symbol), []).append(symbol)
    nodes, starts, isa = [], sorted(at), isa_of(elf)
    for start, following in zip(starts, [*starts[1:], 1 << 64], strict=False):
        aliases = at[start]
        section = elf.sections[aliases[0].section]
        # Functions in assembly often state no size.
        size = max(each.size for each in aliases) or following - start
        size = min(size, section.address + section.size - start)
        place = section.offset + start - section.address
        nodes.append(
            Node(
                tuple(each.name for each in aliases if not _OUTLINED.match(each.name)),
                titles[aliases[0].section],
                start,
                elf.data[place : place + size],
                "thumb" if start != aliases[0].value else isa,
                all(each.info >> 4 == linkage.WEAK for each in aliases),
            )
        )
    return nodes


def _matches(elf: Elf, starts: Numbers) -> Iterator[tuple[Use, Numbers, Numbers, str]]:
    """By address, each with the instruction set that it assumes. Pointers in data assume none."""
    isa, is_movable = isa_of(elf), elf.data[16:18] in (b"\3\0", b"\0\3")
    for section in elf.sections:
        title = elf.name_of(section)
        if not section.is_stored or title.startswith(_HOLDS_NO_POINTERS):
            continue
        content = elf.data[section.offset : section.offset + section.size]
        base = int(np.uint64(section.address).view(np.int64))
        entries = starts[(base <= starts) & (starts < base + section.size)] - base
        for own, matches in _in_code(content, base, entries, isa) if len(entries) else ():
            for use, sites, targets, absolute in matches:
                if not (own == "x86-64" and is_movable and absolute and use is Use.ADDRESS):
                    yield use, sites + base, targets if absolute else targets + base, own
        if isa == "arm" or not section.flags & EXECUTE or not is_movable:
            width = 8 if elf.wide else 4
            words = np.frombuffer(content, f"{elf.order}u{width}", len(content) // width)
            at = np.flatnonzero(words)
            yield Use.ADDRESS, base + width * at, words[at].astype(np.int64) & ~(isa == "arm"), ""


def _relocated(
    elf: Elf, symbols: list[Symbol], starts: Numbers
) -> Iterator[tuple[Use, Numbers, Numbers, str]]:
    """For a machine whose code can't be read: what a link with `--emit-relocs` has filled in.

    Any mention of a function counts as a call, also by way of a literal that holds its address.
    """
    filled = [
        (each.offset, symbols[each.symbol].value + each.addend)
        for section in elf.sections
        if section.kind in (REL, RELA) and elf.sections[section.info].flags & EXECUTE
        for each in elf.relocations(section)
        if 0 < each.symbol < len(symbols)
    ]
    if elf.machine == branches.XTENSA:  # Its linker leaves the addends as they were in the objects.
        filled = list(branches.xtensa([at for at, _ in filled], list(elf.loaded_sections())))
    literals, known = dict(filled), set(starts.tolist())
    pairs = [(at, to if to in known else literals.get(to, to)) for at, to in filled]
    sites, targets = np.array(pairs, np.int64).reshape(-1, 2).T
    yield Use.CALL, sites, targets, ""


def _in_code(
    code: bytes, base: int, entries: Numbers, isa: str
) -> Iterator[tuple[str, Iterator[Matches]]]:
    if isa.startswith("x86"):
        yield isa, branches.x86(code, base, isa == "x86-64")
    elif isa.startswith("riscv"):
        yield isa, branches.riscv(code, entries, isa == "riscv64")
    elif isa == "aarch64":
        yield isa, branches.aarch64(code, base)
    elif isa == "arm":
        yield "arm", branches.arm(code)
        yield "thumb", branches.thumb(code, entries)
