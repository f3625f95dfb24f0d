#!/usr/bin/env python3
"""Makes the builtin policies again, and writes them into the package.

It chooses options, trains a network without LTO and one with full LTO, and puts together what
validation likes best. Steps that are finished in --work_dir are not repeated. Needs clang-22 with
its lld, clang-19, and what builtin_data.py names.
"""

import argparse
import dataclasses
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from builtin_data import TRAINING, VALIDATION, program_of

from mlcompopt import builtin
from mlcompopt.compilation import Compiler, InliningCompiler
from mlcompopt.compilation.interface import Link
from mlcompopt.corpus import Corpus
from mlcompopt.llvm import find_toolchain
from mlcompopt.llvm.versions import adapted
from mlcompopt.policy import Policy
from mlcompopt.pool import LocalWorkerPool, SharedFile
from mlcompopt.shrinking.catalogue import CODE_OPTIONS, IR_OPTIONS
from mlcompopt.shrinking.choices import name_of
from mlcompopt.tuning import Kind, Tuning
from mlcompopt.validation import Report, evaluate

CLANG, OLDEST_CLANG, COMPILERS = "clang-22", "clang-19", "clang version 19 to 22"
SECONDS = 600
"""Of training on one CPU. Longer runs have scored worse on the held-out programs."""

_LEAST_HOPE = 0.04
_MAX_BITCODE = 600_000
"""Options are tried on the programs with less, whose links are quick."""
_LEAST_MEAN, _HARM, _MOST_HARMED, _WORST = 0.0005, 0.001, 0.2, -0.005
_MARGINS = (0.5, 1.0)
"""Networks err towards inlining, so they are made to do so only above such a logit."""
_PASSES = {"thin": ("",), "full": ("default<Oz>", "default<Oz>,lto<Oz>")}


