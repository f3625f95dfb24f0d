"""However a compile is ended, its status says so, and no process or file is left."""

import contextlib
import os
import signal
import subprocess

import psutil
import pytest

from tests import programs, support
from tests.deploy.helpers import LAUNCHER, compiler_of, environment, run


def _is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _has_channel_open(process):
    with contextlib.suppress(OSError, psutil.Error):
        links = [os.readlink(entry.path) for entry in os.scandir(f"/proc/{process.pid}/fd")]
        return LAUNCHER not in process.cmdline() and any(x.endswith("channel.out") for x in links)
    return False


@pytest.fixture
def compiling(policy_path, tmp_path):
    """Starts a compile that can't finish, and returns once its inliner is on the channel."""
    (tmp_path / "tmp").mkdir()
    (tmp_path / "unit.cpp").write_text("".join(map(_renamed, range(40))))
    # Remarks fill a pipe that nobody reads, which holds clang in the middle of inlining.
    endless = ["-Oz", "-c", "unit.cpp", "-Rpass=inline", "-Rpass-missed=inline"]
    family = []

    def start(*command, **options):
        launcher = psutil.Popen(
            [LAUNCHER, *command, *endless],
            cwd=tmp_path,
            env=environment(policy_path, TMPDIR=tmp_path / "tmp"),
            stderr=subprocess.PIPE,
            process_group=0,
            **options,
        )
        family.append(launcher)
        clang = support.wait_until(
            lambda: next(filter(_has_channel_open, launcher.children(recursive=True)), None)
        )
        family.extend(launcher.children(recursive=True))
        return launcher, clang

    yield start
    try:
        support.wait_until(lambda: all(map(_is_gone, family)), 30)
    finally:
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        family[0].stderr.close()
    assert not list((tmp_path / "tmp").glob("mlcompopt*"))
    assert not (tmp_path / "unit.o").exists()


def _renamed(seed):
    return f"namespace n{seed} {{ {programs.source(seed)} }}\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_reaches_clang_and_ends_the_launcher(compiling, tmp_path, number):
    launcher, _ = compiling("wheel", preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    launcher.send_signal(number)
    assert launcher.wait(60) == -number
    assert not list(tmp_path.glob("*.tmp"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_grandchild_ends_with_the_launcher(compiling, toolchain, number):
    launcher, clang = compiling(compiler_of(toolchain), "-fno-integrated-cc1")
    assert clang.ppid() != launcher.pid
    launcher.send_signal(number)
    assert launcher.wait(60) == -number


def test_a_stopped_clang_ends_with_a_killed_launcher(compiling):
    launcher, clang = compiling("wheel")
    clang.suspend()
    launcher.kill()
    assert launcher.wait(60) == -signal.SIGKILL


def test_a_kill_of_the_whole_group_leaves_no_channel(compiling):
    launcher, _ = compiling("wheel")
    os.killpg(launcher.pid, signal.SIGKILL)
    assert launcher.wait(60) == -signal.SIGKILL


def test_clang_ends_when_launcher_and_guardian_are_both_killed(compiling, tmp_path):
    launcher, clang = compiling("wheel")
    (guardian,) = set(launcher.children()) - {clang}
    guardian.kill()
    launcher.kill()
    support.wait_until(lambda: _is_gone(clang))
    launcher.wait(60)
    (folder,) = (tmp_path / "tmp").iterdir()
    folder.rename(tmp_path / "left")


def test_a_killed_clang_shows_as_killed(compiling):
    launcher, clang = compiling("wheel")
    clang.kill()
    assert launcher.wait(60) == -signal.SIGKILL


def test_job_control_reaches_clang(compiling):
    launcher, clang = compiling("wheel")
    assert os.getpgid(clang.pid) == launcher.pid
    launcher.terminate()
    launcher.wait(60)


def test_a_failure_shows_when_sigchld_is_ignored(policy_path, tmp_path):
    done = run(
        *(LAUNCHER, "wheel", "-c", "missing.cpp"),
        cwd=tmp_path,
        policy=policy_path,
        check=False,
        preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN),
    )
    assert done.returncode == 1
    assert "missing.cpp" in done.stderr and "mlcompopt-cc:" not in done.stderr
