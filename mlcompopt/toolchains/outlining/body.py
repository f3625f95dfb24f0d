"""Turns the lines of one function into nodes, with its literals and jump tables lifted out."""

from __future__ import annotations

import re

from .instruction import END, SYMBOL, Flow, Instruction, NotUnderstoodError
from .model import Frame, Function, Node, Table
from .symbols import Symbols
from .target import Target
from .thumb import Thumb

_EHABI = ("\t.fnstart", "\t.save ", "\t.vsave ", "\t.pad ", "\t.setfp ", "\t.movsp ")
_NOTES = ("\t.loc ", "\t.file ", "\t.cfi_", *_EHABI)
_EHABI_FOOTER = ("\t.cantunwind", "\t.fnend", "\t.personality")
_FOOTER = ("\t.cfi_endproc", ".LFE", "\t.size\t", "\t.global\t", "\t.globl\t", *_EHABI_FOOTER)
_NOTE_LABEL = re.compile(r"\.L(VL|BB|BE|BI|FB|DL|M|EHB|EHE)\d+:")
_CODE_LABEL = re.compile(r"(\.L(?:CB)?\d+):")
_TO_LABEL = re.compile(r"(.*?) ?(\.L(?:CB)?\d+)(?:\+(\d+))?")
_WORD = re.compile(rf"\.word (-?\d+|{SYMBOL.pattern}(?:[+-]\d+)?)")
_ALIGNMENT = re.compile(r"\.(?:p2)?align (\d)(,,\d+)?")
_SPECIAL = re.compile(r"\t@ (Naked|Interrupt|Fast Interrupt|ARM Exception|Stack Align|Non-secure)")
_THUMB2_SWITCH = re.compile(r"tbb \[pc, (\w+)\]|tbh \[pc, (\w+), lsl #1\]")
_THUMB2_WORD_SWITCH = re.compile(r"ldr pc, \[(\w+), (\w+), lsl #2\]")
_ENTRY = re.compile(r"\.(byte|2byte|word) \(?(\.L\d+)(?:\+1|(-\.L\d+)(?:\)/2)?)?")
_IN_FOOTER = re.compile(r"\t\.(?!type|inst)|\.L[A-Z]|\s*($|[@#])")
_WIDTHS = {"byte": 1, "2byte": 2, "word": 4}


class BodyReader:
    def __init__(self, target: Target, symbols: Symbols) -> None:
        self.target, self.symbols = target, symbols
        self.labels: dict[str, Node] = {}
        """The labels in the code of all functions that have been read."""
        self.tables: set[str] = set()
        self.end = 0
        """The number of the line after the function that was read last."""
        self._plain: dict[str, Instruction] = {}

    def read(self, function: Function, lines: list[str], start: int) -> None:
        """Fills in the function's nodes and footer, or raises `NotUnderstoodError`."""
        body = _Body(self.target, function, lines, start, self._plain)
        body.read()
        self.labels.update(body.labels)
        self.tables.update(table.label for table, _ in body.tables)
        self.end = body.at


