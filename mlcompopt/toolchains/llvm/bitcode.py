"""What a bitcode file says of itself: that it is one, which LLVM wrote it, and from what source."""

import io
import os
import re
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

C_SUFFIXES = (".c", ".i")
"""Where nothing states the language, a source's name tells C."""
C_LANGUAGES = ("c", "cpp-output")

_MAGIC = b"BC\xc0\xde"
_WRAPPER_MAGIC = b"\xde\xc0\x17\x0b"  # Apple's targets put a header in front.
_IDENTIFICATION_BLOCK, _STRING_TABLE_BLOCK, _SYMBOL_TABLE_BLOCK = 13, 23, 25
_MAX_BLOCKS = 16
_WORDS = struct.Struct("<II")
_SOURCE_NAME_AT = 52  # In the symbol table's header: a place in the string table, and a length.
_SYMBOLS_AT = 28  # There too: their place in the symbol table, and their number.
_SYMBOL = struct.Struct("<II12xI")  # A name's place and length, and flags.
_RARE = struct.Struct("<16xII")  # Ends with a section's name. The next range of the header.
_VISIBILITY, _HAS_RARE, _UNDEFINED, _WEAK, _GLOBAL, _EXECUTABLE = 3, 4, 8, 16, 1 << 10, 1 << 13
_CHAR6 = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._"


class BitcodeSymbol(NamedTuple):
    name: str
    flags: int
    section: str

    @property
    def is_function(self) -> bool:
        return bool(self.flags & _EXECUTABLE)

    @property
    def is_defined(self) -> bool:
        return not self.flags & _UNDEFINED

    @property
    def is_public(self) -> bool:
        """Whether it is global and not weak, so that its object keeps it, called or not."""
        return self.flags & (_GLOBAL | _WEAK) == _GLOBAL

    @property
    def is_exported(self) -> bool:
        return self.is_public and not self.flags & _VISIBILITY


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


def is_c(path: Path) -> bool:
    """Whether this is bitcode that was made from C. False for whatever can't be read."""
    if not os.path.isfile(path):  # A pipe would block, or lose what the compiler is to read.
        return False
    try:
        with path.open("rb") as file:
            blobs = _blobs(file)
            file.seek(blobs[_SYMBOL_TABLE_BLOCK] + _SOURCE_NAME_AT)
            place, length = _WORDS.unpack(file.read(_WORDS.size))
            file.seek(blobs[_STRING_TABLE_BLOCK] + place)
            return os.fsdecode(file.read(min(length, 1 << 16))).endswith(C_SUFFIXES)
    except (OSError, KeyError, struct.error):
        return False


def symbol_names(path: Path) -> str:
    """A text that has the name of every symbol of the module in it, with nothing between them."""
    with path.open("rb") as file:
        file.seek(_blobs(file).get(_STRING_TABLE_BLOCK, 0))
        return os.fsdecode(file.read())


def mergeable_functions(path: Path) -> list[str]:
    """Those that the module defines, and others may too. Empty if it has no symbol table."""
    found = symbols(path.read_bytes())
    return [s.name for s in found if s.is_function and s.is_defined and s.flags & _WEAK]


def symbols(data: bytes) -> list[BitcodeSymbol]:
    """Those of a module's symbol table. Empty if it has none, or is no bitcode."""
    blobs = _blobs(io.BytesIO(data))
    try:
        names, table = blobs[_STRING_TABLE_BLOCK], blobs[_SYMBOL_TABLE_BLOCK]
        place, count, rare, _ = struct.unpack_from("<4I", data, table + _SYMBOLS_AT)

        def text(start: int, length: int) -> str:
            return os.fsdecode(data[names + start : names + start + length])

        found, rows = [], data[table + place : table + place + count * _SYMBOL.size]
        for start, length, flags in _SYMBOL.iter_unpack(rows):
            section = ""
            if flags & _HAS_RARE:
                section, rare = text(*_RARE.unpack_from(data, table + rare)), rare + _RARE.size
            found.append(BitcodeSymbol(text(start, length), flags, section))
    except (KeyError, struct.error):
        return []
    return found


def is_thin(data: bytes) -> bool | None:
    """Whether clang made this for ThinLTO or for full LTO. None if it made it for neither."""
    # Module flags tell. Their names are stored as plain bytes, ahead of the symbols' names.
    end = _blobs(io.BytesIO(data)).get(_SYMBOL_TABLE_BLOCK, 0)
    if data.find(b"EnableSplitLTOUnit", 0, end) < 0 or data.find(b"UnifiedLTO", 0, end) >= 0:
        return None
    return data.find(b"ThinLTOEnableSplitLTOUnit", 0, end) < 0


def _blobs(file: BinaryIO) -> dict[int, int]:
    """Where the bytes of each table start, by the kind of its block."""
    at = _origin(file)
    file.seek(at)
    if file.read(len(_MAGIC)) != _MAGIC:
        return {}
    at += len(_MAGIC)
    starts = {}
    for _ in range(_MAX_BLOCKS):
        file.seek(at)
        if len(head := file.read(16)) < 16:
            break
        entry, words = _WORDS.unpack_from(head)
        at += _WORDS.size + 4 * words
        # A table's block has 24 bits that announce a blob, its length, its padded bytes, and a
        # word that ends the block.
        length = _Bits(head[_WORDS.size + 3 :]).variable(6)
        starts[entry >> 2 & 0xFF] = at - 4 - (length + 3) // 4 * 4
    return starts


def _origin(file: BinaryIO) -> int:
    start = file.read(12)
    return int.from_bytes(start[8:], "little") if start.startswith(_WRAPPER_MAGIC) else 0


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(_origin(file))
        return file.read(128)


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
