"""Asks clang's driver (`-###`) which `-cc1` line a build's compile means."""

import os
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from mlcompopt.base.errors import UserError
from mlcompopt.corpus.build_flags import build_options, is_about_source
from mlcompopt.corpus.command import OURS_TO_SET, FlagEdits, Option, options
from mlcompopt.corpus.cross_gcc import CrossGccs, clang_target
from mlcompopt.corpus.refusals import Refusals
from mlcompopt.corpus.runner import Failure, Runner
from mlcompopt.toolchains.llvm.clang import Clang

_LANGUAGES = ("c", "c++", "objective-c", "objective-c++", "cpp-output", "c++-cpp-output")
_JOB = re.compile(r'^(?: "(?:[^"\\]++|\\.)*+")++$', re.S | re.M)
_JOB_WORD = re.compile(r'"((?:[^"\\]++|\\.)*+)"', re.S)
# Warnings differ between compilers, and some of clang's are errors by default.
_QUIET = ("-w", "-Wno-everything", "-fno-color-diagnostics")
_FORCED_HEADERS = ("-include", "--include", "-imacros", "--imacros", "-include-pch")
_FOR_MODULE_UNITS = (
    "-fmodules-reduced-bmi",
    "-fexperimental-modules-reduced-bmi",
    "-fmodule-output",
)
_TRIAL_SOURCE = "int f(int x) { return x + 1; }\n"


@dataclass(frozen=True)
class Cc1Line:
    """A `-cc1` line, less its action and outputs."""

    options: tuple[Option, ...]
    language: str
    source: str


@dataclass(frozen=True)
class Plan:
    job: Cc1Line
    dropped_flags: tuple[str, ...]
    translated_flags: tuple[tuple[str, str], ...]


class Translator:
    """Plans the compiles of one build for one clang, from any number of threads."""

    def __init__(self, toolchain: Clang, level: str | None, edits: FlagEdits) -> None:
        self._toolchain, self._edits = toolchain, edits
        self._level = (level,) if level else ()
        self._refusals = Refusals(required=list(options(edits.add)))
        self._gccs = CrossGccs()
        self._same_abi: set[Hashable] = set()

    def plan(self, source: str, runner: Runner) -> Plan:
        """Raises a `UserError` that says why, if the compile can't give a module."""
        invocation = runner.invocation
        start = [*self._toolchain.driver, f"--driver-mode={'g++' if invocation.is_cxx else 'gcc'}"]
        if invocation.target:
            start.append(f"--target={clang_target(invocation.target)}")
        given = build_options(invocation, source, self._edits)
        gcc = self._gccs.defaults(runner, given, invocation.is_cxx or not source.endswith(".c"))
        defaults = [option for option in gcc.defaults if not option.is_any_of(self._edits.delete)]
        given = [*defaults, *given]
        # Of the flags about the source, a trial needs only those that decide its language.
        inputs = [o for o in given if o.words[0].startswith("-x") or o.words[0][:1] != "-"]
        tried = [option for option in given if not is_about_source(option)]

        def try_out(flags: Iterable[Option], *action: str) -> str:
            job = self._job(start, [*flags, *inputs], source, runner)
            (trivial := runner.scratch / "trial").write_text(_TRIAL_SOURCE)
            left_out = (*_FORCED_HEADERS, *_FOR_MODULE_UNITS)
            kept = (option for option in job.options if option.name not in left_out)
            argv = [*self._toolchain.clang, "-cc1", *words_of(kept), *action]
            return runner.run([*argv, "-x", job.language, str(trivial)])

        def trial(flags: Sequence[Option]) -> str | None:
            try:
                try_out(flags, "-emit-obj", "-o", os.devnull)
            except Failure as failure:
                return "\n".join(re.findall(r"error: (.*)", failure.output)) or str(failure)
            return None

        languages = (option for option in inputs if option.words[0].startswith("-x"))
        context = (*start, invocation.directory, os.path.splitext(source)[1], *languages)
        changes = self._refusals.find(context, tried, trial)
        taken = [new for old in given for new in changes.get(old, (old,)) or ()]
        if gcc.macros and (key := (context, invocation.compiler, *tried)) not in self._same_abi:
            flags = (option for option in taken if not is_about_source(option))
            gcc.require_same_abi(try_out(flags, "-E", "-dM"))
            self._same_abi.add(key)

        translated = [(str(old), " ".join(words_of(new))) for old, new in changes.items() if new]
        if defaults:
            implied = words_of(option for option in defaults if option in taken)
            translated += [(os.path.basename(invocation.compiler), " ".join(implied))]
        return Plan(
            self._job([*start, *gcc.preprocessor], taken, source, runner),
            tuple(str(old) for old, new in changes.items() if not new),
            tuple(pair for pair in translated if pair[1]),
        )

    def _job(self, start: list[str], flags: list[Option], source: str, runner: Runner) -> Cc1Line:
        output = runner.run([*start, *words_of(flags), *self._level, "-c", "-###", *_QUIET])
        for line in _JOB.findall(output):
            words = [re.sub(r"(?s)\\(.)", r"\1", word) for word in _JOB_WORD.findall(line)]
            if "-cc1as" in words[:3]:
                raise UserError("it is assembly")
            path = os.path.realpath(os.path.join(runner.invocation.directory, words[-1]))
            if "-cc1" in words[:3] and words[-3] == "-x" and path == source:
                return _checked(words[words.index("-cc1") + 1 : -3], *words[-2:])
        raise UserError("its command doesn't compile it as C or C++")


def words_of(flags: Iterable[Option]) -> list[str]:
    return [word for option in flags for word in option.words]


def _checked(arguments: Sequence[str], language: str, source: str) -> Cc1Line:
    if language.startswith("assembler"):
        raise UserError("it is assembly")
    if language.endswith("header"):
        raise UserError("it is a precompiled header")
    if language not in _LANGUAGES:
        raise UserError("it is not C or C++")
    if "-emit-obj" not in arguments:
        raise UserError("its command makes no object file")
    kept = (option for option in options(arguments) if option.name not in OURS_TO_SET)
    return Cc1Line(tuple(kept), language, source)
