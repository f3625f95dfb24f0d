"""What the usual switches would give: sections and their collection, folding, and LTO."""

import dataclasses
import functools
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Command
from mlcompopt.measure.programs import ProgramBuild, ProgramBuilder
from mlcompopt.measure.worker import Compiler, Job
from mlcompopt.measure.worker.interface import Link
from mlcompopt.optimizers.gradient.calls import task
from mlcompopt.pool import SharedFile
from mlcompopt.run.frame import RunFrame
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.llvm.lld import program_linker
from mlcompopt.toolchains.tuning import Kind

_SECTIONS = ("-ffunction-sections", "-fdata-sections")


class Switch(NamedTuple):
    name: str
    size: int | None
    """None if the program doesn't build that way, and 0 if there was no time to try."""
    flags: str


def try_switches(
    frame: RunFrame, builder: ProgramBuilder, plain: ProgramBuild, deadline: float
) -> Iterator[Switch]:
    """The user's build, and then with each switch that it lacks on top of those before."""
    yield Switch("yours", plain.size, "")
    arguments, kind = builder.program.recipe.arguments, builder.kind
    has_sections = all({*_SECTIONS} <= {*job.command.arguments} for job in builder.jobs.values())
    linker: list[str] = []
    compiler = [] if has_sections or kind.has_lto else [*_SECTIONS]
    objects: Mapping[str, SharedFile] | None = {n: each.file for n, each in plain.objects.items()}

    def measured(name: str, kind: Kind, lto: list[str]) -> Switch:
        recipe = builder.program.recipe
        recipe = dataclasses.replace(recipe, arguments=(*arguments, *linker), kind=kind)
        link = dataclasses.replace(Link.of(builder.program, objects), recipe=recipe)
        calls = [
            call for _, call in frame.run([task(Compiler.link_program, link)] if objects else [])
        ]
        size = calls[0].result().size if calls and not calls[0].exception() else None
        lld = ["-fuse-ld=lld"] * bool(lto or "--icf=all" in linker)
        return Switch(name, size, " ".join([*lto, *compiler, *lld, *(f"-Wl,{f}" for f in linker)]))

    with tempfile.TemporaryDirectory(dir=frame.folder.scratch) as folder:
        if compiler or "--gc-sections" not in arguments:
            linker.append("--gc-sections")
            if compiler:
                objects = _compile(frame, builder, Kind.NO_LTO, Path(folder))
            yield measured("collected sections", kind, [])
        if "--icf=all" not in arguments:
            linker.append("--icf=all")
            yield measured("folded functions", kind, [])
        other: Kind
        for other, flag in ((Kind.FULL, "-flto"), (Kind.THIN, "-flto=thin")):
            if kind in (Kind.FULL, other):
                continue
            if time.monotonic() + builder.seconds > deadline:  # Most of such a build is one link.
                yield Switch(other.label, 0, f"{flag} -fuse-ld=lld")
            else:
                objects = _compile(frame, builder, other, Path(folder))
                yield measured(other.label, other, [flag])


def _compile(
    frame: RunFrame, builder: ProgramBuilder, kind: Kind, folder: Path
) -> dict[str, SharedFile] | None:
    def varied(job: Job) -> Job:
        command = Command((*job.command.arguments, *_SECTIONS), job.command.is_cc1)
        return dataclasses.replace(job, command=command, kind=kind)

    try:
        program_linker(frame.toolchain, kind)
    except UserError:
        return None
    names = sorted(builder.jobs, key=lambda name: -builder.costs[name])
    objects = {}
    for index, call in frame.run(
        [task(Compiler.compile_plain, varied(builder.jobs[n])) for n in names]
    ):
        if call.exception():
            return None
        path = folder / f"{kind}-{index}.o"
        faults.retry(functools.partial(path.write_bytes, call.result().object_file))
        objects[names[index]] = SharedFile(path)
    return objects
