"""C++ symbols as people read them."""

import ctypes
import functools
import os
from typing import Any


def demangle(symbol: str) -> str:
    """A suffix that LLVM added, such as `.12`, stays. So does what is no C++ name."""
    name, dot, suffix = symbol.partition(".")
    if not name.startswith("_Z") or (function := _demangler()) is None:
        return symbol
    if not (text := function(os.fsencode(name), None, None, None)):
        return symbol
    try:
        return os.fsdecode(ctypes.string_at(text)) + dot + suffix
    finally:
        ctypes.CDLL(None).free(ctypes.c_void_p(text))


def short_name(symbol: str) -> str:
    """The name as a source writes it, without its parameters."""
    return demangle(symbol).replace("(anonymous namespace)::", "").partition("(")[0]


@functools.cache
def _demangler() -> Any:
    """That of the C++ runtime, which numpy needs too."""
    try:
        function = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except OSError:
        return None
    function.restype = ctypes.c_void_p
    return function
