"""Runs `train` or `shrink` while the machine misbehaves, and checks that nothing is lost.

It fills disks, hides a corpus's files, kills compilers and kills the command, which it then starts
again. `train` must end with the policy of an undisturbed run. The best policy must always load, and
never get worse. The seed fixes the faults, though not what the command is doing when they strike.

Only its own files and processes are touched. The disks are two small ones that it mounts in a
private namespace; where that is refused, it does without them. Prints Markdown, and exits with 1 if
a check fails.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from mlcompopt.base.errors import UserError
from mlcompopt.run.folder import RunFolder
from mlcompopt.toolchains.llvm.clang import find_toolchain
from mlcompopt.toolchains.policy import Policy
from tests.programs import make_corpus

# The last two cost a start of the command, and so are rarer.
KINDS = {"fill TMPDIR": 30, "hide a file": 28, "kill a compiler": 28, "kill a worker": 4}
KINDS |= {"fill the run's disk": 2, "kill the command": 4}
QUICK = ("Collection.modules_per_round=4", "Collection.samples_per_module=2")
QUICK += ("Learning.max_steps=30", "WarmStart.modules=4", "ValidationRunner.patience=None")
PRIVATE = ("unshare", "--map-root-user", "--mount")
ENDLESS = "--time_budget=100000"
HUNG_SECONDS = 300
EARLY_SHARE = 0.3  # The chance that a fault doesn't wait for a new start of `train` to log a round.


class Failed(Exception):
    """A check that didn't hold."""


