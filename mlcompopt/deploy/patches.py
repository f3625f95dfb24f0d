"""A policy's answers for C functions as attributes in their sources."""

import difflib
import re
from collections.abc import Iterator, Mapping

_NO_CODE = re.compile(
    r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|^[ \t]*#(?:\\\r?\n|[^\n])*""",
    re.S | re.M,
)
_INLINE = re.compile(r"\b(inline|__inline(__)?)\b\s*")


def with_answer(text: str, function: str, inline: bool) -> str | None:
    """None if the text has no plain definition of that function, as when a macro makes it."""
    code = _NO_CODE.sub(lambda found: " " * len(found[0]), text)
    arguments = r"\((?:[^(){};]|\((?:[^(){};]|\([^(){};]*\))*\))*\)"
    for found in re.finditer(rf"\b{re.escape(function)}\s*{arguments}\s*\{{", code):
        before = code[: found.start()]
        if before.count("{") == before.count("}"):
            start = max(before.rfind(";"), before.rfind("}")) + 1
            start += len(before[start:]) - len(before[start:].lstrip())
            return (
                text[:start] + _marked(text[start : found.start()], inline) + text[found.start() :]
            )
    return None


def diff(before: Mapping[str, str], after: Mapping[str, str]) -> Iterator[str]:
    """For `patch -p1`. The texts go by their paths below the project's folder."""
    for name in sorted(after):
        old, new = (re.findall(r"[^\n]*\n|[^\n]+", each[name]) for each in (before, after))
        end = "\t" if " " in name else ""
        for line in difflib.unified_diff(old, new, f"a/{name}{end}", f"b/{name}{end}"):
            yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def _marked(head: str, inline: bool) -> str:
    """A compiler warns of `noinline` beside `inline`, and of a static function that is unused."""
    if inline:
        return (
            f"__attribute__((always_inline)) {'' if _INLINE.search(head) else '__inline__ '}{head}"
        )
    if _INLINE.search(head) and re.search(r"\bstatic\b", head):
        return f"__attribute__((noinline, unused)) {_INLINE.sub('', head)}"
    return f"__attribute__((noinline)) {head}"
