"""One compile or link with advisors on their channels, as if the build had started clang itself.

Clang keeps the launcher's process group, terminal, descriptors and environment. It spins for ever
if it outlives the channel, so three things see to its end: the launcher passes signals on, the
kernel sends SIGTERM when the launcher dies, and a guardian process ends whatever is left.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mlcompopt.deploy.command_line import with_flags
from mlcompopt.toolchains.llvm.channel import Advisor, Channels
from mlcompopt.toolchains.process import Process

_PASSED_ON = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
)
_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 1.0
_GIVE_UP_SECONDS = 10.0


def run_advised(
    argv: Sequence[str],
    advisors: Sequence[Advisor],
    wrap: Callable[[Sequence[str], list[str]], list[str]],
) -> int:
    """Runs clang, and returns its exit status or minus its signal. Takes over signal handling.

    `wrap` spells the channel's flags for the compiler or for the linker.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If ignored, every status would read as 0.
    # Signals wait until there is a clang to pass them to.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    launcher, prctl = os.getpid(), ctypes.CDLL(None).prctl

    def prepare() -> None:
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))
        if os.getppid() != launcher:  # It died before the request was in place.
            os._exit(1)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    folder = _make_folder()
    with Channels(folder, advisors) as channels, _guardian(folder) as lifeline:
        clang = subprocess.Popen(
            with_flags(argv, wrap(argv, channels.flags)),
            close_fds=False,
            preexec_fn=prepare,
        )
        _pass_signals_to(clang)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        channels.serve(clang)
        status = clang.wait()
        if status == 0:
            with contextlib.suppress(BrokenPipeError):
                os.write(lifeline, b"\0")
    return status


def _make_folder() -> Path:
    """What `tempfile.mkdtemp` does, without the time that its imports take."""
    parent = os.environ.get("TMPDIR", "")
    if not (os.path.isdir(parent) and os.access(parent, os.W_OK)):
        parent = "/tmp"
    folder = Path(parent, f"mlcompopt-cc-{os.urandom(8).hex()}").resolve()
    folder.mkdir(0o700)
    return folder


def _pass_signals_to(clang: Process) -> None:
    for number in _PASSED_ON:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda received, _: clang.send_signal(received))


@contextlib.contextmanager
def _guardian(folder: Path) -> Iterator[int]:
    """Forks a process that cleans up when the block or the launcher ends, in whatever way.

    A byte written to the yielded descriptor tells it that no process is left to look for.
    """
    watched, lifeline = os.pipe()
    launcher = os.getpid()
    pid = os.fork()
    if pid == 0:
        try:
            os.setpgid(0, 0)  # Out of reach of a kill of the build's group.
            os.close(lifeline)
            # It holds the channel open meanwhile, so an orphaned clang waits and doesn't spin.
            if not os.read(watched, 1):
                _end_users(folder, spared={launcher, os.getpid()})
            for file in folder.iterdir():
                file.unlink()
            folder.rmdir()
        finally:
            os._exit(0)
    os.close(watched)
    try:
        yield lifeline
    finally:
        os.close(lifeline)
        os.waitpid(pid, 0)


def _end_users(folder: Path, spared: set[int]) -> None:
    """Ends the processes that were given the channel: clang, its wrappers and its `-cc1` child."""
    start = time.monotonic()
    asked: set[int] = set()
    mark = os.fsencode(folder / "channel")
    while (waited := time.monotonic() - start) < _GIVE_UP_SECONDS:
        pids = {int(name) for name in os.listdir("/proc") if name.isdigit()} - spared
        users = {pid for pid in pids if _uses(pid, mark)}
        if not users:
            return
        late = waited > _GRACE_SECONDS
        for pid in users if late else users - asked:
            with contextlib.suppress(OSError):
                # On SIGTERM, clang removes its half-written output.
                os.kill(pid, signal.SIGKILL if late else signal.SIGTERM)
        asked |= users
        time.sleep(0.01)


def _uses(pid: int, mark: bytes) -> bool:
    with contextlib.suppress(OSError):
        if b"-channel-base=" + mark in Path(f"/proc/{pid}/cmdline").read_bytes():
            return True
        # A response file hides the option, but not the open FIFO.
        for entry in os.scandir(b"/proc/%d/fd" % pid):
            with contextlib.suppress(OSError):
                if os.readlink(entry.path).startswith(mark):
                    return True
    return False
