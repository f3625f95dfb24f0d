"""Finds the code and the data that an attribute or a linker script has put somewhere."""

import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Iterator

from mlcompopt.measure.guards.code import Code
from mlcompopt.measure.guards.facts import BinaryFacts
from mlcompopt.measure.trial import Program
from mlcompopt.toolchains.configuration import stem

_USUAL_CODE = re.compile(r"\.text(?:\.(?:startup|exit|hot|unlikely|split))?(?:\.(.*))?")
_USUAL_DATA = re.compile(r"\.(s?rodata|s?data|s?bss|tdata|tbss|literal|progmem|s?data2)\b.*|COMMON")
_COMPILERS_OWN = re.compile(
    r"\.text(\.(startup|exit|hot|unlikely|split|sorted))?(\.?\*)?|\.s?rodata\.(str|cst).*"
    r"|\.data\.rel.*|\.(ARM|eh_frame|gcc_except|debug|comment|note|gnu|i?got|i?plt|rel|dyn|hash"
    r"|interp|xt\.|riscv|llvm|(pre)?init_array|fini_array|[cd]tors|sframe|stab|v4_bx|glue|vfp11).*"
)
"""Sections that a compiler or a linker fills as it sees fit.

Scripts name them, and place nothing.
"""


def placed_functions(program: Program, facts: BinaryFacts, code: Code) -> Iterator[tuple[str, str]]:
    """Each with where it has been put."""
    is_named = _named_by(program)
    for section, names in code.sections():
        usual = _USUAL_CODE.fullmatch(section)
        is_own = usual and (usual[1] is None or stem(usual[1]) in names)
        if not is_own or is_named(section):
            yield from ((name, section) for name in names)
    files = [
        word for word in program.link.script_words if re.search(r"\w.*\.(o|obj|a)\b|\w:", word)
    ]
    spans = [
        range(each.address, each.address + each.size)
        for each in program.link.map.sections
        if files and any(_is_file(word, each.file, each.member) for word in files)
    ]
    for number, node in enumerate(facts.nodes):
        if node.section and (facts.place(number) or any(node.start in span for span in spans)):
            yield from ((name, node.section) for name in facts.keys[number])


def placed_data(program: Program, facts: BinaryFacts) -> Counter[str]:
    """The bytes of each section of data that has a name of its own, as those under `KEEP` have."""
    is_named, sizes = _named_by(program), Counter[str]()
    starts = {node.start for node in facts.nodes if node.section}
    for each in program.link.map.sections:
        is_usual = _USUAL_DATA.fullmatch(each.name) or _USUAL_CODE.fullmatch(each.name)
        is_data = each.output in facts.loaded_sections and each.address not in starts
        if is_data and not _COMPILERS_OWN.fullmatch(each.name):
            sizes[each.name] += each.size if not is_usual or is_named(each.name) else 0
    return +sizes


def _named_by(program: Program) -> Callable[[str], bool]:
    """Tells whether a script has a pattern for this section that isn't for all of its sort."""
    words = [word for word in program.link.script_words if re.match(r"\*?\.\w+\.\*?\w", word)]
    patterns = [fnmatch.translate(word) for word in words if not _COMPILERS_OWN.fullmatch(word)]
    either = re.compile("|".join(patterns) or "(?!)")
    return lambda section: bool(either.match(section))


def _is_file(pattern: str, path: str, member: tuple[str, str] | None) -> bool:
    """By the last parts of the paths, since a replay has other folders."""
    library, colon, name = pattern.rpartition(":")
    own = member or ("", path.rpartition("/")[2])
    if colon:
        return all(
            fnmatch.fnmatchcase(each, wanted.rpartition("/")[2] or "*")
            for each, wanted in zip(own, (library, name), strict=True)
        )
    spellings = (*own, path, path.removeprefix("./"))
    return any(fnmatch.fnmatchcase(each, name) for each in spellings) or path.endswith(f"/{name}")
