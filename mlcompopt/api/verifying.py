"""The process by which `run` verifies a program whose sources aren't what the policy knows.

It compiles the same steps without the policy, outside the tree, and has the guards compare. What
breaks one is dropped from the policy. Compiles are kept by content for the next time.
"""

import os
import sys
from pathlib import Path

from mlcompopt.api.repairs import Repairs
from mlcompopt.base.errors import UserError
from mlcompopt.base.files import PRIVATE, write_atomically
from mlcompopt.base.folders import scratch_folder
from mlcompopt.corpus import Corpus, open_corpus
from mlcompopt.corpus.steps import Commands
from mlcompopt.corpus.tools import toolchain_of
from mlcompopt.corpus.watching.listed import Selection, forget_all_but, watch_listed
from mlcompopt.corpus.watching.storing import programs_in, write_graph
from mlcompopt.deploy import verdicts
from mlcompopt.deploy.verdicts import Question, Verdict
from mlcompopt.measure.evaluator import Evaluator
from mlcompopt.measure.store import DiskCache, digest
from mlcompopt.measure.trial import Measurement, Trial
from mlcompopt.measure.work import Executor
from mlcompopt.measure.worker import BuildWorker
from mlcompopt.pool import LocalWorkerPool, PoolError, usable_cpu_count
from mlcompopt.toolchains.elf import program_digest, program_size
from mlcompopt.toolchains.policy import Policy
from mlcompopt.validation.lending import Scheduler

_TIMEOUT_SECONDS = 3600


def _verify(question: Question, scratch: Path) -> Verdict:
    own = Path(question.folder, digest(question.link.output))
    for name in ("files", "objects"):
        (own / name).mkdir(0o700, parents=True, exist_ok=True)
    selection = Selection(question.commands, [question.link])
    corpus = _corpus(selection, question, own / "files", scratch)
    toolchain, cache = toolchain_of(corpus.graph), DiskCache(own / "objects", holds_choices=True)
    evaluator = Evaluator(corpus, toolchain, scratch, cache)
    policy = toolchain.adapt(Policy.load(question.policy))[0]
    with LocalWorkerPool(BuildWorker, usable_cpu_count(), _TIMEOUT_SECONDS) as pool:
        executor = Executor(Scheduler(pool, None).run)

        def measure(tried: Policy | None) -> Measurement:
            return executor.carry_out([evaluator.measure(Trial(corpus.path, tried))])[0]

        verdict = Verdict(outputs=[each.output for each in (*selection.compiles, *selection.rest)])
        build = Repairs(evaluator, measure, verdict.remarks).run(policy, question.may_repair)
    cache.remove_unused()
    if build and build.program and build.policy:
        content, binary = build.policy.to_bytes(), build.program.binary.path.read_bytes()
        verdict.policy = str(Path(question.folder, f"policy-{digest(content)}.json"))
        write_atomically(Path(verdict.policy), content, PRIVATE)
        verdict.digest, verdict.size = program_digest(binary), program_size(binary)
    return verdict


def _corpus(selection: Selection, question: Question, store: Path, scratch: Path) -> Corpus:
    environment = {"SOURCE_DATE_EPOCH": os.environ.get("SOURCE_DATE_EPOCH", "0")}
    commands = Commands((), (), os.getcwd(), environment)
    graph = watch_listed(selection, commands, scratch, store, usable_cpu_count())
    (steps,) = programs_in(graph, commands, [question.link.output], store)
    write_graph(steps, store, scratch / "corpus")
    steps.save(scratch / "corpus")
    forget_all_but(selection, graph, store)
    return open_corpus(scratch / "corpus")


def _main() -> None:
    question = verdicts.question_in(sys.argv[1:])
    try:
        with scratch_folder() as scratch:
            verdict = _verify(question, scratch)
    except (UserError, PoolError, OSError) as error:
        verdict = Verdict(
            remarks=[f"{os.path.basename(question.link.output)} can't be verified. {error}"]
        )
    except KeyboardInterrupt:
        return
    verdicts.answer(sys.argv[1:], verdict)


if __name__ == "__main__":
    _main()
