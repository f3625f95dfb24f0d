"""What the driver flags of a user's build mean, and how clang spells those of GCC's."""

import os
import re
from collections.abc import Iterator, Sequence

from mlcompopt.base.errors import UserError
from mlcompopt.corpus.command import FlagEdits, Option, options
from mlcompopt.corpus.database import Invocation
from mlcompopt.toolchains.invocation import TAKES_VALUE

# These split a compile into several jobs, or put off its code generation until the link.
_NOT_ONE_STEP = re.compile(
    r"-flto(=.*)?|-f(whole-program-vtables|virtual-function-elimination|fat-lto-objects)"
    r"|--?save-temps(=.*)?|-fembed-bitcode.*|-fno-integrated-as|-no-integrated-(as|cpp)"
    r"|-emit-llvm|-S|-v|-o|-MJ.*"
)
_INPUT = re.compile(r"[^-].*\.(o|obj|a|so|c|cc|cpp|cxx|s|S)")
_LISTS = ("-fsanitize", "-fno-sanitize", "-fsanitize-trap", "-fsanitize-recover")
_ABOUT_SOURCE = re.compile(
    r"[^-]|-([DUFx]|I(?!-$)|W(?!a,)|M[FQT]|o.*\.o$|include|imacros|isystem|iquote|idirafter"
    r"|frandom-seed=|fmodule-(file|map-file|name|output)=|f[a-z]+-prefix-map=)"
)
_TARGET_OR_ABI = re.compile(
    r"--?target|-E[BL]$|-m(arch|cpu|mcu|abi|float-abi|fpu|cmodel|cmse|tp|dynconfig|regparm|rtd"
    r"|structure-size-boundary|double|int8|align-double|preferred-stack-boundary)(=|$)"
    r"|-m(16|32|64|x32|thumb|arm|(big|little)-endian|(hard|soft|single)-float)$"
    r"|-m.*long-double|-mfp16-format=alternative|-f(fixed-(?!point)|call-(used|saved)-|pack-struct"
    r"|short-|sso-struct|unsigned-bitfields|(pcc|reg)-struct-return|leading-underscore"
    r"|(wide-)?exec-charset|plugin=.*randomize_layout)"
)
# Each is tried only if clang refuses the flag as it is written.
_TRANSLATIONS = (
    (r"-mabi=lp64", "-mabi=aapcs"),  # On AArch64. RISC-V's clang takes it as it is.
    (r"-mfpu=auto", ""),
    (r"(-mcpu=.*)\.small-multiply", r"\1"),
    (r"(-march=armv7e-m)\+fpv5", r"\1 -mfpu=fpv5-sp-d16"),
    (r"(-march=armv7e-m)(\+fpv5)?\+fp\.dp", r"\1 -mfpu=fpv5-d16"),
    (r"-mindirect-branch=thunk-extern", "-mretpoline-external-thunk"),
    (r"-fmin-function-alignment=(\d+)", r"-falign-functions=\1"),
    (r"-fsanitize=bounds-strict", "-fsanitize=array-bounds"),
    *((f"-mpreferred-stack-boundary={n}", f"-mstack-alignment={1 << n}") for n in range(2, 8)),
)


def build_options(invocation: Invocation, source: str, edits: FlagEdits) -> list[Option]:
    """The command's options after the user's edits, for one job whose only input is `source`."""
    flags = list(invocation.flags)
    if "--" in flags:  # What follows it is all inputs, and more flags are to come.
        at = flags.index("--")
        flags[at:] = (f"./{name}" if name.startswith("-") else name for name in flags[at + 1 :])
    edited = edits.apply(_grouped(flags, invocation.directory, source))
    if all(option.words[0].startswith("-") for option in edited):
        raise UserError("its command doesn't name it as an input")
    one_step = (option for option in edited if not _NOT_ONE_STEP.fullmatch(option.words[0]))
    return [part for option in one_step for part in _parts(option)]


def is_about_source(option: Option) -> bool:
    """Whether it names the source, its headers, macros or warnings. Such a flag is never tried."""
    return _ABOUT_SOURCE.match(option.flag) is not None


def sets_target_or_abi(option: Option) -> bool:
    return _TARGET_OR_ABI.match(option.flag) is not None


def translation(option: Option) -> tuple[Option, ...] | None:
    """What says the same to clang. That is no flag at all where it is clang's default."""
    for pattern, replacement in _TRANSLATIONS:
        if match := re.fullmatch(pattern, str(option)):
            return tuple(options(match.expand(replacement).split()))
    return None


def _grouped(flags: Sequence[str], directory: str, source: str) -> Iterator[Option]:
    """The source stands alone and other inputs go, so that neither passes for a flag's value."""
    run: list[str] = []
    for before, word in zip(("", *flags), flags, strict=False):
        if word.startswith("-") or before in TAKES_VALUE:
            run.append(word)
        elif os.path.realpath(os.path.join(directory, word)) == source:
            yield from (*options(run), Option((word,)))
            run = []
        elif not _INPUT.fullmatch(word):
            run.append(word)
    yield from options(run)


def _parts(option: Option) -> list[Option]:
    """Takes a list apart, so that one item that clang refuses doesn't cost the others."""
    word = option.words[0]
    if len(option.words) > 1:
        return [option]
    if word.startswith("-Wa,"):
        # A listing's file differs for each source, which would make each command a new trial.
        items = (re.sub(r"^(-a[a-z]*)=.*", r"\1", item) for item in re.split(",(?=-)", word[4:]))
        return [Option((f"-Wa,{item}",)) for item in items]
    if option.name in _LISTS and "," in word:
        return [option.with_value(item) for item in word.partition("=")[2].split(",")]
    return [option]
