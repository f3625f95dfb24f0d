"""The bytes of stack that a function takes, read from the instructions ahead of its first call."""

import functools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import capstone

_N = r"#?(-?(?:0x[0-9a-f]+|\d+))"
_SUBTRACTS = re.compile(rf"sub\S* [re]?sp, (?:sp, )?{_N}(, lsl #12)?")
_ADDS = re.compile(rf"(?:add\S*|c\.addi\S*) [re]?sp, (?:sp, )?{_N}")
_STORES = re.compile(rf"st[rp]\S* .*\[sp, {_N}\]!")
# These mark the end of a frame that a loop then takes and probes, page by page.
_PROBES = re.compile(rf"sub r11, {_N}|lea r11, \[rsp - {_N}\]|sub x9, sp, {_N}, lsl #12")
_PAGE = 4096
_BY_REGISTER = re.compile(r"(?:sub|add|c\.add)\S* [re]?sp, (?:sp, )?([a-z]\w+)")
_CONSTANT = re.compile(rf"(mov[ws]?|(?:c\.)?lui) (\w+), {_N}")
_OFFSET = re.compile(rf"(?:c\.)?addiw? (\w+), (?:\1, )?{_N}")
_LITERAL = re.compile(rf"ldr (\w+), \[pc, {_N}\]")
_SAVED_ON_X86 = frozenset({"rbx", "rbp", "r12", "r13", "r14", "r15", "ebx", "ebp", "esi", "edi"})


def instructions(code: bytes, isa: str) -> Iterator[tuple[int, int, str, str]]:
    """Each one's offset, length, mnemonic and operands."""
    found: Iterator[tuple[int, int, str, str]] = _decoder(isa).disasm_lite(code, 0)
    return found


def frame_size(code: bytes, prologue: int, isa: str, misalignment: int = 0) -> int:
    """Of a function whose first call is at the offset `prologue`. `alloca` isn't counted."""
    total, pushed, constants = 0, set[str](), dict[str, int]()
    for at, _, mnemonic, operands in instructions(code[:prologue], isa):
        text = f"{mnemonic} {operands}"
        if "push" in mnemonic:
            # Two paths may each save the same registers. Arguments are pushed anew each time.
            is_saving = not isa.startswith("x86") or operands in _SAVED_ON_X86
            total += 0 if operands in pushed else _pushed(operands, isa)
            pushed.update([operands] if is_saving else [])
        elif found := _CONSTANT.fullmatch(text):
            value = int(found[3], 0)
            constants[found[2]] = _signed(value << 12) if "lui" in found[1] else value
        elif (found := _OFFSET.fullmatch(text)) and found[1] in constants:
            constants[found[1]] += int(found[2], 0)
        elif found := _LITERAL.fullmatch(text):
            place = (at + misalignment + 4 & ~3) - misalignment + int(found[2], 0)
            constants[found[1]] = _signed(int.from_bytes(code[place : place + 4], "little"))
        elif "sp" in operands or "r11" in operands:
            total += _taken(text, constants)
    return total


def _taken(text: str, constants: dict[str, int]) -> int:
    if found := _SUBTRACTS.fullmatch(text):
        return max(int(found[1], 0), 0) << 12 * bool(found[2])
    if found := _ADDS.fullmatch(text) or _STORES.fullmatch(text):
        return max(-int(found[1], 0), 0)
    if found := _PROBES.fullmatch(text):
        size = int(found[1] or found[2] or found[3], 0) * (_PAGE if found[3] else 1)
        return max(size - _PAGE, 0)
    if found := _BY_REGISTER.fullmatch(text):
        amount = constants.get(found[1], 0)
        return max(amount if text.startswith("sub") else -amount, 0)
    return 0


def _pushed(operands: str, isa: str) -> int:
    if isa.startswith("x86"):
        return 8 if isa == "x86-64" else 4
    return (operands.count(",") + 1) * (8 if operands.startswith("{d") else 4)


def _signed(value: int) -> int:
    return (value & 0xFFFFFFFF ^ 1 << 31) - (1 << 31)


@functools.cache
def _decoder(isa: str) -> "capstone.Cs":
    import capstone as cs  # It is slow to import, and many a worker decodes nothing.

    modes = {
        "x86-64": (cs.CS_ARCH_X86, cs.CS_MODE_64),
        "x86": (cs.CS_ARCH_X86, cs.CS_MODE_32),
        "aarch64": (cs.CS_ARCH_ARM64, cs.CS_MODE_ARM),
        "arm": (cs.CS_ARCH_ARM, cs.CS_MODE_ARM),
        "thumb": (cs.CS_ARCH_ARM, cs.CS_MODE_THUMB),
        "riscv32": (cs.CS_ARCH_RISCV, cs.CS_MODE_RISCV32 | cs.CS_MODE_RISCVC),
        "riscv64": (cs.CS_ARCH_RISCV, cs.CS_MODE_RISCV64 | cs.CS_MODE_RISCVC),
    }
    decoder = cs.Cs(*modes[isa])
    decoder.skipdata = True  # Literal pools, and extensions that it doesn't know.
    return decoder
