"""Reads the `Traits` of the code that a command is about to compile or link.

Whatever goes wrong here is passed over: the command itself then fails, with its own message.
"""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.toolchains.llvm import bitcode
from mlcompopt.toolchains.llvm.traits import (
    HINTS,
    Traits,
    is_for_shared_library,
    makes_unwind_tables,
    modules_in,
    traits_of,
)
from mlcompopt.toolchains.tuning import Kind

_WRITES = ("-dependency-file", "-MT", "-serialize-diagnostic-file", "-opt-record-file", "-o")
_ACTIONS = ("-emit-obj", "-S", "-emit-llvm", "-emit-llvm-bc")


def of_compile(argv: Sequence[str]) -> Traits:
    jobs = _jobs(tuple(argv))
    found = traits_of(_front_ends(tuple(argv)), any(map(is_for_shared_library, jobs)))
    return found._replace(has_unwind_tables=all(map(makes_unwind_tables, jobs)))


def of_link(argv: Sequence[str]) -> Traits:
    link = (_jobs(tuple(argv)) or [[]])[-1]
    modules = [*_front_ends(tuple(argv)), *modules_in(_inputs(link))]
    return traits_of(modules, is_for_shared_library(link))


def links_with_lld(argv: Sequence[str]) -> bool:
    from mlcompopt.toolchains.driver import is_lld

    return all(is_lld(job[0]) for job in _jobs(tuple(argv))[-1:])


def kind_of_objects(objects: Iterable[str], asked: Kind) -> Kind:
    """Lld goes by the bitcode, whatever the link's flags ask for."""
    sorts = {bitcode.is_thin(module) for module in modules_in(objects)} - {None}
    return asked if len(sorts) != 1 else Kind.THIN if sorts.pop() else Kind.FULL


@functools.cache
def _jobs(argv: tuple[str, ...]) -> list[list[str]]:
    from mlcompopt.toolchains.driver import planned_jobs
    from mlcompopt.toolchains.invocation import expanded

    try:
        jobs = [list(argv)] if "-cc1" in argv[1:3] else planned_jobs(argv)
    except UserError:
        return []
    return [list(expanded(job)) for job in jobs]


@functools.cache
def _front_ends(argv: tuple[str, ...]) -> list[bytes]:
    """Unoptimised bitcode of the sources that may have traits."""
    found: list[bytes] = []
    for job in _jobs(argv):
        if "-cc1" not in job or not any(word in _ACTIONS for word in job):
            continue
        sources = [word for before, word in zip(job, job[2:], strict=False) if before == "-x"]
        if not sources or not os.path.isfile(sources[-1]):  # A pipe can be read only once.
            continue
        if bitcode.is_bitcode(Path(sources[-1])):
            found += modules_in(sources[-1:])
            continue
        words, options = [], iter(job[job.index("-cc1") :])
        for word in options:
            if word in _WRITES:
                next(options, None)
            elif word not in _ACTIONS and not word.startswith("-ftime-trace"):
                words.append(word)
        start = argv[:2] if argv[1:2] == ("clang",) else job[: job.index("-cc1")]
        command = [*start, *words, "-w", "-o", "-"]
        # Parsing C++ takes long and few sources have traits, so there a quick look comes first.
        is_due = "c++" not in job or is_for_shared_library(job)
        if is_due or HINTS.search(_output([*command, "-E", "-P"])):
            found.append(_output([*command, "-emit-llvm-bc", "-disable-llvm-passes"]))
    return found


def _output(argv: Sequence[str]) -> bytes:
    import subprocess

    try:
        return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True).stdout
    except OSError:
        return b""


def _inputs(link: Sequence[str]) -> Iterator[str]:
    """The words that may be files, and the static libraries that `-l` names."""
    folders, libraries, words = [], [], iter(link[1:])
    for word in words:
        if word == "-o":
            next(words, None)
        elif word.startswith("-L"):
            folders.append(word[2:] or next(words, ""))
        elif word.startswith("-l"):
            libraries.append(word[2:] or next(words, ""))
        elif not word.startswith("-"):
            yield word
    for name in libraries:
        file = name[1:] if name.startswith(":") else f"lib{name}.a"
        paths = (os.path.join(folder, file) for folder in folders)
        yield next(filter(os.path.isfile, paths), "")
