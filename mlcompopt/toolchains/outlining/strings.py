"""Moves a string into Thumb's literal pool, where it takes the place of its own address."""

from __future__ import annotations

import re
from collections.abc import Iterator

from .branches import estimate_offsets
from .model import Function, Node, Program, String
from .pairs import pairs

_LABEL = re.compile(r"(\.LC\d+):")
_TEXT = re.compile(r'\t\.ascii\t"((?:[^"\\]|\\.)*)"')
_CHARACTER = re.compile(r"\\[0-7]{1,3}|\\.|.")
_MERGEABLE = re.compile(r"\.rodata(\..*)?\.str1\.[14]")
_WIDEST_SPREAD = 1000
"""All loads must reach the one copy, so that the string still has a single address."""


def move_strings(program: Program) -> None:
    loads: dict[str, list[tuple[Function, Node]]] = {}
    for function in program.functions():
        for node in function.nodes:
            for name in node.instruction.symbols:
                loads.setdefault(name, []).append((function, node))
    found = list(_strings(program))
    merged = _merged_by_linker(["".join(characters) for _, _, _, characters in found])
    moved: list[tuple[list[str], slice]] = []
    for label, lines, place, characters in found:
        users = loads.get(label, [])
        if (
            not users
            or label in program.symbols.mentions
            or "".join(characters) in merged
            or len(characters) > program.settings.longest_string
            or not _can_all_reach(program, label, users)
        ):
            continue
        program.strings[label] = String(lines[place], len(characters))
        moved.append((lines, place))
        for _, node in users:
            instruction = node.instruction
            node.instruction = instruction._replace(text="adr" + instruction.text[3:])
    for lines, place in reversed(moved):
        del lines[place]


def _strings(program: Program) -> Iterator[tuple[str, list[str], slice, list[str]]]:
    """Each string constant's label, the lines that it is among, its place there, and its text."""
    for lines in program.parts:
        if not isinstance(lines, list):
            continue
        for start in [at for at, line in enumerate(lines) if line.startswith(".LC")]:
            label = _LABEL.fullmatch(lines[start])
            home = label and program.symbols.homes.get(label[1])
            if not label or not home or not _MERGEABLE.fullmatch(home.name):
                continue
            end, characters = start + 1, []
            while end < len(lines) and (text := _TEXT.fullmatch(lines[end])):
                characters += _CHARACTER.findall(text[1])
                end += 1
            is_padded = "".join(lines[end : end + 1]).startswith("\t.space")
            if characters[-1:] == ["\\000"] and not is_padded:
                yield label[1], lines, slice(start, end), characters


def _merged_by_linker(texts: list[str]) -> set[str]:
    """The strings that end another or end in another, of which the linker keeps one."""
    ends = sorted(text[::-1] for text in texts)
    return {text[::-1] for pair in pairs(ends) if pair[1].startswith(pair[0]) for text in pair}


def _can_all_reach(program: Program, label: str, users: list[tuple[Function, Node]]) -> bool:
    for _, node in users:
        if node.instruction.fixed:
            return False
        if not node.instruction.text.startswith("ldr") or node.instruction.literal != (label,):
            return False
    (function, first), (last_function, last) = users[0], users[-1]
    if first is last:
        return True
    if function is not last_function or not program.target.has_far_jump:
        return False
    offsets = estimate_offsets(function, program.target)
    return offsets[last.index] - offsets[first.index] <= _WIDEST_SPREAD
