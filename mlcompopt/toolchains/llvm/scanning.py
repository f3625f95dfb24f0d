"""Reads the `Traits` of the code that a command is about to compile or link.

Whatever goes wrong here is passed over: the command itself then fails, with its own message.
"""

import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.toolchains.configuration import Kind
from mlcompopt.toolchains.invocation import expanded, link_inputs, program_of
from mlcompopt.toolchains.llvm import bitcode
from mlcompopt.toolchains.llvm.traits import (
    HINTS,
    Traits,
    is_for_shared_library,
    makes_unwind_tables,
    modules_in,
    traits_of,
)

_WRITES = ("-dependency-file", "-MT", "-serialize-diagnostic-file", "-opt-record-file", "-o")
_TYPE_TESTS = (b"llvm.type.test", b"llvm.public.type.test", b"llvm.type.checked.load")
_ACTIONS = ("-emit-obj", "-S", "-emit-llvm", "-emit-llvm-bc")


class Scanner:
    """For one command of clang or lld, which runs in `directory`."""

    def __init__(
        self, argv: Sequence[str], directory: str = ".", finds_public: bool = False
    ) -> None:
        """Unless `finds_public` is set, `Traits.public` may lack the functions of C++ sources."""
        self._argv, self._directory, self._finds_public = argv, directory, finds_public

    def of_compile(self) -> Traits:
        found = traits_of(self._front_ends, any(map(is_for_shared_library, self._jobs)))
        return found._replace(has_unwind_tables=all(map(makes_unwind_tables, self._jobs)))

    def of_link(self) -> Traits:
        modules = [*self._front_ends, *modules_in(self.link_inputs())]
        return traits_of(modules, is_for_shared_library((self._jobs or [[]])[-1]))

    def link_inputs(self) -> list[str]:
        return [path for job in self._jobs[-1:] for path in link_inputs(job, self._directory)]

    def links_with_lld(self) -> bool:
        from mlcompopt.toolchains.driver import is_lld

        if [word for word in self._argv if word.startswith("-fuse-ld=")][-1:] == ["-fuse-ld=lld"]:
            return True
        return all(is_lld(program_of(job)[-1]) for job in self._jobs[-1:])

    @functools.cached_property
    def _jobs(self) -> list[list[str]]:
        from mlcompopt.toolchains.driver import planned_jobs

        argv = self._argv
        try:
            jobs = [list(argv)] if "-cc1" in argv[1:3] else planned_jobs(argv, self._directory)
        except UserError:
            return []
        return [list(expanded(job, self._directory)) for job in jobs]

    @functools.cached_property
    def _front_ends(self) -> list[bytes]:
        """Unoptimised bitcode of the sources that may have traits."""
        found: list[bytes] = []
        for job in self._jobs:
            if "-cc1" not in job or not any(word in _ACTIONS for word in job):
                continue
            sources = [word for before, word in zip(job, job[2:], strict=False) if before == "-x"]
            path = Path(self._directory, *sources[-1:])
            if not path.is_file():  # A pipe can be read only once.
                continue
            if bitcode.is_bitcode(path):
                found.append(path.read_bytes())
                continue
            words, options = [], iter(job[job.index("-cc1") :])
            for word in options:
                if word in _WRITES:
                    next(options, None)
                elif word not in _ACTIONS and not word.startswith("-ftime-trace"):
                    words.append(word)
            is_wheels = len(program_of(self._argv)) > 1
            start = program_of(self._argv) if is_wheels else job[: job.index("-cc1")]
            command = [*start, *words, "-w", "-o", "-"]
            # Parsing C++ takes long and few sources have traits, so there a quick look comes first.
            is_due = self._finds_public or "c++" not in job or is_for_shared_library(job)
            if is_due or HINTS.search(self._output([*command, "-E", "-P"])):
                found.append(self._output([*command, "-emit-llvm-bc", "-disable-llvm-passes"]))
        return found

    def _output(self, argv: Sequence[str]) -> bytes:
        import subprocess

        try:
            return subprocess.run(
                argv, cwd=self._directory, stdin=subprocess.DEVNULL, capture_output=True
            ).stdout
        except OSError:
            return b""


def tests_types(name: str) -> bool:
    """Whether an object or a library was compiled for CFI or whole-program vtables."""
    import mmap

    try:
        with open(name, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as f:
            content = mmap.mmap(f.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):  # The link will say what is wrong with it, if anything is.
        return False
    with content:
        has_bitcode = content[:4] in (b"BC\xc0\xde", b"!<ar")
        return has_bitcode and any(content.find(call) >= 0 for call in _TYPE_TESTS)


def kind_of_objects(objects: Iterable[str], asked: Kind) -> Kind:
    """Lld goes by the bitcode, whatever the link's flags ask for."""
    sorts = {bitcode.is_thin(module) for module in modules_in(objects)} - {None}
    return asked if len(sorts) != 1 else Kind.THIN if sorts.pop() else Kind.FULL