class _Body:
    def __init__(
        self,
        target: Target,
        function: Function,
        lines: list[str],
        start: int,
        plain: dict[str, Instruction],
    ) -> None:
        self.target, self.function, self.lines, self.at = target, function, lines, start
        self.plain = plain
        """The instructions of lines that mean the same wherever they stand."""
        self.frame = Frame(target.link, None)
        self.notes: list[str] = []
        self.labels: dict[str, Node] = {}
        self.pools: dict[str, list[str]] = {}
        self.tables: list[tuple[Table, list[str]]] = []
        self.jumps: list[tuple[Node, str]] = []
        self.loads: list[tuple[int, str, int]] = []
        self.conditional = 0
        self.has_frame_comment = False

    def read(self) -> None:
        while not (line := self._peek()).startswith(_FOOTER):
            self.at += 1
            if not self.conditional and line in self.plain:
                self._add(self.plain[line])
            elif line.startswith(_NOTES) or _NOTE_LABEL.fullmatch(line):
                self.notes.append(line)
            elif text := self._normalised(line):
                self._statement(text, line)
            else:
                self._comment(line)
        self._add(END)
        self._read_footer()
        self._resolve()
        # GCC describes each frame in a comment, which a function in top-level assembly lacks.
        if self.conditional or (isinstance(self.target, Thumb) and not self.has_frame_comment):
            raise NotUnderstoodError(self.function.name)

    def _peek(self) -> str:
        if self.at >= len(self.lines):
            raise NotUnderstoodError("the function has no end")
        return self.lines[self.at]

    def _normalised(self, line: str) -> str:
        return " ".join(line.partition(self.target.comment)[0].split())

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Consumes the next line if it matches."""
        found = pattern.fullmatch(self._normalised(self._peek()))
        if found:
            self.at += 1
        return found

    def _add(self, instruction: Instruction) -> Node:
        node = Node(instruction, self.frame)
        if self.notes:
            node.notes, self.notes = self.notes, []
            for note in node.notes:
                if note.startswith(".LEH"):
                    node.starts_region |= note.startswith(".LEHB")
                    node.ends_region |= note.startswith(".LEHE")
                elif note.startswith(".L") and _CODE_LABEL.fullmatch(note):
                    self.labels[note[:-1]] = node
        self.function.nodes.append(node)
        return node

    def _comment(self, line: str) -> None:
        if _SPECIAL.match(line) or line.strip() == "#APP":
            raise NotUnderstoodError(line)
        if line.startswith("\t@ frame_needed = "):
            self.has_frame_comment = True
            self.function.has_frame_pointer = line.startswith("\t@ frame_needed = 1")
        self.function.is_nested |= line.startswith("\t@ Nested")

    def _statement(self, text: str, line: str) -> None:
        if _CODE_LABEL.fullmatch(text):
            self.notes.append(text)
        elif alignment := _ALIGNMENT.fullmatch(text):
            if not self._read_pool():
                self._add(Instruction(text, max(2 ** int(alignment[1]) - 2, 0), fixed=True))
        elif "mcount" in text:  # The profiler's routine changes the stack and the link register.
            raise NotUnderstoodError(text)
        elif text.startswith(".section "):
            self._read_data_table(line)
        elif not (isinstance(self.target, Thumb) and self._read_thumb_switch(text)):
            self._instruction(text, line)

    def _instruction(self, text: str, line: str) -> None:
        conditional = self.conditional > 0
        self.conditional -= conditional
        found = _TO_LABEL.fullmatch(text)
        if not found or found[1].startswith(("ll", "mov")):
            instruction = self.target.decode(text, conditional)
            self._add(instruction)
            if instruction.covers:
                self.conditional = instruction.covers
            elif not conditional:
                self.plain[line] = instruction
        elif found[1].startswith(("ldr", "vldr", "adr")):
            self.loads.append((len(self.function.nodes), found[2], int(found[3] or 0)))
            self._add(Instruction(found[1], 0, conditional=conditional))
        else:
            # Thumb-1 reaches a distant label with `bl`.
            instruction = self.target.decode("b" if found[1] == "bl" else found[1], conditional)
            if instruction.flow not in (Flow.JUMP, Flow.BRANCH) or found[3]:
                raise NotUnderstoodError(text)
            self.jumps.append((self._add(instruction), found[2]))

    def _read_pool(self) -> bool:
        start, words = self.at, []
        label = self._take(_CODE_LABEL)
        while label and (word := self._take(_WORD)):
            words.append(word[1])
        if not label or not words:
            self.at = start
            return False
        self.pools[label[1]] = words
        return True

    def _read_thumb_switch(self, text: str) -> bool:
        base, writes = "", 0
        if found := _THUMB2_SWITCH.fullmatch(text):
            index = found[1] or found[2]
        elif text.startswith("adr ") and (found := self._take(_THUMB2_WORD_SWITCH)):
            base, index = found[1], found[2]
            writes = self.target.register_mask(base)
        elif text.startswith("bl __gnu_thumb1_case_"):
            index, writes = "r0", self.target.decode(text).kills
        else:
            return False
        reads = self.target.register_mask(index)
        switch = Instruction(f"switch {index}", 4, reads, writes, writes, Flow.SWITCH, fixed=True)
        table = self._read_table(self._add(switch))
        table.index, table.base = index, base
        if self._normalised(self._peek()) == ".p2align 1":
            self.at += 1
        return True

    def _read_data_table(self, directive: str) -> None:
        """GCC puts the table right after its jump, but in a section of constants."""
        nodes = self.function.nodes
        if not nodes or nodes[-1].instruction.flow is not Flow.INDIRECT:
            raise NotUnderstoodError(directive)
        node = nodes[-1]
        reads = self.target.register_mask(node.instruction.text.split()[-1])
        node.instruction = node.instruction._replace(flow=Flow.SWITCH, reads=reads, fixed=True)
        self._read_table(node).section = directive.split(None, 1)[1]
        back = self._peek().replace(",", " ").split()
        if self.function.section.name not in back[:2]:
            raise NotUnderstoodError(directive)
        self.at += 1

    def _read_table(self, node: Node) -> Table:
        while not (label := self._take(_CODE_LABEL)):
            line = self._peek()
            if line.startswith(_NOTES) or _NOTE_LABEL.fullmatch(line):
                self.notes.append(line)
            elif self._normalised(line) and not _ALIGNMENT.fullmatch(self._normalised(line)):
                raise NotUnderstoodError(line)
            self.at += 1
        entries = []
        while entry := self._take(_ENTRY):
            entries.append(entry)
        if not entries or any(entry[3] not in (None, f"-{label[1]}") for entry in entries):
            raise NotUnderstoodError(label[1])
        node.table = Table([], _WIDTHS[entries[0][1]], label[1], relative=bool(entries[0][3]))
        self.tables.append((node.table, [entry[2] for entry in entries]))
        return node.table

    def _read_footer(self) -> None:
        function = self.function
        while not function.footer or not function.footer[-1].startswith("\t.size\t"):
            function.footer.append(self._peek())
            self.at += 1
        has_more_code = not all(map(_IN_FOOTER.match, function.footer))
        if has_more_code or len(function.nodes) < 2:
            raise NotUnderstoodError(function.name)
        if function.footer[-1] != f"\t.size\t{function.name}, .-{function.name}":
            raise NotUnderstoodError(function.name)
        function.has_handlers = any(
            line.startswith((".LLSDA", "\t.personality")) for line in function.footer
        )
        if "\t.fnend" in function.footer:
            function.unwinding = "cantunwind" if "\t.cantunwind" in function.footer else "ehabi"

    def _resolve(self) -> None:
        try:
            for node, label in self.jumps:
                node.target = self.labels[label]
            for table, labels in self.tables:
                table.cases = [self.labels[label] for label in labels]
            for at, label, offset in self.loads:
                self._resolve_load(at, self.pools[label][offset // 4 :], offset)
        except KeyError as error:
            raise NotUnderstoodError(f"the label {error} is elsewhere") from None
        for node in self.function.nodes:
            if node.instruction.symbols and not self.pools.keys().isdisjoint(
                node.instruction.symbols
            ):
                raise NotUnderstoodError("the address of a literal pool is taken")

    def _resolve_load(self, at: int, words: list[str], offset: int) -> None:
        node, following = self.function.nodes[at : at + 2]
        text = node.instruction.text
        register = text.split()[1].rstrip(",")
        count = 2 if text.startswith("adr") or register.startswith("d") else 1
        # Only the load that follows `adr` tells how much of the pool it stands for.
        pair_load = re.fullmatch(rf"ldrd.*, \[{register}\]", following.instruction.text)
        if offset % 4 or len(words) < count or (text.startswith("adr") and not pair_load):
            raise NotUnderstoodError(text)
        literal = ":".join(words[:count])
        node.instruction = self.target.decode(f"{text} ={literal}", node.instruction.conditional)
