"""Finds the policy's shared sequences in a file, and makes the functions that the linker merges.

A shared sequence is a list of lines. The first is `tail`, or `link N` for one that is called and
returns through register N. The others are its instructions, in which `.+N` is the Nth one on.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence

from .extraction import body_of, unwinding_of
from .instruction import Instruction
from .model import PREFIX, Function, Program, Section
from .planning import Plan
from .repeats import Finder, Place, Repeat, Step


def lines_of(plan: Plan) -> tuple[str, ...]:
    return ("tail" if plan.link is None else f"link {plan.link}", *map(_line, plan.steps))


def _line(step: Step) -> str:
    text = step.instruction.text
    return text if step.distance is None else f"{text} .{step.distance:+d}"


def is_portable(program: Program, instruction: Instruction) -> bool:
    """Whether the instruction means the same in other files."""
    names = (instruction.plain_callee,) if instruction.callee else instruction.symbols
    return all(map(program.symbols.is_foreign, names))


class Catalogue:
    """The shared sequences as a tree, from their last lines to their first."""

    def __init__(self, sequences: Sequence[Sequence[str]] = ()) -> None:
        self.earlier: dict[str, Catalogue] = {}
        for lines in sequences:
            node = self
            for line in reversed(lines):
                node = node.earlier.setdefault(line, Catalogue())

    def repeats(
        self, program: Program, finder: Finder, anchors: dict[int, list[Place]]
    ) -> Iterator[tuple[Repeat, int | None]]:
        """Each sequence that the file has, even once, with its link register."""
        links = {None: "tail"} if finder.tails else {n: f"link {n}" for n in program.target.links}
        pending: list[tuple[Catalogue, Repeat | None, int, dict[int, list[Place]]]]
        pending = [(self, None, 0, anchors)] if self.earlier else []
        while pending:
            node, rest, needed, groups = pending.pop()
            for number, places in groups.items():
                step = finder.steps[number]
                child = node.earlier.get(_line(step))
                if not child or step.exit or not is_portable(program, step.instruction):
                    continue
                repeat = finder.extended(rest, number, places)
                if repeat is None:
                    continue
                now_needed = max(needed, repeat.length + step.before)
                for link, line in links.items():
                    if line in child.earlier and repeat.length >= now_needed:
                        yield repeat, link
                pending.append((child, repeat, now_needed, finder.extensions(places)))


def shared_function(program: Program, plan: Plan, users: list[Function]) -> Function:
    """The file's copy of a shared sequence. Copies with one name can stand in for each other."""
    lines, unwinding = lines_of(plan), unwinding_of(users)
    content = repr((program.context, unwinding, lines, [step.frame for step in plan.steps]))
    name = PREFIX + hashlib.sha256(content.encode(errors="replace")).hexdigest()[:16]
    if name not in program.shared:
        flags = f'"axG",{program.target.type_mark}progbits,{name},comdat'
        section = Section(f".text.{name}", f"\t.section\t.text.{name},{flags}", is_grouped=True)
        header = [f"\t.weak\t{name}", f"\t.hidden\t{name}"]
        nodes = body_of(plan, program.target)
        function = Function(name, section, program.next_number(), header, nodes, [], unwinding)
        function.origin = users[0].origin
        function.is_outlined = function.is_final = True
        function.live_at_exit = -1  # Callers in other files may rely on anything.
        users[0].behind.append(function)
        program.shared[name] = function, lines
    return program.shared[name][0]
