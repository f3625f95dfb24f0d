"""A program's own functions, instruction by instruction, read from the objects that it links."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlcompopt.measure.trial import Build, Object
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.binary.linkage import WEAK
from mlcompopt.toolchains.binary.listing import Instruction, ObjectCode
from mlcompopt.toolchains.configuration import stem

Listing = tuple[Instruction, ...]


class _Definition(NamedTuple):
    listing: Listing
    is_weak: bool


_known = weakref.WeakKeyDictionary[Object, dict[str, list[_Definition]]]()
_read = functools.lru_cache(16)(lambda path: ObjectCode(faults.retry(path.read_bytes)))


class Code:
    """Functions go by their `stem`. What is read of an object serves all builds that share it."""

    def __init__(self, build: Build) -> None:
        assert build.program is not None
        self._objects = build.program.code
        self.holders: defaultdict[str, list[Object]] = defaultdict(list)
        for each in self._objects:
            for name in {*map(stem, each.survey.functions or _read(each.file.path).functions)}:
                self.holders[name].append(each)

    def listings(self, name: str) -> list[Listing]:
        """Those of all functions of that name, and of their clones and parts."""
        return sorted(each.listing for each in self._definitions(name))

    def instructions(self, name: str) -> Sequence[Instruction]:
        """Of a template that several objects define, those of one copy, as the link keeps one."""
        definitions = self._definitions(name)
        weak = [each.listing for each in definitions if each.is_weak]
        kept = [each.listing for each in definitions if not each.is_weak] + weak[:1]
        return [each for listing in sorted(kept) for each in listing]

    def _definitions(self, name: str) -> list[_Definition]:
        found = []
        for each in self.holders.get(name, ()):
            if name not in (known := _known.setdefault(each, {})):
                code = _read(each.file.path)
                known[name] = [
                    _Definition(tuple(code.listing(symbol)), symbol.info >> 4 == WEAK)
                    for symbol in code.functions[name]
                ]
            found += known[name]
        return found

    def sections(self) -> Iterator[tuple[str, set[str]]]:
        """Each section of each object that has code, with its functions."""
        for each in self._objects:
            code, names = _read(each.file.path), defaultdict[str, set[str]](set)
            for name, symbols in code.functions.items():
                for symbol in symbols:
                    names[code.section_of(symbol)].add(name)
            yield from names.items()
