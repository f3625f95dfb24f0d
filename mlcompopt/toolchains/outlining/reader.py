"""Splits an assembly file into the functions that are understood, and the lines between them."""

from __future__ import annotations

import re

from .body import BodyReader
from .instruction import NotUnderstoodError
from .model import PREFIX, Function, Program, Section
from .pairs import pairs
from .riscv import RiscV
from .settings import Settings, base_name
from .symbols import Symbols, follow_references
from .target import Target
from .thumb import Thumb

_THUMB2 = re.compile(r"armv(6t2|7.*|8-[ar].*|8(\.1)?-m\.main.*)")
_THUMB1 = re.compile(r"armv(6s?-m|8-m\.base)")
_LABEL = re.compile(r"\s*([^\s:\"]+):")
_ORDINARY = re.compile(r"\.text(?:\.(?:unlikely|startup|hot|exit))?(?:\.(.+))?")
_STRINGS = ("\t.ascii\t", "\t.string\t")
_SAYS_NOTHING = (*_STRINGS, "\t.loc ", "\t.cfi_def", "\t.cfi_offset", "\t.file")
_DEBUG = (".debug", ".gnu.debuglto", ".gnu.lto")
_DEBUG_DATA = ("\t.byte", "\t.uleb", "\t.sleb", "\t.4byte", "\t.2byte", "\t.8byte", ".L")
_HEADER = re.compile(
    r"\t\.(align|p2align|glob[a]?l|weak|hidden|protected|internal|syntax|thumb|thumb_func|code"
    r"|arm|arch|arch_extension|fpu|cpu)([ \t].*)?"
)
_CONTEXT = (".arch", ".cpu", ".fpu", ".arch_extension", ".option")
_DECLARATIONS = (
    *(".hidden", ".protected", ".internal", ".local", ".type", ".size", ".ident", ".attribute"),
    *(".eabi_attribute", ".cfi_sections", ".syntax", ".align", ".p2align"),
    *(".thumb", ".thumb_func", ".code", ".arm"),
)
_SECTION_CHANGES = (
    *(".text", ".data", ".bss"),
    *(".section", ".pushsection", ".popsection", ".previous"),
)
_CHANGES_THE_LANGUAGE = (".macro", ".include", ".altmacro", ".subsection", ".req", ".end")


def read(text: str, settings: Settings) -> Program:
    """Raises `NotUnderstoodError` if the whole file has to stay as it is."""
    if f"\n{PREFIX}" in text or "__patchable_function_entries" in text:
        raise NotUnderstoodError("the file has been rewritten, or will be patched")
    try:
        return _FileReader(text, _target_of(text), settings).read()
    except (IndexError, ValueError) as error:
        raise NotUnderstoodError("a statement lacks an operand, or has too many") from error


def _target_of(text: str) -> Target:
    if found := re.search(r'^\t\.attribute arch, "rv32([ie])(.*)"$', text, re.MULTILINE):
        compressed = re.search(r"_c\d", found[2]) is not None
        return RiscV(compressed, found[1] == "e", "\n\t.option norelax\n" not in text)
    if found := re.search(r"^\t\.arch (armv\S+)$", text, re.MULTILINE):
        if _THUMB2.fullmatch(found[1]):
            return Thumb(is_thumb2=True)
        if _THUMB1.fullmatch(found[1]):
            return Thumb(is_thumb2=False)
    raise NotUnderstoodError("the target is not supported")


