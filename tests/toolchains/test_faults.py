import errno
import functools
import os
import signal
import subprocess

import pytest

from mlcompopt.base.errors import MachineError, UserError
from mlcompopt.base.files import read_bytes
from mlcompopt.pool import CallTimeoutError, LocalWorkerPool, NodeLostError
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.faults import Fault, blame, read_each, retry, settle
from mlcompopt.toolchains.process import ToolError, run_tool
from mlcompopt.validation.lending import Scheduler

FULL = OSError(errno.ENOSPC, "No space left on device", "/scratch")


class Flaky:
    def attempt(self, log, failures):
        """Fails in each of these ways in turn, and then gives the number of its tries."""
        with log.open("ab") as file:
            file.write(b".")
        tries = log.stat().st_size
        if tries > len(failures):
            return tries
        if isinstance(failure := failures[tries - 1], signal.Signals):
            os.kill(os.getpid(), failure)
        raise failure


@pytest.fixture(scope="module")
def scheduler():
    with LocalWorkerPool(Flaky, count=1) as pool:
        yield Scheduler(pool, None)


@pytest.fixture
def attempt(scheduler, tmp_path):
    def run(*failures):
        task = lambda worker: worker.submit(Flaky.attempt, tmp_path / "log", failures)  # noqa: E731
        [(_, call)] = settle(scheduler.run, [task])
        return call

    return run


@pytest.mark.parametrize(
    "failures",
    [[FULL] * 3, [MemoryError()], [signal.SIGKILL] * 2, [ToolError("crash"), FileNotFoundError()]],
)
def test_a_passing_fault_leaves_no_trace(attempt, failures):
    assert attempt(*failures).result() == len(failures) + 1


@pytest.mark.parametrize(("error", "tries"), [(ToolError("bad"), 2), (CallTimeoutError("slow"), 1)])
def test_a_module_keeps_its_own_fault(attempt, tmp_path, error, tries):
    assert type(attempt(*[error] * 5).exception()) is type(error)
    assert (tmp_path / "log").stat().st_size == tries


def test_a_lasting_fault_ends_the_command_and_a_bug_is_raised(attempt, tmp_path, monkeypatch):
    monkeypatch.setattr(faults, "RETRY_SECONDS", 0)
    with pytest.raises(MachineError, match="/scratch: No space left"):
        attempt(*[FULL] * 9)
    (tmp_path / "log").unlink()
    with pytest.raises(TypeError):
        attempt(TypeError("ours"))
    assert blame(NodeLostError()) is Fault.MACHINE


def test_a_real_compilers_failures_are_told_apart(toolchain, train_corpus, tmp_path):
    def fault(source, *flags, output="a.o", **options):
        with pytest.raises(UserError) as raised:
            argv = [*toolchain.driver, "-c", *flags, str(source), "-o", output]
            run_tool(argv, tmp_path, **options)
        return blame(raised.value)

    (tmp_path / "bad.c").write_text('int x = missing("No space left on device");')
    (tmp_path / "good.c").write_text("int x;")
    assert fault("bad.c") is Fault.INPUT
    assert fault("good.c", "-fprofile-instr-use=gone.profdata") is Fault.INPUT
    assert fault(tmp_path / "gone.bc") is Fault.MACHINE
    assert fault("good.c", output="/dev/full") is Fault.MACHINE
    assert fault(train_corpus / "unit0.cpp", attend=subprocess.Popen.kill) is Fault.MACHINE


def test_files_get_time_to_turn_up(tmp_path, monkeypatch):
    def read(name):
        try:
            return read_bytes(tmp_path / name)
        finally:
            if name != "never":
                (tmp_path / name).write_bytes(b"here")

    monkeypatch.setattr(faults, "ABSENT_SECONDS", 0)
    found, errors = read_each(["late", "never"], read)
    assert (found, list(errors)) == ({"late": b"here"}, ["never"])
    assert retry(functools.partial(read, "later")) == b"here"
