"""Workers, tasks and corpora that these tests share."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import time

from mlcompopt.corpus import open_corpus
from mlcompopt.measure.worker import BuildWorker
from mlcompopt.pool import CancellationManager
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.process import ToolError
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
        super().__init__("wheel")
        self._faults = faults

    def compile_plain(self, job, threshold=None):
        self._note("plain")
        if (self._faults / "bug").exists():
            raise TypeError("a bug of ours")
        return super().compile_plain(job, threshold)

    def compile(self, job, policy):
        self._note("policy")
        while (self._faults / "hold").exists():
            time.sleep(0.005)
        step = Policy.load(policy.path).step
        if (self._faults / f"fail-{step}-{job.bitcode.path.stem}").exists():
            raise ToolError("clang died (Segmentation fault)")
        if (self._faults / f"crash-{step}-{job.bitcode.path.stem}").exists():
            os._exit(3)
        return super().compile(job, policy)

    def link(self, objects):
        self._note("link")
        if (self._faults / "no-link").exists():
            raise ToolError("ld.lld exited with 1")
        return super().link(objects)

    def _note(self, kind):
        with (self._faults / "calls").open("a") as log:
            log.write(kind + "\n")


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
        self.workers, self._pool = pool.workers, pool

    def close(self):
        self._pool.cancel_all()
        self._pool.resume()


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


def files_of(corpus):
    return {module.name: module.bitcode for module in corpus.modules}
