"""`export --format=patch`: the diff, and the size of the programs that the patched sources give."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from mlcompopt.api.resources import DEFAULT_WORKERS
from mlcompopt.base.errors import UserError
from mlcompopt.base.files import write_atomically
from mlcompopt.base.folders import scratch_folder
from mlcompopt.corpus import Corpus
from mlcompopt.corpus.steps import Input
from mlcompopt.corpus.tools import toolchain_for
from mlcompopt.deploy import patches
from mlcompopt.measure.evaluator import Evaluators
from mlcompopt.measure.limits import NO_LIMITS
from mlcompopt.measure.suitability import own_build
from mlcompopt.measure.trial import Trial
from mlcompopt.measure.work import Executor
from mlcompopt.toolchains.policy import Policy
from mlcompopt.validation.lending import Scheduler

FILE_NAME = "mlcompopt.patch"


def export_patch(policy: Policy, corpora: Sequence[Corpus], folder: Path) -> list[str]:
    """Returns what there is to say of it."""
    graph = corpora[0].program
    if not (graph and all(module.has_source for each in corpora for module in each.modules)):
        raise UserError(
            f"{corpora[0].path} has no program with its sources. Extract it again, with --program."
        )
    before = _sources(corpora)
    after, answered = dict[str, str](), set[str]()
    for function, inline in sorted(policy.config.answers.items()):
        for path in (each for each in before if function in before[each]):
            if text := patches.with_answer(after.get(path, before[path]), function, inline):
                after[path] = text
                answered.add(function)
    if not answered:
        raise UserError(
            "The policy has no answer for a C function of these sources, so there is no patch."
        )
    root = os.path.commonpath([graph.commands.directory, *after])
    old, new = ({os.path.relpath(p, root): t for p, t in each.items()} for each in (before, after))
    sizes = [*_sizes(corpora, after)]
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / FILE_NAME, os.fsencode("".join(patches.diff(old, new))))
    said = [
        f"Wrote {len(answered):,} answers to {folder / FILE_NAME}, for `patch -p1` in {root}.",
        *sizes,
    ]
    if lacking := len(policy.config.answers) - len(answered):
        said.append(f"{lacking:,} more are for functions that have no plain definition in C.")
    return [
        *said,
        "Unlike the policy, an attribute overrules the compiler, and stays after an edit.",
    ]


def _sources(corpora: Sequence[Corpus]) -> dict[str, str]:
    """The text of the C sources and their headers, by their paths."""
    steps = ((c, m.recorded) for c in corpora for m in c.modules if m.recorded and m.is_c())
    files = {e.path: c.storage.file(e.digest) for c, step in steps for e in step.inputs if e.digest}
    return {
        p: os.fsdecode(f.read_bytes()) for p, f in files.items() if p.endswith((".c", ".h", ".inc"))
    }


def _sizes(corpora: Sequence[Corpus], texts: Mapping[str, str]) -> Iterator[str]:
    with scratch_folder() as scratch, DEFAULT_WORKERS.open() as pool:
        copies = {path: scratch / f"patched-{number}" for number, path in enumerate(texts)}
        for path, copy in copies.items():
            copy.write_bytes(os.fsencode(texts[path]))
        about = toolchain_for(corpora, None), scratch, Executor(Scheduler(pool, None).run)
        for corpus in corpora:
            own, patched = (
                Evaluators([each], *about).measure([Trial(each.path)])[0]
                for each in (corpus, _patched(corpus, copies))
            )
            baseline, name = own_build(corpus, own), corpus.program_name
            if patched.build is None:
                raise UserError(
                    f"With the patch, {name} doesn't build: {patched.failures[0].error}"
                )
            yield (
                f"With it and no policy, {name} has {patched.build.size:,} bytes, against "
                f"{baseline.size:,}."
            )
            compared = dataclasses.replace(patched.build, start=baseline)
            for each in NO_LIMITS.objective([corpus]).violations(baseline, compared)[:1]:
                yield f"Don't apply it as it is: {each.message}."


def _patched(corpus: Corpus, copies: Mapping[str, Path]) -> Corpus:
    """The same steps, on these copies of some sources."""
    modules = []
    for module in corpus.modules:
        step = module.recorded
        if step and not copies.keys().isdisjoint(each.path for each in step.inputs):
            inputs = [
                Input(e.path, str(copies[e.path])) if e.path in copies else e for e in step.inputs
            ]
            step = msgspec.structs.replace(step, inputs=inputs, is_split=False, survey="")
        modules.append(dataclasses.replace(module, recorded=step))
    graph = corpus.graph and msgspec.structs.replace(corpus.graph, obstacle="")
    return dataclasses.replace(corpus, modules=modules, graph=graph)
