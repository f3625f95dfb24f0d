"""Makes the builtin policies again, and writes them into the package.

`train` searches for options and trains networks, and this puts together what validation likes
best. Steps that are finished in --work_dir are not repeated. Needs clang-22 with its lld, clang-19,
and what data.py names.
"""

import argparse
import dataclasses
import json
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from mlcompopt.corpus import Corpus
from mlcompopt.measure.report import Report
from mlcompopt.measure.worker import BuildWorker
from mlcompopt.pool import LocalWorkerPool
from mlcompopt.run.reporting.record import RunRecord
from mlcompopt.toolchains import builtin
from mlcompopt.toolchains.builtin import HOSTED, Target
from mlcompopt.toolchains.configuration import Configuration, ForGcc, Kind
from mlcompopt.toolchains.gcc.driver import version_of
from mlcompopt.toolchains.llvm.catalogue import IR_OPTIONS
from mlcompopt.toolchains.llvm.clang import find_toolchain
from mlcompopt.toolchains.llvm.versions import adapted
from mlcompopt.toolchains.policy import Policy, builtin_with_network
from mlcompopt.validation.evaluation import evaluate
from tools.builtin.data import TRAINING, VALIDATION, among, gcc_program_of, program_of

CLANG, OLDEST_CLANG, COMPILERS = "clang-22", "clang-19", "clang version 19 to 22"

_NETWORKS_LEAD = 0.0025
"""A network slows builds and can make a program grow, so it has to save this much more."""
_MARGINS = (0.0, 0.7)
"""A network inlines only above such a logit."""
_TWICE = "default<Oz>,lto<Oz>"


class Maker:
    def __init__(self, work: Path, workers: int, seconds: float = 3600) -> None:
        """Each run of `train` gets `seconds`."""
        self.seconds = seconds
        self.work, self.workers, self.toolchain = work, workers, find_toolchain(CLANG)
        self._reports: dict[tuple[bytes | str, ...], Report] = {}

    def options(self, target: Target) -> tuple[str, ...]:
        """What `train` finds by its search. The options that ship are its start, and a rival."""
        if target == builtin.GCC:
            training, held_out = (
                [gcc_program_of(name, self.work) for name in among(packages, ["bare-metal"])]
                for packages in (TRAINING, VALIDATION)
            )
            return self._searched(target, training, held_out).options
        training, held_out = (
            [self.program(name, Kind.NO_LTO) for name in among(packages, [target])]
            for packages in (TRAINING, VALIDATION)
        )
        found = self._searched(target, training, held_out, f"--clang_path={CLANG}")
        return adapted(found, self.toolchain.version, [OLDEST_CLANG])[0].options

    def _searched(
        self, target: Target, training: Sequence[Corpus], held_out: Sequence[Corpus], *flags: str
    ) -> Configuration:
        root = self._run(f"options-{target}", training, held_out, "--optimizer=search", *flags)
        run = RunRecord.read(root)
        # Where `builtin` has a network, it would beat any options alone.
        best = run.best_trained
        return Policy.load(root / best.snapshot if best else run.folder.best_policy).config

    def train(self, kind: Kind, suffix: str = "", *flags: str) -> Path:
        """Trains a network from cold, and returns the run's folder."""
        training, held_out = (
            # The network steps aside in a compile that makes no unwind tables.
            [
                self.program(name, kind)
                for name in among(packages, HOSTED)
                if kind.has_lto or not packages[name].is_bare
            ]
            for packages in (TRAINING, VALIDATION)
        )
        cold = f"--clang_path={CLANG}", "--gin_bindings=WarmStart.builtin = False"
        return self._run(f"{kind}-hosted{suffix}", training, held_out, *cold, *flags)

    def _run(
        self, name: str, training: Sequence[Corpus], held_out: Sequence[Corpus], *flags: str
    ) -> Path:
        """Runs `train`, unless that run is finished, and returns its folder."""
        root = self.work / "runs" / name
        if not root.exists():
            argv = [sys.executable, "-m", "mlcompopt", "train", f"--root_dir={root}"]
            argv += [f"--time_budget={self.seconds}", f"--num_workers={self.workers}"]
            argv += [f"--data_path={corpus.path}" for corpus in training]
            argv += [f"--validation_data_path={corpus.path}" for corpus in held_out]
            argv += ["--gin_bindings=ValidationRunner.patience = None"]
            argv += ["--gin_bindings=ValidationRunner.cpu_share = 0.2"]
            subprocess.run([*argv, *flags], stdout=sys.stderr, check=True)
        if json.loads((root / "run.json").read_text())["stop_reason"] in (None, "interrupted"):
            sys.exit(f"{root} was cut short, and resuming would give it extra time. Remove it.")
        return root

    def network(self, kind: Kind) -> Policy:
        """Its weights are cut to seven digits, which halves the file that each compile reads."""
        run = RunRecord.read(self.train(kind))  # Its best_policy may be the builtin that ships.
        if run.best_trained is None:
            sys.exit(f"Every snapshot in {run.folder.root} has failed validation.")
        policy = Policy.load(run.folder.root / run.best_trained.snapshot)
        cut = np.vectorize(lambda weight: float(f"{weight:.7g}"))
        return dataclasses.replace(policy, layers=tuple((cut(w), cut(b)) for w, b in policy.layers))

    def best_network(self, kind: Kind) -> Policy:
        """The one that ships, or a new one with the margin and passes that validation likes."""
        network = self.network(Kind.FULL if kind.has_lto else kind)
        config, shipped = self.config(kind, "other"), builtin_with_network(kind, "other")
        tried = {"as it ships": _with(shipped, config._replace(pipeline=shipped.config.pipeline))}
        for passes in (kind.network_pipeline, _TWICE) if kind is Kind.FULL else ("",):
            for margin in _MARGINS:
                new = _with(_leaning(network, margin), config._replace(pipeline=passes))
                tried[f"margin {margin} {passes}"] = new
        return self.best_of(tried, HOSTED)

    def choose(self, network: Policy, targets: Sequence[Target]) -> dict[Target, Policy]:
        """Each target's options, with the network if that pays."""

        def for_target(policy: Policy, target: Target) -> Policy:
            config = self.config(network.config.build or Kind.NO_LTO, target)
            return _with(policy, config._replace(pipeline=policy.config.pipeline))

        tried = {"options alone": Policy((), ()), "a network": network}
        tried = {what: for_target(policy, targets[0]) for what, policy in tried.items()}
        best = self.best_of(tried, targets, _NETWORKS_LEAD)
        return {target: for_target(best, target) for target in targets}

    def config(self, kind: Kind, target: Target) -> Configuration:
        options = self.options(target)
        early = tuple(option for option in options if option in IR_OPTIONS and kind.has_lto)
        return Configuration(kind, options, prelink_options=early)

    def best_of(
        self, policies: Mapping[str, Policy], targets: Collection[Target], lead: float = -1
    ) -> Policy:
        """To replace an earlier one, a policy must also save `lead` more in all."""
        best: tuple[Report, Policy] | None = None
        for what, policy in policies.items():
            report = self.validate(policy, targets)
            print(f"{policy.config.build}, {' and '.join(targets)}, {what}: {described(report)}")
            if best is None or (
                report.beats(best[0]) and report.linked_reduction > best[0].linked_reduction + lead
            ):
                best = report, policy
        assert best is not None
        return best[1]

    def validate(self, policy: Policy, targets: Collection[Target]) -> Report:
        kind = policy.config.build or Kind.NO_LTO
        # The networks are trained on the hosted targets' programs.
        unseen = VALIDATION if targets == HOSTED else TRAINING | VALIDATION
        corpora = [self.program(name, kind) for name in among(unseen, targets)]
        if (key := (policy.to_bytes(), *targets)) not in self._reports:
            with self._pool() as pool:
                self._reports[key] = evaluate(pool, self.toolchain, corpora, policy)
        return self._reports[key]

    def program(self, name: str, kind: Kind) -> Corpus:
        return program_of(name, kind, self.work, self.toolchain)

    def _pool(self) -> LocalWorkerPool:
        return LocalWorkerPool(BuildWorker, count=self.workers)


