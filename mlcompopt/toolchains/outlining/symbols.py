"""A file's symbols: where each is defined, how it binds, and what refers to it."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from .instruction import SYMBOL, Flow
from .model import Node, Program, Section

_COLLECTABLE = re.compile(r"\.(text|s?rodata|s?data|s?bss)(\..*)?")
_MOST_ROOTS = 8


class Symbols:
    def __init__(self) -> None:
        self.homes: dict[str, Section] = {}
        self.exported: set[str] = set()
        self.weak: set[str] = set()
        self.aliases: dict[str, str] = {}
        self.mentions: Counter[str] = Counter()
        """How often each is named outside debug information and the code that is understood."""
        self.references: defaultdict[Section, set[str]] = defaultdict(set)

    def mention(self, section: Section, text: str) -> None:
        names = SYMBOL.findall(text)
        self.mentions.update(names)
        self.references[section].update(names)

    def resolve_aliases(self) -> None:
        for alias, name in self.aliases.items():
            for _ in range(len(self.aliases)):
                if name not in self.aliases:
                    break
                name = self.aliases[name]
            if name in self.homes:
                self.homes[alias] = self.homes[name]

    def is_private_to_group(self, name: str) -> bool:
        """Only code in the same COMDAT group may refer to it."""
        return name in self.homes and self.homes[name].is_grouped and name not in self.exported

    def is_foreign(self, name: str) -> bool:
        """It means the same in every file that doesn't define it."""
        return not (name in self.homes or name in self.aliases or name in self.weak)

    def find_roots(self, sections: Iterable[Section]) -> None:
        """Works out, for each section, which others keep it from --gc-sections.

        A root is a section that the link may keep for reasons outside this file. Sections with
        the same roots are kept or dropped together.
        """
        sections = list(sections)
        uses = {
            section: {self.homes[n] for n in self.references[section] if n in self.homes}
            for section in sections
        }
        used = {other for section in sections for other in uses[section] if other is not section}
        roots = {self.homes[name] for name in self.exported if name in self.homes}
        roots.update(s for s in sections if s not in used or not _COLLECTABLE.fullmatch(s.name))
        pending = [section for section in sections if section in roots]
        for section in pending:
            section.roots = frozenset([section.name])
        while pending:
            section = pending.pop()
            for other in uses[section] - roots:
                if len(other.roots) <= _MOST_ROOTS and not section.roots <= other.roots:
                    other.roots |= section.roots
                    pending.append(other)
        for section in sections:
            # With too many roots to follow, it is only known to be kept together with itself.
            if not 0 < len(section.roots) <= _MOST_ROOTS:
                section.roots = frozenset([section.name])


def follow_references(program: Program, labels: dict[str, Node], tables: set[str]) -> None:
    """Notes what the code refers to, and fixes the instructions that can't leave their function.

    `labels` are those in the code, and `tables` those of its jump tables.
    """
    symbols, scratch = program.symbols, program.target.call_scratch
    functions = program.functions()
    without_chain = {f.name for f in functions if not f.is_nested} - symbols.weak
    taken = set(symbols.mentions)
    for function in functions:
        references = symbols.references[function.section]
        for node in function.nodes:
            instruction = node.instruction
            if not instruction.callee and not instruction.symbols:
                continue
            names = (instruction.plain_callee,) if instruction.callee else instruction.symbols
            references.update(names)
            taken.update(instruction.symbols)
            if scratch and instruction.callee in without_chain:
                node.instruction = instruction._replace(reads=instruction.reads & ~scratch)
            for name in names:
                # The linker turns a call of a missing weak function into a `nop`, and a jump too.
                is_missing = name in symbols.weak and name not in symbols.homes
                if (
                    name in labels
                    or name in tables
                    or symbols.is_private_to_group(name)
                    or (is_missing and instruction.flow is not Flow.NEXT)
                ):
                    node.instruction = instruction._replace(fixed=True)
    for name in taken & labels.keys():
        labels[name].is_entry = True
