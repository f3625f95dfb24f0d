"""The numbers and masks of Thumb's registers and flags."""

from __future__ import annotations

import re

from .instruction import NotUnderstoodError, mask_of

IP, SP, LR, PC = 12, 13, 14, 15
NZ, CARRY, OVERFLOW, FPSCR = 1 << 16, 1 << 17, 1 << 18, 1 << 19
FLAGS = NZ | CARRY | OVERFLOW
S0 = 20
"""The number of s0. The register dN is the pair that starts at `S0 + 2 * N`."""

CORE = {f"r{number}": number for number in range(16)}
CORE.update(sb=9, sl=10, fp=11, ip=IP, sp=SP, lr=LR, pc=PC)
NUMBERS: dict[str, tuple[int, ...]] = {name: (number,) for name, number in CORE.items()}
NUMBERS.update({f"s{n}": (S0 + n,) for n in range(32)})
NUMBERS.update({f"d{n}": (S0 + 2 * n, S0 + 2 * n + 1) for n in range(32)})

CALLEE_SAVED = mask_of([*range(4, 12), *range(S0 + 16, S0 + 32)])
ARGUMENTS = mask_of([*range(4), *range(S0, S0 + 16)])
VISIBLE = mask_of([*range(12), SP, *range(S0, S0 + 64)])
"""What another function may read. With -fipa-ra a caller can rely on any of these."""

CONDITIONS = {
    **dict.fromkeys(("eq", "ne", "mi", "pl"), NZ),
    **dict.fromkeys(("cs", "cc", "hs", "lo"), CARRY),
    **dict.fromkeys(("vs", "vc"), OVERFLOW),
    **dict.fromkeys(("hi", "ls"), NZ | CARRY),
    **dict.fromkeys(("ge", "lt", "gt", "le"), NZ | OVERFLOW),
}
_OPPOSITES = ("eq ne", "mi pl", "cs cc", "hs lo", "vs vc", "hi ls", "ge lt", "gt le")
OPPOSITE = {pair[:2]: pair[3:] for pair in _OPPOSITES}
OPPOSITE.update({second: first for first, second in OPPOSITE.items()})

_WORD = re.compile(r"(?<![#\w.:+-])-?([a-z]\w*)")
_SHIFTS = ("lsl", "lsr", "asr", "ror", "rrx")


def numbers_of(name: str) -> tuple[int, ...]:
    if name not in NUMBERS:
        raise NotUnderstoodError(name)
    return NUMBERS[name]


def registers_in(operands: list[str]) -> int:
    """The mask of all registers that these operands name, in addresses and shifts too."""
    words = _WORD.findall(", ".join(operands))
    return mask_of(number for word in words if word not in _SHIFTS for number in numbers_of(word))


def register_list(operand: str) -> list[int]:
    """The registers of a list such as `{r4, r6-r8}`, in ascending order."""
    if not operand.startswith("{") or not operand.endswith("}"):
        raise NotUnderstoodError(operand)
    numbers: list[int] = []
    for part in operand[1:-1].split(","):
        first, _, last = part.strip().partition("-")
        numbers += range(numbers_of(first)[0], numbers_of(last or first)[-1] + 1)
    return sorted(numbers)


def immediate(operand: str) -> int | None:
    """The value of an operand such as `#12`, or None if it is anything else."""
    try:
        return int(operand[1:], 0) if operand.startswith("#") else None
    except ValueError:
        return None
