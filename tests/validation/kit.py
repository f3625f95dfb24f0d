"""Workers, tasks and corpora that these tests share."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import time

from mlcompopt.corpus import open_corpus
from mlcompopt.measure.jobs import Jobs
from mlcompopt.measure.objective import Objective
from mlcompopt.measure.overlap import HeldOut
from mlcompopt.measure.worker import BuildWorker
from mlcompopt.measure.worker.episodes import EPISODE_PASSES
from mlcompopt.pool import CancellationManager
from mlcompopt.toolchains.configuration import Configuration, Kind
from mlcompopt.toolchains.extra_flags import ExtraFlags
from mlcompopt.toolchains.process import ToolError
from mlcompopt.validation.cpus import BorrowedCpus
from mlcompopt.validation.runner import ValidationRunner
from mlcompopt.validation.settings import ValidationSettings
from tests.programs import cost_policy

_COUNTER = """
import os, sys, time
with open(sys.argv[1], "ab", 0) as log:
    while not os.path.exists(sys.argv[1] + ".done"):
        log.write(b".")
        time.sleep(0.002)
"""


class Probe:
    def cpus(self):
        return os.sched_getaffinity(0)

    def echo(self, value):
        if isinstance(value, Exception):
            raise value
        return value

    def count(self, path):
        """Has a child add bytes to `path` for as long as it runs, until `release(path)`."""
        argv = [sys.executable, "-S", "-c", _COUNTER, str(path)]
        with CancellationManager.current().popen(argv, stdin=subprocess.DEVNULL) as child:
            return child.wait()


def release(path):
    path.with_name(path.name + ".done").touch()


def count_of(path):
    return path.stat().st_size if path.exists() else 0


def task(method, *arguments):
    return lambda worker: worker.submit(method, *arguments)


class Faulty(BuildWorker):
    """The real compiler, with the faults that files in the folder `faults` ask for."""

    def __init__(self, faults):
        super().__init__()
        self._faults = faults

    def replay(self, job, network):
        self._note("policy" if network else "plain")
        if network is None and (self._faults / "bug").exists():
            raise TypeError("a bug of ours")
        if network:
            while (self._faults / "hold").exists():
                time.sleep(0.005)
            subject = f"{self._load(network.path).step}-{bitcode_of(job).stem}"
            if (self._faults / f"fail-{subject}").exists():
                raise ToolError("clang died (Segmentation fault)")
            if (self._faults / f"crash-{subject}").exists():
                os._exit(3)
        return super().replay(job, network)

    def estimate(self, objects):
        self._note("link")
        if (self._faults / "no-link").exists():
            raise ToolError("ld.lld exited with 1")
        return super().estimate(objects)

    def modules(self):
        return set(sys.modules)

    def _note(self, kind):
        with (self._faults / "calls").open("a") as log:
            log.write(kind + "\n")


def job_of(corpus, toolchain, module=None, threshold=None):
    """The traced compile of a module, by default the first, as an evaluator would ask for it."""
    options = () if threshold is None else (f"-inline-threshold={threshold}",)
    config = Configuration(Kind.NO_LTO, options, extra=ExtraFlags(("-ffunction-sections",)))
    return Jobs(corpus, toolchain).compile(module or corpus.modules[0], config, EPISODE_PASSES)


def bitcode_of(job):
    """The module's file, in the job of a corpus without a link."""
    return next(iter(job.files.values())).path


def calls_so_far(faults):
    """The kinds of the calls that `Faulty` workers got since the last `take_calls`."""
    path = faults / "calls"
    return path.read_text().split() if path.exists() else []


def take_calls(faults):
    calls = calls_so_far(faults)
    (faults / "calls").unlink(missing_ok=True)
    return calls


def snapshot(limit, step):
    return dataclasses.replace(cost_policy(limit), step=step)


class Borrowed:
    """A pool that outlives its runner, since starting workers is most of a test's time."""

    def __init__(self, pool):
        self.workers, self.stats, self._pool = pool.workers, pool.stats, pool

    def close(self):
        self._pool.cancel_all()
        self._pool.resume()


def runner_on(scheduler, make_pool, toolchain, corpora, root, training=(), rivals=(), **settings):
    """A runner that borrows the scheduler's CPUs. It has no rivals unless they are given."""
    settings = {"cpu_share": 0.1, "patience": None, "min_gain": 0} | settings
    chosen, held_out = ValidationSettings(**settings), HeldOut(corpora, training)
    cpus = BorrowedCpus(scheduler, make_pool, chosen)
    return ValidationRunner(cpus, toolchain, held_out, root, chosen, Objective(), dict(rivals))


def validate(runner, policy):
    runner.submit(policy)
    runner.finish()
    return runner.poll()[-1]


def lines(folder):
    return [json.loads(line) for line in (folder / "run/validation.jsonl").read_text().splitlines()]


def corpus_of(folder, files, command=("-c", "-Oz")):
    """A corpus of copies. `files` maps each module's name to a bitcode file, or to bytes."""
    folder.mkdir(parents=True)
    for name, source in files.items():
        if isinstance(source, bytes):
            (folder / f"{name}.bc").write_bytes(source)
        else:
            shutil.copy(source, folder / f"{name}.bc")
    description = {"modules": list(files), "global_command_override": list(command)}
    (folder / "corpus_description.json").write_text(json.dumps(description))
    return open_corpus(folder)


def write_vocabulary(folder):
    """An embedding then counts a function's returns, its calls and its integers."""
    opcodes = {"Ret": [1, 0, 0], "Call": [0, 1, 0]}
    words = {"Opcodes": opcodes, "Types": {"IntegerTy": [0, 0, 1]}}
    (folder / "words.json").write_text(json.dumps(words | {"Arguments": {"Variable": [0, 0, 0]}}))
    return folder / "words.json"


def files_of(corpus):
    return {module.name: module.bitcode for module in corpus.modules}
