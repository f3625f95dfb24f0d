"""A program's graph, with a module for each member of the C library that a policy rebuilds."""

import dataclasses
import functools
import os

import msgspec

from mlcompopt.base.folders import stored_by_content, working_cache
from mlcompopt.corpus.modules import Module
from mlcompopt.corpus.reader import Corpus
from mlcompopt.corpus.steps import Input, Step
from mlcompopt.toolchains.extra_flags import RebuiltMember
from mlcompopt.toolchains.invocation import Tool

_BYTES_OF_TEXT = 10
"""For each byte of an object."""


def with_library(corpus: Corpus, library: tuple[RebuiltMember, ...]) -> Corpus:
    """The script that applies the policy to a link finds their objects in that link's folder."""
    is_done = not (library and corpus.program) or corpus.modules[-1].name == library[-1].file
    return corpus if is_done else _extended(corpus, id(corpus), library)


@functools.lru_cache(8)
def _extended(corpus: Corpus, identity: int, library: tuple[RebuiltMember, ...]) -> Corpus:
    """Corpora of one path compare equal, though one may have been extracted anew."""
    graph = corpus.graph
    assert graph is not None and graph.linked is not None
    texts, link = {each.file: each.text() for each in library}, graph.steps[graph.linked[0]]
    stored, compiles = stored_by_content(working_cache("libraries"), texts), []
    for member in library:
        source = os.path.join(link.directory, member.file)
        compiles.append(
            Step(
                [graph.compiler[0], *member.flags, "-c", member.file, "-o", f"{member.file}.o"],
                link.directory,
                link.environment,
                [Input(source, os.path.join(stored, member.file))],
                {f"{source}.o": ""},
                tool=Tool.GCC,
                sources=[source],
                cost=len(texts[member.file]) // _BYTES_OF_TEXT,
                module=member.file,
            )
        )
    numbered = [*enumerate(compiles, len(graph.steps))]
    objects = [Input(path, "", number) for number, step in numbered for path in step.outputs]
    steps = [
        msgspec.structs.replace(step, inputs=[*step.inputs, *objects]) if step.links else step
        for step in graph.steps
    ]
    modules = (Module(step.module, corpus.storage, number, step) for number, step in numbered)
    whole = msgspec.structs.replace(graph, steps=[*steps, *compiles])
    return dataclasses.replace(corpus, modules=(*corpus.modules, *modules), graph=whole)
