"""Puts neighbouring Thumb functions into one section, so that they share pools and short jumps."""

from __future__ import annotations

from .model import Function, Program


def join_sections(program: Program) -> None:
    """Joins only local functions that have a section each, and that the link keeps together."""
    leaders: dict[tuple[frozenset[str], str], Function] = {}
    for function in program.functions():
        section = function.section
        if (
            section.pieces != 1
            or section.is_grouped
            or function.has_handlers
            or function.name in program.symbols.exported
            or not section.name.endswith(f".{function.name}")
        ):
            continue
        kind = section.name[: -len(function.name)]
        leader = leaders.setdefault((section.roots, kind), function)
        function.section, function.run = leader.section, leader.run