class Maker:
    def __init__(self, work: Path, workers: int) -> None:
        self.work, self.workers, self.toolchain = work, workers, find_toolchain(CLANG)

    def options(self) -> tuple[str, ...]:
        """Adds shrink's likeliest options one by one, if they help on average and harm few."""
        file = self.work / "options.json"
        if not file.exists():
            file.write_text(json.dumps(self._choose_options()))
        return tuple(json.loads(file.read_text()))

    def train(self, kind: Kind, name: str, seconds: float, *flags: str) -> Path:
        """Runs `train` from cold, unless that run is finished, and returns its folder."""
        root = self.work / "runs" / name
        if not root.exists():
            argv = [sys.executable, "-m", "mlcompopt", "train", f"--root_dir={root}"]
            argv += [f"--time_budget={seconds}", f"--clang_path={CLANG}"]
            argv += [f"--num_workers={self.workers}"]
            for flag, names in (("data_path", TRAINING), ("validation_data_path", VALIDATION)):
                argv += [f"--{flag}={self.program(each, kind).path}" for each in names]
            gin = ["WarmStart.builtin = False", "ValidationRunner.patience = None"]
            argv += [f"--gin_bindings={binding}" for binding in gin]
            subprocess.run([*argv, *flags], stdout=sys.stderr, check=True)
        if json.loads((root / "run.json").read_text())["stop_reason"] in (None, "interrupted"):
            sys.exit(f"{root} was cut short, and resuming would give it extra time. Remove it.")
        return root

    def network(self, kind: Kind) -> Policy:
        """Its weights are cut to seven digits, which halves the file that each compile reads."""
        policy = Policy.load(self.train(kind, f"builtin-{kind}", SECONDS) / "latest_policy")
        cut = np.vectorize(lambda weight: float(f"{weight:.7g}"))
        return dataclasses.replace(policy, layers=tuple((cut(w), cut(b)) for w, b in policy.layers))

    def candidates(self, kind: Kind) -> dict[str, Policy]:
        options, found = self.options(), {}
        if kind == "plain":
            for margin in _MARGINS:
                network = _leaning(self.network(kind), margin)
                found[f"margin {margin}"] = _with(network, Tuning(kind, options))
            return found
        early = tuple(option for option in options if option in IR_OPTIONS)
        tuning = Tuning(kind, options, prelink_options=early)
        found["options alone"] = _with(Policy((), ()), tuning)
        network = _leaning(self.network("full"), _MARGINS[0])
        for passes in _PASSES[kind]:
            found[f"network {passes}"] = _with(network, tuning._replace(pipeline=passes))
        return found

    def validate(self, policy: Policy, kind: Kind) -> Report:
        corpora = [self.program(name, kind) for name in VALIDATION]
        with self._pool() as pool:
            return evaluate(pool, self.toolchain, corpora, policy)

    def program(self, name: str, kind: Kind) -> Corpus:
        return program_of(name, kind, self.work, self.toolchain)

    def _choose_options(self) -> list[str]:
        hopes = IR_OPTIONS | CODE_OPTIONS
        likely = sorted((o for o in hopes if hopes[o] >= _LEAST_HOPE), key=lambda o: -hopes[o])
        likely = [option for option in likely if not option.startswith("-inline-")]
        known, _ = adapted(Tuning("plain", tuple(likely)), self.toolchain.version, [OLDEST_CLANG])
        corpora = [self.program(name, "full") for name in TRAINING]
        small = [c for c in corpora if sum(m.byte_size() for m in c.modules) < _MAX_BITCODE]
        with self._pool() as pool:

            def sizes(options: Sequence[str]) -> np.ndarray:
                file = self.work / "trials" / f"{hash(tuple(options)):x}.json"
                file.parent.mkdir(exist_ok=True)
                tuning = Tuning("full", tuple(options), pipeline="default<Oz>")
                file.write_bytes(Policy((), (), tuning=tuning).to_bytes())
                links = [Link.of(corpus.program) for corpus in small if corpus.program]
                calls = [pool.submit(Compiler.link_program, k, SharedFile(file)) for k in links]
                return np.array([call.result().size for call in calls])

            chosen, best = list[str](), sizes([])
            for option in known.options:
                if name_of(option) in map(name_of, chosen):
                    continue
                gains = 1 - (tried := sizes([*chosen, option])) / best
                harmed = np.mean(gains < -_HARM)
                safe = harmed <= _MOST_HARMED and gains.min() >= _WORST
                if kept := safe and gains.mean() >= _LEAST_MEAN:
                    chosen, best = [*chosen, option], tried
                print(
                    f"{'Kept' if kept else 'Left'} {option}: {gains.mean():.2%} on average, "
                    f"{gains.min():.2%} at worst, and harms {harmed:.0%} of {len(small)}",
                    flush=True,
                )
        return sorted(chosen)

    def _pool(self) -> LocalWorkerPool:
        return LocalWorkerPool(InliningCompiler.factory(self.toolchain), count=self.workers)


def _leaning(policy: Policy, margin: float) -> Policy:
    """Inlines only where the logit is above `margin`."""
    *hidden, (weights, biases) = policy.layers
    return dataclasses.replace(policy, layers=(*hidden, (weights, biases - margin)))


def _with(policy: Policy, tuning: Tuning) -> Policy:
    return dataclasses.replace(policy, compiler=COMPILERS, tuning=tuning)


def described(report: Report) -> str:
    each = (f"{name} {sizes.linked_reduction:.1%}" for name, sizes in report.corpora.items())
    return f"{report.linked_reduction:.2%} ({', '.join(each)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work_dir", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--num_workers", type=int, default=1)
    parser.add_argument("--kinds", nargs="+", default=["plain", "full", "thin"])
    flags = parser.parse_args()
    maker = Maker(flags.work_dir, flags.num_workers)
    for kind in flags.kinds:
        best: Report | None = None
        for what, policy in maker.candidates(kind).items():
            report = maker.validate(policy, kind)
            print(f"{kind}, {what}: {described(report)}", flush=True)
            if report.beats(best):
                best = report
                Path(builtin.file_of(kind)).write_bytes(policy.to_bytes())


if __name__ == "__main__":
    main()