class _FileReader:
    def __init__(self, text: str, target: Target, settings: Settings) -> None:
        self.lines = text.split("\n")
        self.target, self.symbols = target, Symbols()
        self.program = Program(target, settings, self.symbols, [], "\t.cfi_" in text)
        self.has_eh_frame = "\t.cfi_sections\t.debug_frame\n" not in text
        self.bodies = BodyReader(target, self.symbols)
        self.untouched = {*settings.kept, *settings.discarded}
        self.hot, self.kept_starts = set(settings.hot), dict(settings.kept_starts)
        self.sections = {".text": Section(".text", "\t.text")}
        self.section = self.previous = self.sections[".text"]
        self.pushed: list[tuple[Section, Section]] = []
        self.runs: dict[Section, int] = {}
        self.context: dict[str, str] = {}
        self.first_context: dict[str, str] | None = None
        self.in_assembly = False

    def read(self) -> Program:
        lines, start, at = self.lines, 0, 0
        marker = f", {self.target.type_mark}function"
        while at < len(lines):
            line = lines[at]
            at += 1
            if line.startswith(_DEBUG_DATA) and self.section.name.startswith(_DEBUG):
                continue
            if not (line.startswith("\t.type\t") and line.endswith(marker)):
                self._scan(line)
                continue
            first = at - 1
            while first > start and _HEADER.fullmatch(lines[first - 1]):
                first -= 1
            function = self._function(line[7 : -len(marker)], first, at)
            if function:
                if lines[first - 1] == function.section.directive:
                    first -= 1
                # What is placed ahead of the function needs these directives too.
                context = [each for each in function.header if each.split()[0] in _CONTEXT]
                function.header = [each for each in function.header if each not in context]
                self.program.parts += [lines[start:first] + context, function]
                start = at = self.bodies.end
        self.program.parts.append(lines[start:])
        self._finish()
        return self.program

    def _function(self, name: str, first: int, label: int) -> Function | None:
        """The function whose header starts at line `first`, unless it has to stay as it is."""
        if self.first_context is None:
            self.first_context = dict(self.context)
        header = self.lines[first : label + 1]
        if (
            self.in_assembly
            or self.context != self.first_context
            or base_name(name) in self.untouched
            or not self._is_in_ordinary_section(name)
            or not header[-1].startswith(f"{name}:")
            or (isinstance(self.target, Thumb) and "\t.thumb_func" not in header)
        ):
            return None
        function = Function(name, self.section, 0, header, [], [], origin=name)
        try:
            self.bodies.read(function, self.lines, label + 1)
        except NotUnderstoodError:
            return None
        if self.section not in self.runs:
            self.runs[self.section] = self.program.next_number()
        function.run = self.runs[self.section]
        function.is_hot = base_name(name) in self.hot
        _fix_start(function, self.kept_starts.get(base_name(name), 0))
        if self.has_eh_frame and "\t.cfi_endproc" in function.footer:
            function.unwinding = "eh_frame"
        self.section.pieces += 1
        self.symbols.homes[name] = self.section
        for line in function.footer:
            if line.startswith(("\t.global", "\t.globl", "\t.weak")):
                self._scan(line)
            elif not line.startswith(("\t.size", "\t.section", ".L")):
                self.symbols.mention(self.section, line.partition(self.target.comment)[0])
        return function

    def _is_in_ordinary_section(self, name: str) -> bool:
        found = _ORDINARY.fullmatch(self.section.name)
        if not found or (found[1] and base_name(found[1]) != base_name(name)):
            return False
        return (
            self.section.name == ".text"
            or re.search(',"axG?",', self.section.directive) is not None
        )

    def _scan(self, line: str) -> None:
        """Follows a line that stays as it is."""
        if line.startswith(_STRINGS):
            self._note_bytes()
        if line.startswith(_SAYS_NOTHING):
            return
        if line.strip() in ("#APP", "#NO_APP"):
            self.in_assembly = line.strip() == "#APP"
        for statement in line.partition(self.target.comment)[0].split(";"):
            while label := _LABEL.match(statement):
                self.symbols.homes[label[1]] = self.section
                statement = statement[label.end() :]
            words = statement.split(None, 1)
            if words:
                self._scan_statement(words[0], words[1].strip() if words[1:] else "", line)

    def _scan_statement(self, word: str, rest: str, line: str) -> None:
        symbols = self.symbols
        if word in _SECTION_CHANGES:
            self._change_section(word, rest, line)
        elif word in (".global", ".globl", ".weak"):
            names = [name.strip() for name in rest.split(",")]
            symbols.exported.update(names)
            if word == ".weak":
                symbols.weak.update(names)
        elif word in (".set", ".thumb_set", ".equ", ".weakref"):
            alias, _, value = (part.strip() for part in rest.partition(","))
            if value.startswith(". "):
                symbols.homes[alias] = self.section
            else:
                symbols.aliases[alias] = value
                symbols.mentions[value] += 1
            if word == ".weakref":
                symbols.weak.update((alias, value))
        elif word in (".comm", ".lcomm"):
            symbols.aliases[rest.partition(",")[0]] = ""
        elif word in _CONTEXT:
            self._change_context(word, rest)
        elif word in _CHANGES_THE_LANGUAGE or rest.startswith(".req"):
            raise NotUnderstoodError(line)
        elif word not in _DECLARATIONS and not self.section.name.startswith(_DEBUG):
            symbols.mention(self.section, rest)
            self.section.is_closed |= "=" in rest
            self._note_bytes()

    def _note_bytes(self) -> None:
        """The section gets bytes that aren't counted, so distances across them are unknown."""
        self.section.pieces += 1
        self.runs.pop(self.section, None)

    def _change_context(self, word: str, rest: str) -> None:
        """Notes what changes the meaning of instructions, so that code moves only between likes."""
        if word == ".option":
            options = self.context.get(word, "")
            popped = options.rpartition(" push")[0]
            self.context[word] = popped if rest == "pop" else f"{options} {rest}"
        elif word == ".arch_extension":
            self.context[rest] = word
        else:
            self.context[word] = rest

    def _change_section(self, word: str, rest: str, line: str) -> None:
        if word == ".previous":
            self.section, self.previous = self.previous, self.section
        elif word == ".popsection":
            if not self.pushed:
                raise NotUnderstoodError(line)
            self.section, self.previous = self.pushed.pop()
        else:
            if word == ".pushsection":
                self.pushed.append((self.section, self.previous))
            if rest and not word.endswith("section"):
                raise NotUnderstoodError(line)
            name = rest.partition(",")[0].strip('" ') or word
            if name not in self.sections:
                self.sections[name] = Section(name, line, is_grouped="comdat" in line)
            elif "," in rest and "comdat" in line and line != self.sections[name].directive:
                raise NotUnderstoodError("two groups have sections of one name")
            self.section, self.previous = self.sections[name], self.section

    def _finish(self) -> None:
        """Does what needs all of the file's symbols."""
        symbols = self.symbols
        symbols.resolve_aliases()
        if "\t.option pic" in self.lines[:20]:
            # RISC-V's calls don't always show which callees a shared library can interpose.
            symbols.weak.update(symbols.exported & symbols.homes.keys())
        architecture = (line for line in self.lines[:20] if line.startswith("\t.attribute arch"))
        self.program.context = repr((sorted((self.first_context or {}).items()), *architecture))
        follow_references(self.program, self.bodies.labels, self.bodies.tables)
        symbols.find_roots(self.sections.values())


def _fix_start(function: Function, count: int) -> None:
    """Keeps these first instructions in place, and all that they lead to ahead of a later call."""
    following = dict(pairs(function.nodes))
    early = function.nodes[:-1][:count]
    seen = set(early)
    for node in early:
        node.instruction = node.instruction._replace(fixed=True)
        onward = [following[node]] if node.instruction.falls_through else []
        for each in (*node.destinations(), *onward):
            if each not in seen and each in following and not each.instruction.callee:
                seen.add(each)
                early.append(each)
