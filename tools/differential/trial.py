"""One program: built plainly and under random choices, and maybe by every route too."""

import contextlib
import os
import random
import re
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from mlcompopt import api
from mlcompopt.api.repairs import Repairs
from mlcompopt.corpus import Corpus, open_corpus
from mlcompopt.corpus.tools import toolchain_of
from mlcompopt.measure import fitting
from mlcompopt.measure.evaluator import Evaluators
from mlcompopt.measure.trial import Measurement, Trial
from mlcompopt.measure.work import Executor
from mlcompopt.pool import LocalWorkerPool
from mlcompopt.toolchains.elf import program_digest
from mlcompopt.toolchains.policy import Policy
from mlcompopt.validation.lending import Scheduler
from tools.differential.choices import random_policy
from tools.differential.programs import LEAK, Program, edited, from_csmith, generated
from tools.differential.targets import Target, targets_for

_CHECKSUM = re.compile(rb"(?m)^(checksum = \w+|[0-9a-f]{8})$")
_SCRIPTS = sysconfig.get_path("scripts")
_EXPORT = "make -f Makefile -f mlcompopt.mk"
# A board that faults never ends. This limit only feeds a count, and never decides on a fault.
_UNGUARDED_SECONDS = 2

Behaviour = list[tuple[int, bytes]]
"""Each run's status and output."""


@dataclass
class Outcome:
    seed: int
    family: str
    machine: str
    kind: str
    ran: bool = True
    every_route: bool = False
    faults: list[str] = field(default_factory=list)
    was_repaired: bool = False
    """Whether the guards made it drop some of the random choices."""
    was_wrong_unguarded: bool = False
    """Whether it behaved otherwise with all of them. That is tried with `every_route`."""
    choices: int = 0
    """How many were left."""


def examine(
    seed: int, compiler: str, pool: LocalWorkerPool, every_route: bool, seconds: float = 1
) -> Outcome:
    """The seed settles the program, the target, the kind of build, the choices and the edit.

    `every_route` adds `builtin`, the export and `run` after an edit, which take twice as long.
    A program that runs for over `seconds` or crashes without a policy is left out.
    """
    rng, targets = random.Random(seed), targets_for(compiler)
    target, is_csmith = targets[seed % len(targets)], seed // len(targets) % 2 == 1
    kind = rng.choice(target.kinds)
    outcome = Outcome(seed, "csmith" if is_csmith else "generated", target.machine, kind.label)
    outcome.every_route = every_route
    with tempfile.TemporaryDirectory(prefix="differential-") as scratch:
        (folder := Path(scratch, "source")).mkdir()
        program = (
            from_csmith(seed, Path(scratch))
            if is_csmith
            else generated(seed, bool(target.board), target.is_gcc)
        )
        target.write(program, kind, folder)
        _Examination(program, target, folder, outcome, seconds).run(rng, pool)
    return outcome


