"""Divides a build's compiles into the smallest steps that a trial can run by themselves."""

import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from mlcompopt.base.errors import MachineError, UserError
from mlcompopt.corpus.database import Entry
from mlcompopt.corpus.frontend import FrontEnd
from mlcompopt.corpus.steps import BuildGraph, Input, Product, Step
from mlcompopt.toolchains import invocation
from mlcompopt.toolchains.invocation import Tool, arguments_of, output_in, program_of
from mlcompopt.toolchains.process import Spawner

_FOR_THE_LINK = ("-l", "-L", "-T", "-Wl,", "-Xlinker")


def one_source_each(graph: BuildGraph) -> None:
    """Gives each source of a command such as `gcc a.c b.c -o app` a step of its own."""
    found: list[Step] = []
    moved: dict[Product, int] = {}
    for number, step in enumerate(graph.steps):
        step.inputs = [
            each
            if each.producer is None
            else Input(each.path, each.digest, moved[each.producer, each.path])
            for each in step.inputs
        ]
        for part in _parts(step, len(found)):
            moved |= {(number, path): len(found) for path in part.outputs}
            found.append(part)
    graph.steps = found
    graph.image, graph.linked = (p and (moved[p], p[1]) for p in (graph.image, graph.linked))


def split_at_bitcode(
    step: Step,
    environment: Mapping[str, str],
    stem: Path,
    spawn: Spawner,
    front_end: FrontEnd,
    entry: Entry | None = None,
) -> None:
    """Writes a clang's compile as `STEM.bc` and `STEM.cmd`, if the tree still has its sources."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    program = program_of(step.argv)
    settings = (f"{name}={value}" for name, value in environment.items())
    words = (*settings, program[-1], *step.argv[len(program) :])
    try:
        front_end.write(entry or Entry(step.directory, step.sources[0], words), stem, spawn)
    except MachineError:
        raise
    except UserError:  # Trials then compile its source.
        return
    step.is_split = True


def _parts(step: Step, first: int) -> Iterator[Step]:
    """`first` is the number that the first of them will have."""
    request = invocation.read(step.argv, step.directory)
    paths = {os.path.realpath(os.path.join(step.directory, w)): w for w in request.sources}
    if len(paths) == 1 and request.output and not step.links:
        step.named_output = os.path.realpath(os.path.join(step.directory, request.output))
    objects = {word: _object_of(word, step, request.output) for word in paths.values()}
    is_plain = set(request.languages) <= {"none", "c++"} and "-x" not in step.argv
    has_objects = step.links or step.outputs.keys() <= {*objects.values()}
    is_made = any(each.producer is not None and each.path in paths for each in step.inputs)
    is_due = step.sources and (step.links or len(paths) > 1)
    if is_made or not (is_due and is_plain and has_objects and paths.keys() == {*step.sources}):
        yield step
        return
    program = program_of(step.argv)
    arguments = list(arguments_of(step.argv[len(program) :]))
    flags = [
        each
        for each in arguments
        if each[0].startswith("-") and not each[0].startswith(_FOR_THE_LINK) and not output_in(each)
    ]
    quiet = ["-Qunused-arguments"] if step.tool is Tool.CLANG else []
    made: list[Input] = []
    for source, word in paths.items():
        if step.links or objects[word] in step.outputs:
            made.append(
                Input(objects[word], step.outputs.get(objects[word], ""), first + len(made))
            )
            yield msgspec.structs.replace(
                step,
                argv=[*program, *itertools.chain(*flags), *quiet, "-c", word, "-o", objects[word]],
                inputs=[each for each in step.inputs if each.producer is None],
                outputs={made[-1].path: made[-1].digest},
                sources=[source],
                mates=[*paths] if step.tool is Tool.CLANG and len(paths) > 1 else [],
                links=False,
                cost=step.cost // len(paths) + 1,
            )
    if step.links:
        words = (word for each in arguments for word in (objects.get(each[0], each[0]), *each[1:]))
        argv = [*program, *words, *quiet]
        yield msgspec.structs.replace(step, argv=argv, inputs=[*step.inputs, *made], sources=[])


def _object_of(source: str, step: Step, output: str) -> str:
    """A link's own objects are temporary, so they get made-up names."""
    name = os.path.splitext(os.path.basename(source))[0]
    if step.links:
        name = f"{os.path.basename(output)}-{source.replace('/', '-')}"
    return os.path.join(step.directory, f"{name}.o")
