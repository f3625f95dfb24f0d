"""The two steps of a build that a worker runs, a compile and a program's link, in one form.

With LTO the inliner works in the link, so training and the search treat the two alike.
"""

import abc
import contextlib
import functools
import re
import resource
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mlcompopt.base.words import response_file_bytes
from mlcompopt.corpus.program import for_kind
from mlcompopt.measure.worker.interface import Job, Link
from mlcompopt.pool import CancellationManager
from mlcompopt.toolchains.linker_script import Relaxation
from mlcompopt.toolchains.llvm import costs, remarks, traits
from mlcompopt.toolchains.llvm.channel import Advisor, advised_compile
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.llvm.inliner import Decider, Inliner
from mlcompopt.toolchains.llvm.lld import OUTPUT, lay_out, link_program, program_linker
from mlcompopt.toolchains.process import Process, ToolError, run_tool
from mlcompopt.toolchains.tuning import Kind

OBJECT = ".module.o"
_REMARKS, _AHEAD, _COSTS, _MAP = ".remarks", ".ahead.o", ".costs", ".map"


@contextlib.contextmanager
def spawn_limited(cpu_limit: int | None, argv: Sequence[str], **options: Any) -> Iterator[Process]:
    """Starts a program that dies if it uses up its CPU seconds, or if the call is cancelled."""
    with CancellationManager.current().popen(argv, **options) as process:
        if cpu_limit:
            with contextlib.suppress(OSError, ValueError):
                resource.prlimit(process.pid, resource.RLIMIT_CPU, (cpu_limit, 2 * cpu_limit))
        yield process


class Step(abc.ABC):
    """A run of a tool in the scratch `folder`, and what it leaves there."""

    def __init__(self, toolchain: Clang, folder: Path, cpu_limit: int | None) -> None:
        self.folder = folder
        self.withheld: dict[str, str] = {}
        self.allocators: Sequence[Advisor] = ()
        self._toolchain, self._spawn = toolchain, functools.partial(spawn_limited, cpu_limit)

    def run(
        self,
        flags: Sequence[str],
        decider: Decider | None = None,
        passes: str = "",
        cautious: bool = False,
    ) -> None:
        """Applies a policy's flags and network as the launcher does.

        `passes` is a regular expression for those whose remarks to keep.
        """
        if decider or traits.matter_to(flags):
            limits = traits.stack_limits(isinstance(self, LinkStep)) if cautious else []
            self.withheld = traits.overriding(flags, found := self._traits())
            flags, advised = traits.restricted(flags, found, bool(decider), limits)
            decider = decider if advised else None
        flags, table = costs.separated(flags)
        if table:
            (self.folder / _COSTS).write_bytes(table)
        self._run([*flags, *costs.reading(_COSTS, table)], decider, passes)

    @abc.abstractmethod
    def _run(self, flags: Sequence[str], decider: Decider | None, passes: str) -> None: ...

    @abc.abstractmethod
    def _traits(self) -> traits.Traits: ...

    def objects(self) -> list[bytes]:
        return self._read(OBJECT)

    def remarks(self) -> bytes:
        return b"".join(self._read(_REMARKS))

    def _read(self, stem: str) -> list[bytes]:
        """A ThinLTO link numbers a file for each module, in the order that it compiles them."""
        paths = (path for path in self.folder.glob(f"{stem}*") if ".flags" not in path.name)
        ordered = sorted(paths, key=lambda path: list(map(int, re.findall(r"\d+", path.name))))
        return [content for path in ordered if (content := path.read_bytes())]

    def _execute(self, argv: Sequence[str], decider: Decider | None) -> bytes:
        if advisors := [*([Inliner(decider)] if decider else ()), *self.allocators]:
            return advised_compile(argv, advisors, self.folder, self._spawn)
        return run_tool(argv, self.folder, self._spawn)


class CompileStep(Step):
    def __init__(self, toolchain: Clang, folder: Path, job: Job) -> None:
        super().__init__(toolchain, folder, job.cpu_limit)
        self._job = job

    def _traits(self) -> traits.Traits:
        command = self._job.command
        words = ["-cc1"] * command.is_cc1 + [*command.arguments]
        module = self._job.bitcode.path.read_bytes()
        found = traits.traits_of([module], traits.is_for_shared_library(words))
        return found._replace(has_unwind_tables=traits.makes_unwind_tables(words))

    def _run(self, flags: Sequence[str], decider: Decider | None, passes: str) -> None:
        job, folder = self._job, self.folder
        is_cc1 = job.command.is_cc1
        index = Path(job.thinlto_index.path) if job.thinlto_index else None
        argv = [*(self._toolchain.clang if is_cc1 else self._toolchain.driver)]
        argv += for_kind(job.command.argv(Path(job.bitcode.path), index, folder / OBJECT), job.kind)
        if passes:
            argv += remarks.compiler_flags(folder / _REMARKS, passes, is_cc1)
        if flags:  # A policy's answers can be too many for a command line.
            (folder / ".flags").write_bytes(response_file_bytes(flags))
            argv.append("@.flags")
        self._execute(argv, decider)
        if not (folder / OBJECT).exists():
            raise ToolError("The compiler wrote no object. Check the module's command.")


class LinkStep(Step):
    """`ahead` names a module and an object to link first in its stead, so its templates prevail."""

    def __init__(
        self, toolchain: Clang, folder: Path, link: Link, ahead: tuple[str, Path] | None = None
    ) -> None:
        super().__init__(toolchain, folder, link.cpu_limit)
        self.regions, self.relaxation = list[str](), Relaxation()
        self._recipe = link.recipe
        self._first = [_AHEAD] if ahead or link.optimized else []
        self._is_rough = bool(link.optimized)
        objects: dict[str, Path | None] = {name: f.path for name, f in link.objects.items()}
        if ahead:
            objects[ahead[0]] = None
            (folder / _AHEAD).symlink_to(ahead[1])  # Lld looks for absolute paths in `folder`.
        elif link.optimized:
            objects = dict.fromkeys(link.recipe.slots)
            (folder / _AHEAD).symlink_to(link.optimized.path.absolute())
        lay_out(link.recipe, {name: f.path for name, f in link.files.items()}, objects, folder)

    def _traits(self) -> traits.Traits:
        is_shared = traits.is_for_shared_library(self._recipe.arguments)
        return traits.traits_of(traits.modules_in(self.folder.rglob("*")), is_shared)

    def _run(self, flags: Sequence[str], decider: Decider | None, passes: str) -> None:
        last = [*flags]
        if self._recipe.kind.has_lto:
            last += [f"--lto-obj-path={OBJECT}", "--thinlto-jobs=1"]
            last += remarks.linker_flags(self.folder / _REMARKS, passes) if passes else []
        last += [f"-Map={_MAP}"] * bool(passes)
        if self._is_rough:
            last.append("--lto-newpm-passes=no-op-module")
        elif passes and self._recipe.kind is Kind.FULL:
            last.append("--save-temps=precodegen")
        self.regions, self.relaxation = link_program(
            self._recipe,
            program_linker(self._toolchain, self._recipe.kind),
            self.folder,
            lambda argv: self._execute(argv, decider),
            self._first,
            last,
        )

    def binary(self) -> bytes:
        return (self.folder / OUTPUT).read_bytes()

    def link_map(self) -> bytes:
        return b"".join(self._read(_MAP))

    def optimized(self) -> bytes:
        """Empty unless the link has made its code from one module."""
        found = [*self.folder.glob(f"{OUTPUT}*.precodegen.bc")]
        return found[0].read_bytes() if len(found) == 1 else b""
