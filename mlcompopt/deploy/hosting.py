"""One compile or link with advisors on their channels, as if the build had started clang itself.

Clang keeps the launcher's process group, terminal, descriptors and environment. It spins for ever
if it outlives the channel, so three things see to its end: the launcher passes signals on, the
kernel sends SIGTERM when the launcher dies, and a guardian process ends whatever is left.
"""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from mlcompopt.toolchains.invocation import program_of
from mlcompopt.toolchains.llvm.allocator import allocators
from mlcompopt.toolchains.llvm.channel import Advisor, Channels
from mlcompopt.toolchains.llvm.command_line import for_compiler, for_linker, with_flags
from mlcompopt.toolchains.llvm.costs import NOISE
from mlcompopt.toolchains.policy_file import StoredNetwork
from mlcompopt.toolchains.process import Process
from mlcompopt.toolchains.scripts import Applied

_PASSED_ON = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
)
_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 1.0
_GIVE_UP_SECONDS = 10.0
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGBUS, signal.SIGTRAP)


def run_under(
    applied: Applied, plain: Sequence[str], network: StoredNetwork, say: Callable[[str], None]
) -> tuple[int, bool]:
    """Returns the status, and whether `plain` had to take the place of the policy's command."""
    advisors = allocators(applied.allocator) if applied.allocator else []
    if applied.inlines:
        from mlcompopt.deploy.inference import bind
        from mlcompopt.toolchains.llvm.inliner import Inliner, greedy

        advisors.insert(0, Inliner(greedy(lambda offsets: bind(network, offsets))))
    argv, wrap = applied.argv, for_linker if applied.decides_in_link else for_compiler
    has_asked = any("color" in word and word.startswith("-f") for word in argv)
    if os.isatty(2) and not has_asked and "lld" not in os.path.basename(program_of(argv)[-1]):
        argv = with_flags(argv, ["-fdiagnostics-color"])
    with open(os.memfd_create("said"), "r+b") as errors:
        status = _run_advised(argv, advisors, wrap, errors.fileno())
        errors.seek(0)
        said = re.sub(NOISE, b"", errors.read())
    if "-" in plain or not (status > 0 or -status in _CRASHES):
        with contextlib.suppress(OSError), open(2, "wb", closefd=False) as shown:
            shown.write(said)
        return status, False
    if (status := _run_advised(plain, (), wrap, 2)) == 0:
        from mlcompopt.toolchains.llvm.versions import OLDEST, major_of

        why = said.decode(errors="replace").partition("\n")[0]
        if (major := major_of(program_of(plain)) or OLDEST) < OLDEST:
            why = f"{plain[0]} is clang {major}, and a policy needs clang {OLDEST} or later."
        say(f"This command fails under the policy, so it goes without: {why}")
    return status, True


def leave(status: int) -> NoReturn:
    """Build tools and shells tell a signal from a failure, so this ends as clang did."""
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    # Nothing is buffered, and tearing the interpreter down takes milliseconds.
    os._exit(128 - status if status < 0 else status)


def _run_advised(
    argv: Sequence[str],
    advisors: Sequence[Advisor],
    wrap: Callable[[Sequence[str], list[str]], list[str]],
    errors: int,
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
            stderr=errors,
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
