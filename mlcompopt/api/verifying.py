"""The process by which `run` verifies a program whose sources aren't what the policy knows.

It compiles the same steps without the policy, outside the tree, and has the guards compare. What
breaks one is dropped from the policy. Compiles are kept by content for the next time.
"""

import dataclasses
import os
import sys
from collections.abc import Callable
from pathlib import Path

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
from mlcompopt.measure import fitting
from mlcompopt.measure.evaluator import Evaluator
from mlcompopt.measure.limits import NO_LIMITS
from mlcompopt.measure.store import DiskCache, digest
from mlcompopt.measure.suitability import own_build
from mlcompopt.measure.trial import Build, Measurement, Trial
from mlcompopt.measure.work import Executor
from mlcompopt.measure.worker import BuildWorker
from mlcompopt.optimizers.search.choices import FOR_FUNCTIONS, Choices, choices_of, policy_of
from mlcompopt.optimizers.search.lever import Solution
from mlcompopt.optimizers.search.repairing import Repairer
from mlcompopt.pool import LocalWorkerPool, PoolError, usable_cpu_count
from mlcompopt.toolchains.configuration import stem
from mlcompopt.toolchains.elf import program_digest, program_size
from mlcompopt.toolchains.policy import Policy
from mlcompopt.validation.lending import Scheduler

_MAX_REPAIRS = 12
_SHOWN = 5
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
        build = _Repairs(evaluator, measure, verdict.remarks).run(policy, question.may_repair)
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


@dataclasses.dataclass
class _Repairs:
    evaluator: Evaluator
    measure: Callable[[Policy | None], Measurement]
    remarks: list[str]

    def run(self, policy: Policy, may_repair: bool) -> Build | None:
        """The build of the policy, less what breaks a guard. Its policy is for this program."""
        corpus, config = self.evaluator.corpus, policy.config
        baseline = start = own_build(corpus, self.measure(None))
        kind = config.kind_in(corpus.kind)
        bare = dataclasses.replace(
            policy.start(), config=config.without_choices()._replace(build=kind)
        )
        if config.extra.chosen:
            start = own_build(corpus, self.measure(bare))
        units = self.evaluator.units(start.start or start)
        if dead := fitting.dead_entries(config, [(corpus, units)]) if may_repair else []:
            self.remarks.append(f"These entries of the policy match nothing: {_listed(dead)}.")
        own = fitting.rebased(config, corpus, units)
        strangers = (
            []
            if may_repair
            else [n for n, old in fitting.names_in(config, corpus).items() if not old]
        )
        bare = dataclasses.replace(
            bare, config=bare.config._replace(exempt_files=(*own.exempt_files, *strangers))
        )
        empty = fitting.fitted_to(bare, [(corpus, units)], config.verification)
        choices: Choices | None = choices_of(dataclasses.replace(policy, config=own))
        objective, repairer = NO_LIMITS.objective([corpus]), Repairer(start, empty.config)
        for _ in range(_MAX_REPAIRS if may_repair else 1):
            if choices is None:
                break
            tried = policy_of(choices, empty, policy.step)
            result = self.measure(tried)
            if result.build is None or result.failures:
                self._note(f"{result.failures[0].subject} fails")
                choices = _without_module(choices, result.failures[0].module, empty)
            elif violations := objective.violations(baseline, result.build):
                self._note(violations[0].message)
                choices = repairer.repaired({}, Solution(choices, result.build), violations)
            else:
                return dataclasses.replace(result.build, policy=tried)
        last = self.measure(empty).build if may_repair else None
        if last is None or objective.violations(baseline, last):
            return None
        self.remarks.append(
            "That leaves none of the policy's choices. Run `mlcompopt shrink` again."
        )
        return dataclasses.replace(last, policy=empty)

    def _note(self, cause: str) -> None:
        if len(self.remarks) < _SHOWN:
            name = self.evaluator.corpus.program_name
            self.remarks.append(
                f"Part of the policy is dropped for {name}, since under it {cause}."
            )


def _without_module(choices: Choices, module: str | None, empty: Policy) -> Choices | None:
    """Less all that reaches a source which doesn't compile with them."""
    if module is None or module not in empty.config.units:
        return None
    functions = {*map(stem, empty.config.units[module].functions)}
    kept = {
        k: v for k, v in choices.items() if k[0] not in FOR_FUNCTIONS or stem(k[1]) not in functions
    }
    kept |= {("file", module, key[-1]): "" for key in choices if key[0] in ("option", "file")}
    return None if kept == choices else kept


def _listed(names: list[str]) -> str:
    shown = ", ".join(names[:_SHOWN])
    return f"{shown} and {len(names) - _SHOWN:,} more" if names[_SHOWN:] else shown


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