def _leaning(policy: Policy, margin: float) -> Policy:
    """Inlines only where the logit is above `margin`."""
    *hidden, (weights, biases) = policy.layers
    return dataclasses.replace(policy, layers=(*hidden, (weights, biases - margin)))


def _with(policy: Policy, config: Configuration) -> Policy:
    """Restraint would make every build parse its C++ twice."""
    return dataclasses.replace(
        policy, compiler=COMPILERS, config=config, cautious=bool(policy.layers), restrained=False
    )


def described(report: Report) -> str:
    each = (f"{name} {sizes.linked_reduction:.1%}" for name, sizes in report.corpora.items())
    return f"{report.linked_reduction:.2%} ({', '.join(each)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work_dir", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--num_workers", type=int, default=1)
    parser.add_argument("--kinds", nargs="+", type=Kind, default=list(Kind))
    flags = parser.parse_args()
    maker = Maker(flags.work_dir, flags.num_workers)
    for kind in flags.kinds:
        network = maker.best_network(kind)
        made = maker.choose(network, HOSTED) | maker.choose(network, ("bare-metal",))
        if kind.has_lto:
            bare = _with(network, Configuration(kind, pipeline=network.config.pipeline))
            Path(builtin.file_of(kind, "network")).write_bytes(bare.to_bytes())
        if kind is not Kind.THIN:
            config = Configuration(kind, maker.options(builtin.GCC), gcc=ForGcc(target=""))
            made[builtin.GCC] = Policy((), (), version_of("gcc"), config=config)
        for target, policy in made.items():
            Path(builtin.file_of(kind, target)).write_bytes(policy.to_bytes())


if __name__ == "__main__":
    main()
