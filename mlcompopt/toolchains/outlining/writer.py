"""Writes a program back as assembly."""

from __future__ import annotations

import re

from .instruction import Flow
from .layout import Layout
from .model import Frame, Function, Node, Program, Section, Table
from .thumb import Thumb
from .unwinding import cfi_between, ehabi_directives

_BEFORE_RETURN = re.compile(r"(\.LVL\d+)-1\b")


def write(program: Program) -> str:
    return _Writer(program).write()


class _Writer:
    def __init__(self, program: Program) -> None:
        self.program, self.target = program, program.target
        self.functions = {function.name: function for function in program.functions()}
        self.labels: dict[Node, str] = {}
        self.layout = Layout(program, self.label_of) if isinstance(self.target, Thumb) else None
        self.lines: list[str] = []
        self.section: Section | None = None

    def label_of(self, node: Node) -> str:
        if node not in self.labels:
            self.labels[node] = f".Lo{len(self.labels)}"
        return self.labels[node]

    def write(self) -> str:
        program = self.program
        for function in self.functions.values():
            for node in function.nodes:
                for each in node.destinations():
                    self.label_of(each)
        if not program.has_cfi and any(f.is_outlined for f in self.functions.values()):
            self.lines.append("\t.cfi_sections\t.debug_frame")
        for part in program.parts:
            if isinstance(part, list):
                self.lines += part
                continue
            self.section = None
            for function in part.with_neighbours():
                self._write_function(function)
            if part.section is not self.section:
                self.lines.append(part.section.directive)
        return self._with_true_debug_information("\n".join(self.lines))

    def _with_true_debug_information(self, text: str) -> str:
        # `view 0` asserts that the address has moved on, which it may no longer have.
        if " view 0\n" in text:
            text = re.sub(r"(\n\t\.loc .* view )0(?=\n)", r"\1-0", text)
        # A range that ends within a removed call would end before it starts.
        gone = self.program.removed_returns
        if gone:
            text = _BEFORE_RETURN.sub(lambda end: end[1] if end[1] in gone else end[0], text)
        return text

    def _write_function(self, function: Function) -> None:
        lines, target = self.lines, self.target
        if function.section is not self.section:
            lines.append(function.section.directive)
            self.section = function.section
        lines += function.header
        frame = None
        if function.is_outlined and len(function.nodes) > 1:
            frame = self._start_outlined(function)
        for node in function.nodes:
            lines += node.notes
            if frame and node.frame != frame and node.instruction.text:
                lines += cfi_between(frame, node.frame, target)
                frame = node.frame
            if node in self.labels:
                lines.append(f"{self.labels[node]}:")
            if self.layout and node in self.layout.code:
                lines += self.layout.code[node]
            elif node.instruction.text:
                self._write_instruction(node, function)
            if node.table and node.table.section:
                self._write_table(node.table)
            if self.layout:
                lines += self.layout.pools.get(node, ())
        if frame:
            self._end_outlined(function)
        lines += function.footer

    def _write_instruction(self, node: Node, function: Function) -> None:
        instruction = node.instruction
        if function.falls_through and node is function.nodes[-2]:
            return
        if node.target:
            self.lines.append(f"\t{instruction.text} {self.labels[node.target]}")
            return
        self.lines.append(f"\t{instruction.text}")
        if instruction.flow is Flow.SWITCH and node.table and not node.table.section:
            self.lines.append(f"{node.table.label}:")
            self.lines += [f"\tc.j {self.labels[case]}" for case in node.table.cases]

    def _write_table(self, table: Table) -> None:
        base = f"-{table.label}" if table.relative else ""
        self.lines += [f"\t.pushsection\t{table.section}", "\t.align\t2", f"{table.label}:"]
        self.lines += [f"\t.word\t{self.labels[case]}{base}" for case in table.cases]
        self.lines.append("\t.popsection")

    def _start_outlined(self, function: Function) -> Frame:
        lines, target, name = self.lines, self.target, function.name
        lines += [f"\t.align\t{target.short // 2}", *target.mode]
        lines += [f"\t.type\t{name}, {target.type_mark}function", f"{name}:"]
        if function.unwinding in ("ehabi", "cantunwind"):
            lines += ["\t.fnstart", *ehabi_directives(function)]
        lines.append("\t.cfi_startproc")
        link = function.nodes[0].frame.link
        if link != target.link:
            lines.append(f"\t.cfi_return_column {target.dwarf_number(link)}")
        return Frame(link)

    def _end_outlined(self, function: Function) -> None:
        self.lines.append("\t.cfi_endproc")
        if function.unwinding in ("ehabi", "cantunwind"):
            self.lines.append("\t.fnend")
        self.lines.append(f"\t.size\t{function.name}, .-{function.name}")
