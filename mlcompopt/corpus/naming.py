"""The names by which a policy knows a build's sources and objects, in any checkout."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from mlcompopt.corpus.steps import BuildGraph
from mlcompopt.toolchains.configuration import ends_in


def source_names(sources: Collection[str], directory: str) -> dict[str, str]:
    """Below the build's folder, or else below the folder that holds all the other sources."""
    long = {each: os.path.relpath(each, os.path.commonpath([each, directory])) for each in sources}
    outside = [each for each in sources if not each.startswith(os.path.join(directory, ""))]
    shared = os.path.commonpath([*map(os.path.dirname, outside)] or [directory])
    short = long | {each: os.path.relpath(each, shared) for each in outside}
    return short if len(set(short.values())) == len(short) else long


def numbered(names: Sequence[str]) -> list[str]:
    """The second compile of `a.c` is `a.c~2`."""
    taken, seen, distinct = set(names), Counter[str](), []
    for name in names:
        seen[name] += 1
        while seen[name] > 1 and f"{name}~{seen[name]}" in taken:
            seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name}~{seen[name]}")
    return distinct


def output_end(path: str, directory: str, others: Iterable[str]) -> str:
    """An end of an output's path that none of the `others` has.

    It lacks the first folder of a deep path, since that is often named after the machine or a job.
    """
    parts = os.path.relpath(path, os.path.commonpath([path, directory])).split("/")
    short = "/".join(parts[1:] if parts[2:] else parts)
    is_taken = any(other != path and ends_in(other, short) for other in others)
    return "/".join(parts) if is_taken else short


def name_modules(graphs: Sequence[BuildGraph], others: Sequence[tuple[str, str]]) -> None:
    """Names the modules and the links of one build's programs.

    `others` has the source, if any, and the output of each of the build's other compiles and links.
    """
    directory = graphs[0].commands.directory
    compiles = [step for graph in graphs for step in graph.steps if step.is_independent]
    keys = list(dict.fromkeys((step.sources[0], *step.outputs) for step in compiles))
    keys.sort()
    sources = source_names({source for source, _ in (*keys, *others) if source}, directory)
    names = dict(zip(keys, numbered([sources[source] for source, _ in keys]), strict=True))
    outputs: defaultdict[str, list[str]] = defaultdict(list)
    for source, output in (*keys, *others):
        outputs[source].append(output)
    for step in compiles:
        step.module = names[step.sources[0], next(iter(step.outputs))]
        if step.named_output:
            step.object = output_end(step.named_output, directory, outputs[step.sources[0]])
    for graph in graphs:
        by_source = {step.sources[0]: step.module for step in graph.steps if step.module}
        for step in graph.steps:
            step.mates = [by_source.get(source, "") for source in step.mates]
        paths = [*graph.links] or [
            path for step in graph.steps if step.links for path in [*step.outputs][:1]
        ]
        graph.links = [output_end(path, directory, outputs[""]) for path in paths]
