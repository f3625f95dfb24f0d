"""One program, built three ways through the launcher, and run."""

import atexit
import functools
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlcompopt.measure.guards.comparison import compare

from mlcompopt.deploy import applying, caches, hosting, inference, launcher, quiet, targets  # noqa: F401
from mlcompopt.measure.guards.facts import BinaryFacts
from mlcompopt.toolchains.configuration import ANY_FUNCTION, Configuration, Kind
from mlcompopt.toolchains.llvm.allocator import SIZES, STEPS
from mlcompopt.toolchains.llvm.catalogue import catalogue_for
from mlcompopt.toolchains.policy import Policy
from tools.differential.programs import Program, from_csmith, generated

_BOARD = Path(__file__).parents[1] / "programs" / "firmware"
_RUNTIME = Path(__file__).parent / "runtime"
_CHECKSUM = re.compile(rb"(?m)^(checksum = \w+|[0-9a-f]{8})$")
_LTO = {Kind.NO_LTO: [], Kind.THIN: ["-flto=thin"], Kind.FULL: ["-flto"]}
_COMMON = ["-Oz", "-w", "-ffunction-sections", "-fdata-sections", "-fuse-ld=lld"]
_COMMON += ["-Wl,--gc-sections,--icf=safe,--threads=1"]
_CORTEX = ["-mcpu=cortex-m4", "-mthumb"]
_QEMU = ["qemu-system-arm", "-M", "mps2-an386", "-display", "none", "-nic", "none", "-semihosting"]


@dataclass
class Outcome:
    seed: int
    family: str
    target: str
    kind: str
    ran: bool = True
    faults: list[str] = field(default_factory=list)
    """Each is a difference in behaviour that no guard foresaw, or a guard that `builtin` broke."""
    refusals: list[str] = field(default_factory=list)
    """The guards that random choices broke. Those choices were dropped, as the search would."""
    refused_and_wrong: bool = False


def examine(seed: int, clang: str = "clang-22", seconds: float = 1) -> Outcome:
    """The seed settles the program, the target, the kind of build and the choices.

    Some of csmith's programs run for over `seconds`, or crash, without a policy. They are left out.
    """
    rng = random.Random(seed)
    bare_metal, is_csmith, kind = seed % 2 == 1, seed % 4 >= 2, rng.choice(list(Kind))
    outcome = Outcome(
        seed,
        "csmith" if is_csmith else "generated",
        "Thumb" if bare_metal else "x86-64",
        kind.label,
    )
    with tempfile.TemporaryDirectory(prefix="differential-") as scratch:
        folder = Path(scratch)
        program = from_csmith(seed, folder) if is_csmith else generated(seed, bare_metal)
        subject = _Subject(program, folder, [clang, *_COMMON, *_LTO[kind]], bare_metal)
        baseline = subject.build("none")
        expected = subject.behaviour(seconds)
        # A compiler may assume that a loop ends, so an endless one can also just print nothing.
        if expected is None or (is_csmith and not _CHECKSUM.search(expected[0][1])):
            outcome.ran = False
            return outcome
        if expected[0][0] != 0:
            raise RuntimeError(f"Program {seed} fails without a policy: {expected}")

        def broken(policy: str) -> list[tuple[str, str, frozenset[str]]]:
            pairs = zip(baseline, subject.build(policy), strict=True)
            return [(guard, *finding) for pair in pairs for guard, finding in compare(*pair)]

        def behaves() -> bool:
            return subject.behaviour(20 + seconds) == expected

        outcome.faults += [f"builtin: {message}" for _, message, _ in broken("builtin")]
        outcome.faults += [] if behaves() else ["builtin: it behaves otherwise"]
        triple = "thumbv7em-none-eabi" if bare_metal else "x86_64-linux-gnu"
        config = _random_tuning(rng, kind, triple, program.functions)
        while True:
            # The launcher leaves out the options that an older clang lacks.
            Policy((), (), "clang version 22", config=config).save(folder / "policy")
            if not (findings := broken(str(folder / "policy"))):
                break
            outcome.refusals += sorted({guard for guard, _, _ in findings} - {*outcome.refusals})
            outcome.refused_and_wrong = outcome.refused_and_wrong or not behaves()
            config = _without(config, {name for *_, names in findings for name in names})
        outcome.faults += [] if behaves() else [f"it behaves otherwise under {config}"]
    return outcome


