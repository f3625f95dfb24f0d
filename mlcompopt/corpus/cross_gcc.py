"""What a cross GCC does unasked, and clang must be told: its target, its headers and its ABI."""

import contextlib
import os
import re
import shutil
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from mlcompopt.base.errors import UserError
from mlcompopt.corpus.command import Option
from mlcompopt.corpus.runner import Failure, Runner

_FINDS_HEADERS = re.compile(r"--sysroot|--?specs|-nostdinc|-B")
_SHAPES_ABI = re.compile(r"-m(?!llvm)|-E[BL]$|-f(no-)?(short-|(un)?signed-char)")
# A default counts only if the build has no flag that it could contradict.
_DEFAULTS = {
    "-march": ("-march", "-mcpu"),
    "-mabi": ("-mabi",),
    "-mfloat-abi": ("-mfloat-abi", "-mhard-float", "-msoft-float"),
    "-mfpu": ("-mfpu", "-march", "-mcpu"),
    "-mthumb": ("-mthumb", "-marm", "-march", "-mcpu"),
}
# The C library makes its types of these. On bare metal, GCC's `int32_t` is often `long`.
_INTEGER_TYPES = re.compile(r"__(U?INT(_LEAST|_FAST)?\d+|WINT)_((TYPE|MIN|MAX|WIDTH)__|C\(c\))")
_ABI_MACROS = (
    *(f"__SIZEOF_{name}__" for name in ("INT", "LONG", "POINTER", "DOUBLE", "LONG_DOUBLE")),
    *("__SIZEOF_WCHAR_T__", "__BYTE_ORDER__", "__CHAR_UNSIGNED__", "__ARM_SIZEOF_MINIMAL_ENUM"),
    *("__ARM_PCS_VFP", "__riscv_float_abi_soft", "__riscv_abi_rve", "__XTENSA_WINDOWED_ABI__"),
)


@dataclass(frozen=True)
class GccDefaults:
    """Flags that go before the build's own, so that clang does as this GCC does."""

    defaults: tuple[Option, ...] = ()
    preprocessor: tuple[str, ...] = ()
    macros: Mapping[str, str] = field(default_factory=dict, hash=False)
    """What GCC predefines. Empty if it couldn't be asked."""

    def require_same_abi(self, clang_macros: str) -> None:
        """Takes the output of clang's `-dM -E`."""
        ours = _macros(clang_macros)
        for name in _ABI_MACROS:
            gcc, clang = (macros.get(name, "undefined") for macros in (self.macros, ours))
            if gcc != clang:
                raise UserError(
                    f"clang would use another ABI than its GCC: {name} is {clang}, not {gcc}; "
                    "give the flag that sets it with --add_flags"
                )


def clang_target(gcc_target: str) -> str:
    """Clang wants a width in RISC-V's name, and then takes the true one from `-march`."""
    return re.sub(r"^riscv-.*", "riscv32-unknown-elf", gcc_target)


class CrossGccs:
    """Asks each cross GCC once for each choice of CPU and library."""

    def __init__(self) -> None:
        self._defaults: dict[Hashable, GccDefaults] = {}

    def defaults(self, runner: Runner, given: Sequence[Option], is_cxx: bool) -> GccDefaults:
        invocation = runner.invocation
        if not (invocation.is_gcc and invocation.target):
            return GccDefaults()
        asked = [o for o in given if _FINDS_HEADERS.match(o.flag) or _SHAPES_ABI.match(o.words[0])]
        name = invocation.compiler
        name = os.path.join(invocation.directory, name) if os.sep in name else name
        program = shutil.which(name, path=runner.environment.get("PATH"))
        key = (program, invocation.target, is_cxx, *asked)
        if key not in self._defaults:
            answer = _ask(runner, program, asked, is_cxx) if program else ""
            self._defaults[key] = _defaults(invocation.target, asked, answer)
        return self._defaults[key]


def _ask(runner: Runner, program: str, asked: Sequence[Option], is_cxx: bool) -> str:
    def ask(flags: Sequence[Option], *more: str) -> str:
        words = (word for option in flags for word in option.words)
        language = "c++" if is_cxx else "c"
        return runner.run([program, *words, "-E", "-v", *more, "-x", language, os.devnull])

    with contextlib.suppress(Failure):
        return ask(asked, "-dM")
    # The user may have added a flag that only clang has. GCC can still tell of its headers.
    with contextlib.suppress(Failure):
        answer = ask([option for option in asked if _FINDS_HEADERS.match(option.flag)])
        return answer.replace("COLLECT_GCC_OPTIONS", "")
    return ""


def _defaults(target: str, given: Sequence[Option], answer: str) -> GccDefaults:
    macros = _macros(answer)
    names = {option.name for option in given}
    defaults = []
    if not target.startswith(f"{os.uname().machine}-linux"):
        line = answer.partition("COLLECT_GCC_OPTIONS=")[2].partition("\n")[0]
        for option in (Option((flag,)) for flag in re.findall(r"'(-m[^']*)'", line)):
            if option.name in _DEFAULTS and names.isdisjoint(_DEFAULTS[option.name]):
                defaults.append(option)
    # Espressif's GCCs are each made for one CPU, and clang's generic Xtensa calls another way.
    if (chip := re.match(r"xtensa-(esp32\w*)-", target)) and "-mcpu" not in names:
        defaults.append(Option((f"-mcpu={chip[1]}",)))
    if macros:
        has_short_enums = macros.get("__ARM_SIZEOF_MINIMAL_ENUM") == "1"
    else:
        is_bare_arm = re.fullmatch(r"arm\w*-\w+-eabi(hf)?", target) is not None
        has_short_enums = is_bare_arm and Option(("-mabi=aapcs-linux",)) not in given
    if has_short_enums and names.isdisjoint(("-fshort-enums", "-fno-short-enums")):
        defaults.append(Option(("-fshort-enums",)))

    preprocessor = [] if "-nostdinc" in names else list(_header_flags(answer))
    if "linux" not in target:
        preprocessor += (f"-D{k}={v}" for k, v in macros.items() if _INTEGER_TYPES.fullmatch(k))
    return GccDefaults(tuple(defaults), tuple(preprocessor), macros)


def _header_flags(answer: str) -> Iterator[str]:
    listing = answer.partition("<...> search starts here:\n")[2].partition("\nEnd of")[0]
    if listing:
        yield "-nostdlibinc"
    for line in listing.splitlines():
        folder = os.path.realpath(line.strip())
        # Clang brings its own stddef.h and intrinsics.
        if not re.search(r"/gcc(-cross)?/[^/]+/[^/]+/include(-fixed)?$", folder):
            yield from ("-isystem" if "/c++/" in f"{folder}/" else "-idirafter", folder)


def _macros(output: str) -> dict[str, str]:
    return dict(re.findall(r"^#define (\S+) (.*)$", output, re.M))
