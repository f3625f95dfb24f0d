"""What the usual switches would give: sections and their collection, folding, and LTO."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus
from mlcompopt.measure.trial import Measurement, Trial, Variant
from mlcompopt.measure.work import OutOfTimeError
from mlcompopt.toolchains.tuning import Kind

_SECTIONS = ("-ffunction-sections", "-fdata-sections")


class Switch(NamedTuple):
    name: str
    size: int | None
    """None if the program doesn't build that way, and 0 if there was no time to try."""
    flags: str


def try_switches(
    corpus: Corpus,
    baseline: Measurement,
    measure: Callable[[Sequence[Trial], float], list[Measurement]],
    deadline: float,
) -> Iterator[Switch]:
    """The user's build, and then with each switch that it lacks on top of those before."""
    assert corpus.program and baseline.build
    yield Switch("yours", baseline.build.size, "")
    arguments = corpus.program.recipe.arguments
    has_sections = all({*_SECTIONS} <= {*module.command().arguments} for module in corpus.modules)
    compiler = () if has_sections or corpus.kind.has_lto else _SECTIONS
    linker: list[str] = []
    held = []  # The next switch needs the same objects.

    def measured(name: str, kind: Kind | None = None, *lto: str) -> Switch:
        variant = Variant(kind, _SECTIONS if kind else compiler, tuple(linker))
        lld = ["-fuse-ld=lld"] * bool(lto or "--icf=all" in linker)
        flags = " ".join([*lto, *compiler, *lld, *(f"-Wl,{flag}" for flag in linker)])
        # Most of a build with LTO is one link, on one CPU.
        if time.monotonic() + baseline.cpu_seconds * bool(lto) > deadline:
            return Switch(name, 0, flags)
        try:
            build = measure([Trial(corpus.path, variant=variant)], deadline)[0].build
        except OutOfTimeError:
            return Switch(name, 0, flags)
        except UserError:  # This clang has no lld of its own.
            build = None
        held.append(build)
        return Switch(name, build.size if build else None, flags)

    if compiler or "--gc-sections" not in arguments:
        linker.append("--gc-sections")
        yield measured("collected sections")
    if "--icf=all" not in arguments:
        linker.append("--icf=all")
        yield measured("folded functions")
    for kind, flag in ((Kind.FULL, "-flto"), (Kind.THIN, "-flto=thin")):
        if corpus.kind not in (Kind.FULL, kind):
            yield measured(kind.label, kind, flag)
