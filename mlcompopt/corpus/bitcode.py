"""Reads the start of a bitcode file: whether it is one, and which LLVM wrote it."""

import re
from pathlib import Path

_MAGIC = b"BC\xc0\xde"
_WRAPPER_MAGIC = b"\xde\xc0\x17\x0b"  # Apple's targets put a header in front.
_IDENTIFICATION_BLOCK = 13
_CHAR6 = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._"


def is_bitcode(path: Path) -> bool:
    return _start(path).startswith(_MAGIC)


def producer_version(path: Path) -> int | None:
    """The major version of the LLVM that wrote the file, if the file says."""
    start = _start(path)
    # After the magic come a block's kind, its length, and then its content.
    if int.from_bytes(start[4:6], "little") >> 2 & 0xFF != _IDENTIFICATION_BLOCK:
        return None
    bits = _Bits(start[12:])
    # LLVM always defines one abbreviation here, for a code and an array of 6-bit characters, and
    # uses it unless the version has a character outside that set.
    bits.fixed(5 + 5 + 9 + 4 + 4)
    if bits.fixed(5) == 4:
        text = "".join(_CHAR6[bits.fixed(6)] for _ in range(min(bits.variable(6), 32)))
    else:
        bits.variable(6)
        text = "".join(chr(bits.variable(6) & 0x7F) for _ in range(min(bits.variable(6), 32)))
    match = re.match(r"LLVM(\d+)\.", text)
    return int(match[1]) if match else None


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(128)
        if start.startswith(_WRAPPER_MAGIC):
            file.seek(int.from_bytes(start[8:12], "little"))
            return file.read(128)
    return start


class _Bits:
    """LLVM's bit stream. Past its end, it reads as zeros."""

    def __init__(self, data: bytes) -> None:
        self._rest = int.from_bytes(data, "little")

    def fixed(self, width: int) -> int:
        self._rest, value = divmod(self._rest, 1 << width)
        return value

    def variable(self, width: int) -> int:
        more, value = divmod(self.fixed(width), 1 << width - 1)
        return value | self.variable(width) << width - 1 if more else value