@dataclass
class _Examination:
    program: Program
    target: Target
    folder: Path
    outcome: Outcome
    seconds: float
    expected: Behaviour = field(default_factory=list)

    def run(self, rng: random.Random, pool: LocalWorkerPool) -> None:
        if not self._runs_plainly():
            self.outcome.ran = False
            return
        tuned = "libhooked.so" if self.program.library else "app"
        with contextlib.chdir(self.folder):
            commands = {"build_command": "make", "clean_command": "make clean"}
            path = api.extract(
                None,
                self.folder.with_name("corpus"),
                program=tuned,
                workers=api.Workers(1),
                **commands,
            )
        policy = self._verified(open_corpus(path), tuned, rng, pool)
        if not self._behaves(20 + self.seconds):
            self.outcome.faults.append("it behaves otherwise under choices that the guards passed")
        if self.outcome.every_route:
            self._try_routes(policy, tuned, rng)

    def _try_routes(self, policy: Policy, tuned: str, rng: random.Random) -> None:
        launcher = shlex.quote(f"CC=mlcompopt-cc {self.target.compiler}")
        self._compare("builtin", f"MLCOMPOPT_POLICY=builtin make {launcher}")
        policy.save(self.folder / "policy")
        api.export(self.folder / "policy", self.folder, format="make")
        self._compare("the export", _EXPORT)
        (verified,) = policy.config.verification.programs.values()
        if program_digest((self.folder / tuned).read_bytes()) != verified.digest:
            self.outcome.faults.append("the export doesn't build what was verified")

        (self.folder / self.program.name).write_text(edited(self.program.source, rng))
        run = shlex.join([sys.executable, "-m", "mlcompopt", "run", "--policy_path=policy"])
        if self._runs_plainly():
            self._compare("`run` after an edit", f"{run} -- make")

    def _verified(
        self, corpus: Corpus, tuned: str, rng: random.Random, pool: LocalWorkerPool
    ) -> Policy:
        """Random choices, less those that the guards refuse. Their binary replaces `tuned`."""
        toolchain, scratch = toolchain_of(corpus.graph), self.folder.with_name("scratch")
        scratch.mkdir()
        evaluators = Evaluators([corpus], toolchain, scratch, Executor(Scheduler(pool, None).run))

        def measure(policy: Policy | None) -> Measurement:
            return evaluators.measure([Trial(corpus.path, policy)])[0]

        wild, remarks = random_policy(rng, toolchain, corpus, self.program.functions), []
        baseline, unguarded = measure(None).build, measure(wild).build
        build = Repairs(evaluators[corpus.path], measure, remarks).run(wild, may_repair=True)
        self.outcome.was_repaired = any("dropped" in remark for remark in remarks)
        self.outcome.choices = build.policy.config.count_entries()
        if unguarded and self.outcome.was_repaired and self.outcome.every_route:
            (self.folder / tuned).write_bytes(unguarded.image.path.read_bytes())
            self.outcome.was_wrong_unguarded = not self._behaves(_UNGUARDED_SECONDS)
        (self.folder / tuned).write_bytes(build.image.path.read_bytes())
        return fitting.with_results(build.policy, [baseline], [build])

    def _runs_plainly(self) -> bool:
        if failure := self._build("make"):
            raise RuntimeError(f"Program {self.outcome.seed} doesn't build: {failure}")
        self.expected = self._behaviour(self.seconds) or []
        if not self.expected or self.expected[0][0] != 0:
            return False
        # A compiler may assume that a loop ends, so an endless one can also just print nothing.
        return self.outcome.family != "csmith" or bool(_CHECKSUM.search(self.expected[0][1]))

    def _compare(self, route: str, command: str) -> None:
        if failure := self._build(command):
            self.outcome.faults.append(f"it doesn't build under {route}: {failure}")
        elif not self._behaves(20 + self.seconds):
            self.outcome.faults.append(f"it behaves otherwise under {route}")

    def _build(self, command: str) -> str:
        """Returns what a build that failed has said."""
        done = subprocess.run(
            f"make clean && {command}",
            shell=True,
            cwd=self.folder,
            env=os.environ | {"PATH": f"{_SCRIPTS}:{os.environ['PATH']}"},
            capture_output=True,
            text=True,
        )
        return done.stderr[-600:] if done.returncode else ""

    def _behaves(self, seconds: float) -> bool:
        found = self._behaviour(seconds)
        return found is not None and all(map(_is_as_good, found, self.expected))

    def _behaviour(self, seconds: float) -> Behaviour | None:
        """None if a run doesn't end."""
        try:
            runs = [
                subprocess.run(
                    [*self.target.command(), *arguments],
                    cwd=self.folder,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    timeout=seconds,
                )
                for arguments in self.program.runs
            ]
        except subprocess.TimeoutExpired:
            return None
        return [(run.returncode, run.stdout + run.stderr) for run in runs]


def _is_as_good(run: tuple[int, bytes], own: tuple[int, bytes]) -> bool:
    """The same status and lines, but a key that the plain build leaves may be gone."""
    lines, own_lines = run[1].split(b"\n"), own[1].split(b"\n")
    pairs = zip(lines, own_lines, strict=False)
    is_alike = all(line == wanted or wanted == b"%x" % LEAK for line, wanted in pairs)
    return run[0] == own[0] and len(lines) == len(own_lines) and is_alike
