"""Runs OpenTuner on the lean builds of `tools.benchmarks.programs`, and prints Markdown.

It gets all of the catalogue's choices for the whole program, and the same evaluator, workers and
time as `shrink`. It starts from the lean build, and keeps no guard. Needs the `benchmark` extra.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import opentuner
from opentuner.api import TuningRunManager
from opentuner.measurement.interface import DefaultMeasurementInterface
from opentuner.resultsdb.models import Result
from opentuner.search.manipulator import ConfigurationManipulator, EnumParameter

from mlcompopt import api
from mlcompopt.corpus import Corpus, open_corpus
from mlcompopt.measure.evaluator import Evaluators
from mlcompopt.measure.trial import Trial
from mlcompopt.measure.work import Executor, OutOfTimeError
from mlcompopt.optimizers.search.choices import Key, policy_of
from mlcompopt.optimizers.search.moves import moves_of
from mlcompopt.toolchains.llvm.clang import Clang, find_toolchain
from mlcompopt.validation.lending import Scheduler
from tools.benchmarks.programs import UNSEEN, built, size
from tools.programs.recipes import PROGRAMS

_UNSET = ""


def values_of(toolchain: Clang, corpus: Corpus) -> dict[Key, list[str]]:
    values: defaultdict[Key, dict[str, None]] = defaultdict(lambda: {_UNSET: None})
    for move in moves_of(toolchain.catalogue(corpus.kind, corpus.triple), {}):
        for key, value in move.change.items():
            values[key][value] = None
    return {key: [*each] for key, each in values.items()}


def manager_for(values: dict[Key, list[str]], folder: Path, width: int) -> TuningRunManager:
    class Interface(DefaultMeasurementInterface):
        def seed_configurations(self) -> list[dict[str, str]]:
            return [dict.fromkeys(map(repr, values), _UNSET)]

    words = [
        f"--database={folder / 'results.db'}",
        f"--parallelism={width}",
        "--no-dups",
        "--quiet",
    ]
    settings = opentuner.default_argparser().parse_args(words)
    space = ConfigurationManipulator([EnumParameter(repr(k), each) for k, each in values.items()])
    interface = Interface(args=settings, manipulator=space, project_name="p", program_name="p")
    return TuningRunManager(interface, settings)


def tune(toolchain: Clang, corpus: Corpus, deadline: float) -> Iterator[int]:
    """The size of each build that links."""
    values, empty = values_of(toolchain, corpus), toolchain.empty_policy(corpus.kind)
    with api.Workers().open(toolchain) as pool, tempfile.TemporaryDirectory() as scratch:
        executor, held = Executor(Scheduler(pool, None).run), {}
        measure = Evaluators([corpus], toolchain, Path(scratch), executor).measure
        manager = manager_for(values, Path(scratch), width := len(pool.workers))
        while time.monotonic() < deadline:
            asked = [each for _ in range(width) if (each := manager.get_next_desired_result())]
            tried = [{k: v for k in values if (v := a.configuration.data[repr(k)])} for a in asked]
            try:
                results = measure(
                    [Trial(corpus.path, policy_of(c, empty)) for c in tried], deadline
                )
            except OutOfTimeError:
                return
            for each, result in zip(asked, results, strict=True):
                if build := result.build:
                    held[build.policy.config.prelink_options] = build  # To spare its compiles.
                    yield build.size
                manager.report_result(each, Result(time=build.size if build else float("inf")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work_dir", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=UNSEEN)
    parser.add_argument("--time_budget", type=float, default=600)
    parser.add_argument("--clang", default="clang-22")
    flags = parser.parse_args()
    print("| program | lean | best | saved | builds |\n| --- | --: | --: | --: | --: |", flush=True)
    for name in flags.programs:
        lean = built(flags, name, "full")
        deadline = time.monotonic() + flags.time_budget
        corpus = open_corpus(api.extract(lean.parent, lean.parent / "corpus", program=lean))
        sizes, before = [*tune(find_toolchain(flags.clang), corpus, deadline)], size(lean)
        saved = f"{1 - min(sizes) / before:.2%}"
        print(f"| {name} | {before:,} | {min(sizes):,} | {saved} | {len(sizes)} |", flush=True)


if __name__ == "__main__":
    main()
