"""Which Thumb instructions the assembler encodes in two bytes."""

from __future__ import annotations

import re

from .thumb_registers import LR, PC, immediate, register_list

_LOW = frozenset(f"r{number}" for number in range(8))
_ADDRESS = re.compile(r"\[(\w+)(?:, ([#\w]+))?\]")
_SCALES = {"ldr": 4, "str": 4, "ldrh": 2, "strh": 2, "ldrb": 1, "strb": 1, "ldrsb": 0, "ldrsh": 0}
_ON_LOW_REGISTERS = ("cmn", "tst", "uxtb", "uxth", "sxtb", "sxth", "rev", "rev16", "revsh")


def is_narrow(operation: str, operands: list[str], sets_flags: bool, conditional: bool) -> bool:
    """`operation` is the mnemonic without its `s` and its condition."""
    if operation in _SCALES:
        return len(operands) == 2 and _is_narrow_access(operation, *operands)
    if operation in ("push", "pop"):
        extra = LR if operation == "push" else PC
        return all(number < 8 or number == extra for number in register_list(operands[0]))
    if operation in ("ldm", "ldmia", "ldmfd", "stm", "stmia"):
        return _is_narrow_multiple(operation, *operands)
    if operation in _ON_LOW_REGISTERS:
        return _LOW.issuperset(operands)
    if operation == "cmp":
        if len(operands) == 2 and operands[1].startswith("#"):
            return operands[0] in _LOW and _fits(operands[1], 255)
        return len(operands) == 2
    if not sets_flags and _is_narrow_without_flags(operation, operands):
        return True
    # These encodings set the flags outside an IT block, and leave them alone inside one.
    return sets_flags != conditional and _is_narrow_arithmetic(operation, operands, sets_flags)


def _fits(operand: str, most: int, scale: int = 1) -> bool:
    value = immediate(operand)
    return value is not None and 0 <= value <= most * scale and value % scale == 0


def _is_narrow_access(operation: str, register: str, address: str) -> bool:
    found = _ADDRESS.fullmatch(address)
    if not found or register not in _LOW:
        return False
    base, offset, scale = found[1], found[2] or "#0", _SCALES[operation]
    if base == "sp":
        return scale == 4 and _fits(offset, 255, 4)
    return base in _LOW and (offset in _LOW or (scale > 0 and _fits(offset, 31, scale)))


def _is_narrow_multiple(operation: str, base: str, registers: str) -> bool:
    numbers = register_list(registers)
    if base.rstrip("!") not in _LOW or numbers[-1] >= 8:
        return False
    if operation.startswith("ldm") and int(base[1]) in numbers:
        return not base.endswith("!")
    return base.endswith("!")


def _is_narrow_without_flags(operation: str, operands: list[str]) -> bool:
    if operation == "mov":
        return len(operands) == 2 and not operands[1].startswith("#")
    if operation not in ("add", "sub") or len(operands) > 3 or " " in operands[-1]:
        return False
    result, left, right = operands[0], operands[-2], operands[-1]
    if not right.startswith("#"):
        return operation == "add" and result in (left, right)
    if result == left == "sp":
        return _fits(right, 127, 4)
    return operation == "add" and left == "sp" and result in _LOW and _fits(right, 255, 4)


def _is_narrow_arithmetic(operation: str, operands: list[str], sets_flags: bool) -> bool:
    if not 2 <= len(operands) <= 3 or not _LOW.issuperset(operands[:-1]):
        return False
    result, left, right = operands[0], operands[-2], operands[-1]
    if right in _LOW:
        if operation in ("add", "sub", "mvn", "neg", "mov"):
            return True
        if operation in ("and", "orr", "eor", "adc", "mul"):
            return result in (left, right)
        return operation in ("bic", "sbc", "lsl", "lsr", "asr", "ror") and result == left
    if operation in ("add", "sub"):
        return _fits(right, 255 if result == left else 7)
    if operation in ("lsl", "lsr", "asr"):
        return _fits(right, 32) and (sets_flags or right != "#0")
    if operation == "rsb":
        return right == "#0"
    return operation == "mov" and _fits(right, 255)
