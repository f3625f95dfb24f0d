"""What plain clang makes of the held-out corpora, at its default threshold and at others."""

import os
from collections.abc import Collection, Mapping, Sequence

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Module
from mlcompopt.measure.builder import Build, Builder, HeldModule, by_corpus, warn
from mlcompopt.measure.overlap import HeldOut
from mlcompopt.measure.report import Problem
from mlcompopt.measure.store import BaselineCache, Stored, digest
from mlcompopt.measure.worker import Compiled, Compiler, Job
from mlcompopt.pool import Call, Worker
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.llvm.clang import Clang


class Baseline:
    """Making one measures the default, and so settles which modules are scored."""

    def __init__(
        self, builder: Builder, toolchain: Clang, held_out: HeldOut, cache: BaselineCache
    ) -> None:
        self._builder, self._cache = builder, cache
        self._linker = os.path.getsize(toolchain.linker[0])
        self.tuned: dict[int, Build] = {}
        self.left_out: list[Problem] = []

        def read(named: tuple[str, Module]) -> HeldModule:
            name, module = named
            key = digest(module.digest(), module.command(), toolchain.identity)
            return HeldModule(name, module, key, module.byte_size())

        listed = [(name, m) for name, corpus in held_out.corpora.items() for m in corpus.modules]
        entries, unreadable = faults.read_each(listed, read)
        for (name, module), error in unreadable.items():
            self.left_out.append(Problem(name, module.name, str(error)))
        builder.advance(len(unreadable))
        objects = self._compile(list(entries.values()), None, self.left_out)
        if listed and not objects:
            first = self.left_out[0]
            raise UserError(
                f"No held-out module compiles with plain clang. {first.subject}: {first.error}\n"
                "`mlcompopt check` says what is wrong with a corpus."
            )
        warn(self.left_out, "fails with plain clang, and is left out of the score")
        problems: list[Problem] = []
        self.default = Build(objects, self._link(objects, held_out.corpora, problems))
        warn(problems, "fails, so object sizes stand in for its linked sizes")
        self.basis = digest(
            *sorted(
                (self._link_key(group), name in self.default.linked)
                for name, group in self.default.corpora.items()
            )
        )

    def measure(self, threshold: int) -> None:
        """Adds the threshold to `tuned`."""
        problems: list[Problem] = []
        default = self.default
        objects = {**default.objects, **self._compile(list(default.objects), threshold, problems)}
        linked = {**default.linked, **self._link(objects, default.linked, problems)}
        warn(problems, f"fails at threshold {threshold}, and counts at its default size there")
        self.tuned[threshold] = Build(objects, linked)

    def _compile(
        self, entries: Sequence[HeldModule], threshold: int | None, problems: list[Problem]
    ) -> dict[HeldModule, Stored]:
        def submit(worker: Worker, job: Job) -> Call[Compiled]:
            return worker.submit(Compiler.compile_plain, job, threshold)

        known = {entry: self._cache.object(digest(entry.key, threshold)) for entry in entries}
        missing = [entry for entry, stored in known.items() if stored is None]
        self._builder.advance(len(entries) - len(missing))
        for entry, compiled in self._builder.compile(missing, submit, problems):
            known[entry] = self._cache.keep_object(digest(entry.key, threshold), compiled)
        return {entry: stored for entry, stored in known.items() if stored}

    def _link(
        self, objects: Mapping[HeldModule, Stored], names: Collection[str], problems: list[Problem]
    ) -> dict[str, int]:
        sizes, missing = {}, {}
        for name, group in by_corpus(objects).items():
            if name not in names:
                continue
            if (size := self._cache.linked_size(self._link_key(group))) is None:
                missing[name] = group
            else:
                sizes[name] = size
        for name, size in self._builder.link(missing, problems).items():
            self._cache.keep_linked_size(self._link_key(missing[name]), size)
            sizes[name] = size
        return sizes

    def _link_key(self, objects: Sequence[Stored]) -> str:
        return digest(self._linker, *(stored.path.name for stored in objects))