def _random_tuning(
    rng: random.Random, kind: Kind, triple: str, names: Sequence[str]
) -> Configuration:
    catalogue = catalogue_for(kind, triple)

    def some(groups: Sequence[Sequence[str]], share: float) -> tuple[str, ...]:
        chosen = [option for group in groups if rng.random() < share for option in group]
        return tuple({option.partition("=")[0]: option for option in chosen}.values())

    def weights(advisor: str) -> dict[str, tuple[float, ...]]:
        return {
            name: tuple(rng.gauss(0, 2 * STEPS[advisor]) for _ in range(SIZES[advisor]))
            for name in [ANY_FUNCTION, *names]
        }

    attributes = [[each] for each in catalogue.function_options]
    if pipeline := rng.choice([*catalogue.pipelines, ""]):
        pipeline = ",".join([pipeline, *rng.sample(list(catalogue.passes), rng.randrange(4))])
    return Configuration(
        kind,
        options=some(list(catalogue.options), rng.choice([0.05, 0.2, 0.5])),
        answers={name: rng.random() < 0.6 for name in names if rng.random() < 0.4},
        levels={name: "Os" for name in [*names, "memset", "memcpy"] if rng.random() < 0.2},
        pipeline=f"forceattrs,{pipeline}" if pipeline and kind is Kind.THIN else pipeline,
        prelink_options=some(list(catalogue.prelink_options), 0.3),
        function_options={name: some(attributes, 0.3) for name in names},
        **{advisor: weights(advisor) for advisor in SIZES if rng.random() < 0.7},
    )


def _without(config: Configuration, concerned: set[str]) -> Configuration:
    """Drops the choices for those functions, or failing that, ever more of the rest."""
    answers = {name: each for name, each in config.answers.items() if name not in concerned}
    steps = (
        config._replace(answers=answers),
        config._replace(answers={}, levels={}, function_options={}),
        config._replace(eviction={}, priority={}),
        config._replace(prelink_options=(), pipeline=""),
        config._replace(options=config.options[: len(config.options) // 2]),
    )
    return next(step for step in steps if step != config)


@dataclass
class _Subject:
    program: Program
    folder: Path
    clang: list[str]
    bare_metal: bool

    def build(self, policy: str) -> list[BinaryFacts]:
        """Of the program, and of its library."""
        program, made = self.program, ["app"]
        argv = [*self.clang, *program.flags]
        for name, text in ((program.name, program.source), ("hooked.c", program.library)):
            (self.folder / name).write_text(text)
        inputs = [program.name, *_runtime(tuple(self.clang), self.bare_metal)]
        if program.library:
            self._launch([*argv, "-fPIC", "-shared", "hooked.c", "-o", "libhooked.so"], policy)
            made.append("libhooked.so")
            inputs += ["-L.", "-lhooked", "-Wl,-rpath,$ORIGIN"]
        self._launch([*argv, *inputs, "-o", "app"], policy)
        return [BinaryFacts.of((self.folder / name).read_bytes()) for name in made]

    def behaviour(self, seconds: float) -> list[tuple[int, bytes]] | None:
        """Each run's status and output, or None if one doesn't end."""
        start = [*_QEMU, "-kernel", "app"] if self.bare_metal else ["./app"]
        try:
            runs = [
                subprocess.run(
                    [*start, *arguments],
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

    def _launch(self, argv: list[str], policy: str) -> None:
        """Runs `mlcompopt-cc` in a fork, which spares the start of Python."""
        log = self.folder / "log"
        if (child := os.fork()) == 0:
            try:
                os.chdir(self.folder)
                os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
                os.environ["MLCOMPOPT_POLICY"], sys.argv = policy, ["mlcompopt-cc", *argv]
                os._exit(launcher.main())
            finally:
                os._exit(1)
        if os.waitpid(child, 0)[1]:
            raise RuntimeError(f"{' '.join(argv)} fails under {policy}:\n{log.read_text()}")


@functools.cache
def _runtime(clang: tuple[str, ...], bare_metal: bool) -> list[str]:
    """The flags and inputs that all programs share. What can be is compiled only once."""
    sources, flags, inputs = [_RUNTIME / "other.c"], [], []
    if bare_metal:
        libc = Path(_from_gcc("-print-file-name=libc.a")).resolve()
        root = next(each for each in libc.parents if (each / "include/math.h").exists())
        flags = ["--target=thumbv7em-none-eabi", *_CORTEX, "-ffreestanding", "-nostdlib"]
        flags += [f"-isystem{root / 'include'}", f"-T{_BOARD / 'board.ld'}"]
        sources.append(_BOARD / "startup.c")
        # A policy must reach this `memset`. With LTO it does so in the link.
        (sources if clang[-1].startswith("-flto") else inputs).append(_RUNTIME / "board.c")
        inputs.append(Path(_from_gcc("-print-libgcc-file-name")))
    folder = Path(tempfile.mkdtemp(prefix="differential-"))
    atexit.register(shutil.rmtree, folder)
    hardened = [] if bare_metal else ["-fcf-protection"]
    subprocess.run([*clang, *flags, *hardened, "-c", *sources], cwd=folder, check=True)
    return [*flags, *map(str, [*sorted(folder.glob("*.o")), *inputs])]


def _from_gcc(flag: str) -> str:
    return subprocess.check_output(["arm-none-eabi-gcc", *_CORTEX, flag], text=True).strip()