class Command:
    """One run folder's command, which is started again whenever it has ended."""

    def __init__(self, arguments, root, scratch, log):
        self.folder, self.log, self.starts = RunFolder(root), log, 0
        self._argv = [sys.executable, "-m", "mlcompopt", *arguments, f"--root_dir={root}"]
        self._environment = os.environ | {"TMPDIR": str(scratch)}
        self.process = None

    def start(self, *more):
        self.starts += 1
        self._rounds = len(read_lines(self.folder.training_log))
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [*self._argv, *more], env=self._environment, stdout=log, stderr=log
            )

    def finish(self, *more):
        self.kill()
        self.start(*more)
        if status := self.process.wait():
            raise Failed(f"left alone, the command exited with {status}")

    def kill(self, number=signal.SIGKILL):
        if self.process:
            self.process.send_signal(number)
            self.process.wait(HUNG_SECONDS)

    def compilers(self):
        """Each running compiler or linker of a worker, with that worker."""
        found = []
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(self.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if child.name().startswith(("zig", "clang", "ld.lld", "lld")):
                        parent = child.parent()
                        if parent and parent.pid != self.process.pid:
                            found.append((child, parent))
        return found

    def await_compilers(self, *more, under_way=False):
        deadline, starts = time.monotonic() + HUNG_SECONDS, self.starts
        while time.monotonic() < deadline and self.starts < starts + 3:
            if self.process is None or self.process.poll() is not None:
                self.start(*more)
            if under_way and len(read_lines(self.folder.training_log)) <= self._rounds:
                time.sleep(0.1)
            elif found := self.compilers():
                return found
            time.sleep(0.02)
        raise Failed("the command no longer gets as far as a compile")


@contextlib.contextmanager
def filled(disk):
    filler = disk / "filler"
    with filler.open("wb", buffering=0) as file, contextlib.suppress(OSError):
        while True:
            file.write(bytes(1 << 20))
    try:
        yield
    finally:
        filler.unlink()


@contextlib.contextmanager
def hidden(path):
    away = path.rename(path.with_name(path.name + ".hidden"))
    try:
        yield
    finally:
        away.rename(path)


def strike(kind, command, work, files, rng, training):
    seconds, file = rng.uniform(0.05, 0.8), rng.choice(files)
    number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
    command.await_compilers(ENDLESS, under_way=rng.random() > EARLY_SHARE and training)
    time.sleep(rng.uniform(0, 0.4))
    if kind == "kill the command":
        command.kill(number)
    elif kind.startswith("kill"):
        while True:  # A compile of a small module may be over before the signal is sent.
            compiler, worker = command.await_compilers(ENDLESS)[0]
            with contextlib.suppress(psutil.NoSuchProcess):
                (worker if kind == "kill a worker" else compiler).send_signal(number)
                return
    else:
        disk = work / ("tmp" if kind == "fill TMPDIR" else "disk")
        with hidden(file) if kind == "hide a file" else filled(disk):
            time.sleep(seconds)


def read_lines(path):
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


def check(command, had_best):
    """Returns whether there is a best policy."""
    folder = command.folder
    if "Traceback" in command.log.read_text(errors="replace"):
        raise Failed("the command showed a traceback")
    reports = read_lines(folder.validation_log)
    if len({(line["basis"], line["left_out"]) for line in reports}) > 1:
        raise Failed("a passing fault changed what is scored")
    sizes = [line["policy_linked_size"] for line in reports if line["best"]]
    if sizes != sorted(sizes, reverse=True):
        raise Failed(f"the best policy got worse: {sizes}")
    if not (had_best or sizes or folder.best_policy.exists()):
        return False
    try:
        step = Policy.load(folder.best_policy).step
    except UserError as error:
        raise Failed(f"the best policy doesn't load: {error}") from None
    # A policy without a line is a new best whose line is yet to come.
    scores = [line["policy_linked_size"] for line in reports if line["step"] == step]
    if sizes and scores and min(scores) > sizes[-1]:
        raise Failed(f"best_policy is that of round {step}, which is not the best")
    return True


def run(options, work, kinds):
    corpora = work / "corpora"
    arguments = [options.command, f"--clang_path={options.clang_path}", "--num_workers=2"]
    arguments += [f"--data_path={corpora / 'data'}", *options.more]
    if options.data_path:
        shutil.copytree(options.data_path, corpora / "data")
    else:
        make_corpus(corpora / "data", find_toolchain(options.clang_path), range(8))
    if training := options.command == "train":
        make_corpus(corpora / "held", find_toolchain(options.clang_path), range(100, 103))
        arguments += [f"--gin_bindings={binding}" for binding in QUICK]
    validation = [f"--validation_data_path={corpora / 'held'}"] * training
    files = sorted(path for path in corpora.rglob("*") if path.suffix in (".bc", ".cmd"))
    command = Command(arguments + validation, work / "disk/run", work / "tmp", options.log)
    rng, has_best = random.Random(options.seed), False
    chosen = rng.choices(list(kinds), list(kinds.values()), k=options.faults)
    try:
        for kind in chosen:
            strike(kind, command, work, files, rng, training)
            has_best = check(command, has_best)
        command.kill()
        rounds = 1 + max([0, *(line["step"] for line in read_lines(command.folder.training_log))])
        last = [ENDLESS, f"--gin_bindings=Collection.rounds={rounds}"]
        command.finish(*(last if training else ["--time_budget=10"]))
    finally:
        command.kill()
    if not check(command, has_best):
        raise Failed("there is no best policy")
    outcome = "The best policy always loaded, and never got worse."
    if training:
        if any(line["failed"] for line in read_lines(command.folder.validation_log)):
            raise Failed("a fault was held against a policy")
        calm = Command(arguments, work / "calm", work / "tmp", work / "calm.log")
        try:
            calm.finish(*last)
        finally:
            calm.kill()
        if len({Policy.load(c.folder.latest_policy).to_bytes() for c in (calm, command)}) > 1:
            raise Failed(f"after {rounds} rounds, the policy is not that of an undisturbed run")
        outcome += f" After {rounds} rounds, the latest equals an undisturbed run's."
    print("| fault | times |\n| --- | --: |")
    for kind, times in collections.Counter(chosen).most_common():
        print(f"| {kind} | {times} |")
    print(f"\n`{options.command}` was started {command.starts} times. {outcome}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--command", choices=["train", "shrink"], default="train")
    parser.add_argument("--data_path", help="a corpus, which is copied; a program's for shrink")
    parser.add_argument("--clang_path", default="wheel")
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--disk_megabytes", type=int, default=64)
    parser.add_argument(
        "--log",
        type=Path,
        default=Path(tempfile.gettempdir(), "mlcompopt-faults.log"),
        help="gets the command's output",
    )
    parser.add_argument("--private", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("more", nargs="*", help="further flags for the command, after --")
    options = parser.parse_args()
    if options.command == "shrink" and not options.data_path:
        parser.error("shrink needs --data_path, a program's corpus")
    if not options.private and shutil.which("unshare") and not subprocess.call([*PRIVATE, "true"]):
        os.execvp(
            PRIVATE[0], [*PRIVATE, sys.executable, "-m", __spec__.name, "--private", *sys.argv[1:]]
        )
    options.log.write_bytes(b"")
    started, kinds = time.monotonic(), KINDS
    with contextlib.ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mlcompopt-faults-")))
        for disk in (work / "tmp", work / "disk"):
            disk.mkdir()
            mount = ["mount", "-t", "tmpfs", "-o", f"size={options.disk_megabytes}m", "faults"]
            if options.private and not subprocess.call([*mount, disk]):
                stack.callback(subprocess.call, ["umount", "--lazy", disk])
            else:
                kinds = {kind: n for kind, n in KINDS.items() if not kind.startswith("fill")}
        if kinds != KINDS:
            print("No disk is filled, since none may be mounted here.\n")
        try:
            run(options, work, kinds)
        except Failed as failure:
            sys.exit(f"Failed: {failure}. The command's output is in {options.log}.")
    print(f"It took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
