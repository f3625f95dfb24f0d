"""What some instructions do, on the machines whose code is decoded: zeros stored, floats
computed.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from mlcompopt.toolchains.binary.listing import Instruction

_FLOAT_OPERATIONS = {
    "fused": re.compile(r"vfn?m(a|s|add|sub).*|fn?m(add|sub)(\..)?|fml[as]"),
    "product": re.compile(r"v?mul[sp][sd]|vn?m(ul|la|ls)(\w\w)?\.f\d+|fn?mul.*"),
    "other": re.compile(r"v?(add|sub|div)[sp][sd]|v(add|sub|div)(\w\w)?\.f\d+|f(add|sub|div).*"),
}
_CLEARS = re.compile(
    r"(?:c\.)?(?:mov[sw]?(?:\.w)?|movi|vmov\.i\d+|li) (\w+)(?:\.\w+)?, #?0(?:x0+|0*)"
    r"|(?:v?xorp[sd]|v?pxor|xor|eors?) (\w+), (?:\2, )?\2|(?:mv|mov) (\w+), (?:zero|[wx]zr)"
)
# At -Oz, clang stores a zero with `and`, which is shorter.
_X86_STORE = re.compile(r"(?:v?mov\w*|and) (\w+) ptr [^,]*, (\w+)")
_OTHER_STORE = re.compile(r"(?:c\.)?(v?st\w*?|s[bhwd])(?:\.\w+)? \{?([^[(}]*)")
_X86_WIDTHS = {"byte": 1, "word": 2, "dword": 4, "qword": 8, "xmmword": 16, "ymmword": 32}
_BRANCHES_BACK = re.compile(r"-\d+$")
_TAKES_FRAME = re.compile(r"v?push|sub\S* [re]?sp|st[rp] .*\[sp, #-.*!|(c\.)?addi\S* sp, (sp, )?-")
_RELEASES_FRAME = re.compile(r"v?pop|leave|(c\.)?add\S* [re]?sp|ld[rp]\S* .*\[sp\], #")
_POINTER_JUMP = re.compile(
    r"(notrack )?jmp (\w+ ptr .*|[er]\w+)|bx(..)? (r\d+|ip|sb|sl|fp)|br x\d+|(c\.)?jr [ast]\d+"
)
_ADDS_TABLE = re.compile(r"add (r\w\w, r\w\w|r\d+, r\w+|r\w+, r\d+|x\d+, x\d+, [wx]\d+.*)")
_LEAVES_BLOCK = re.compile(r"ret|jmp |b(\.w)? |bx |(c\.)?jr? ")
_ZEROS = frozenset({"0", "zero", "wzr", "xzr"})
_LOOP_BYTES = 32


def float_operations(instructions: Iterable[Instruction]) -> Counter[str]:
    """How many are `fused`, how many a `product`, and how many `other` arithmetic."""
    mnemonics = Counter(each.mnemonic for each in instructions)
    found = Counter[str]()
    for mnemonic, count in mnemonics.items():
        found.update(
            {sort: count for sort, each in _FLOAT_OPERATIONS.items() if each.fullmatch(mnemonic)}
        )
    return found


def tail_jumps(instructions: Sequence[Instruction]) -> int:
    """How many of a function's jumps through a pointer leave it. The others serve a `switch`."""
    count, has_frame, is_released = 0, False, False
    for at, (mnemonic, operands, _) in enumerate(instructions):
        text = f"{mnemonic} {operands}"
        if _TAKES_FRAME.match(text):
            has_frame, is_released = True, False
        elif _RELEASES_FRAME.match(text):
            is_released = True
        elif _POINTER_JUMP.fullmatch(text):
            before = instructions[at - 1] if at else instructions[at]
            is_in_table = _ADDS_TABLE.fullmatch(f"{before.mnemonic} {before.operands}")
            count += (is_released or not has_frame) and not is_in_table
            is_released = False
        elif _LEAVES_BLOCK.match(text):
            is_released = False
    return count


def zeroed_bytes(instructions: Sequence[Instruction]) -> int:
    """About how many bytes they store zeros to.

    Registers are followed in the order of the code. A short loop counts for a few words.
    """
    zeros, total, last_store = set(_ZEROS), 0, -len(instructions)
    for at, (mnemonic, operands, _) in enumerate(instructions):
        text = f"{mnemonic} {operands}"
        if cleared := _CLEARS.fullmatch(text):
            zeros.add(_whole(cleared[1] or cleared[2] or cleared[3]))
        elif mnemonic.startswith("rep") and "stos" in text:
            total += _LOOP_BYTES
        elif (width := _stored_zeros(text, zeros)) is not None:
            total += width
            last_store = at if width else last_store
        elif _BRANCHES_BACK.search(operands) and at - last_store <= 4:
            total += _LOOP_BYTES
        elif not mnemonic.startswith(("cmp", "test", "tst", "b", "cb", "c.b", "push")):
            zeros.discard(_whole(operands.partition(",")[0]))
            zeros |= _ZEROS
    return total


def _stored_zeros(text: str, zeros: set[str]) -> int | None:
    """None if it is no store."""
    if found := _X86_STORE.fullmatch(text):
        return _X86_WIDTHS.get(found[1], 4) if _whole(found[2]) in zeros else 0
    if not (found := _OTHER_STORE.match(text)) or not re.search(r"[({\[]", text):
        return None
    registers = [each for each in re.findall(r"\b[a-z]\w*", found[2]) if _whole(each) in zeros]
    if narrow := re.search(r"[bh]$", found[1]):
        return {"b": 1, "h": 2}[narrow[0]] * len(registers)
    widths = {"q": 16, "d": 8, "x": 8}
    return sum(8 if found[1] == "sd" else widths.get(each[0], 4) for each in registers)


def _whole(register: str) -> str:
    """One name for a register and its parts."""
    if found := re.fullmatch(
        r"[re]?([abcd])[xl]|[re]?([sd]i|bp)l?|(r\d+)[dwb]|[xyz]mm(\d+)", register
    ):
        return f"x86 {found[1] or found[2] or found[4]}" if not found[3] else found[3]
    return re.sub(r"^[wx](\d)", r"x\1", re.sub(r"^[vq](\d)", r"q\1", register))
