"""The process between a pool and each worker, which cleans up after either of them.

A paused worker can't notice that its owner died, and a killed one can't end its children. The
keeper is never paused and runs no foreign code. It adopts the worker's orphans, and sleeps until
the worker or the owner ends. Then it kills every descendant and removes the worker's TMPDIR.

It writes two lines to the pool: the worker's id, and later its exit code and CPU seconds. The
pool can't get those from wait(), because the program around it may ignore SIGCHLD.
"""

import contextlib
import ctypes
import fcntl
import os
import resource
import shutil
import signal
import sys

from mlcompopt.pool import procfs, serve, tree

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_ENDING = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
_WATCHED = {signal.SIGCHLD, signal.SIGCONT, *_ENDING}


def main() -> None:
    owner, channel, tray, report = map(int, sys.argv[1:])
    del sys.argv[1:]
    signal.pthread_sigmask(signal.SIG_SETMASK, _WATCHED)
    for signum in _WATCHED:
        signal.signal(signum, signal.SIG_DFL)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Without it, orphans are reached through the group alone.
    # The one signal that also wakes a stopped process.
    patience = 3600.0 if _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT) else 0.5
    scratch = os.environ["TMPDIR"]
    os.mkdir(scratch, 0o700)
    lifeline, held_end = os.pipe()
    worker = os.fork()
    if worker == 0:
        os.close(held_end)
        _become_worker(lifeline, report)
        serve.unbuffer_output()
        serve.serve(channel, tray)
        return
    try:
        os.close(channel)
        os.close(tray)
        os.close(lifeline)
        exit_code = _watch(owner, worker, patience)
    finally:
        _kill_descendants(worker)
        remove_tree(scratch)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    with contextlib.suppress(BrokenPipeError):
        os.write(report, f"{exit_code} {usage.ru_utime + usage.ru_stime}\n".encode())
    os._exit(0)


def _prctl(option: int, value: int) -> bool:
    """False if it is refused, as some emulators and sandboxes do."""
    return not ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _become_worker(lifeline: int, report: int) -> None:
    # A group and not a session, which would get a scheduler autogroup that nice doesn't cross.
    os.setpgid(0, 0)
    # Should the keeper itself be killed, its end of the lifeline closes. The kernel then sends
    # this group SIGKILL in place of SIGIO, which needs no running thread here.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with contextlib.suppress(BrokenPipeError):
        os.write(report, f"{os.getpid()}\n".encode())
    os.close(report)


def _watch(owner: int, worker: int, patience: float) -> int:
    """Reaps orphans until it is time to clean up. Returns the worker's exit code."""
    while os.getppid() == owner:
        received = signal.sigtimedwait(_WATCHED, patience)
        if received is not None and received.si_signo in _ENDING:
            return -received.si_signo
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == worker:
                return os.waitstatus_to_exitcode(ended[1])
    return -signal.SIGKILL


def _kill_descendants(worker: int) -> None:
    tree.kill_families(procfs.children(os.getpid()))  # First, while parents lead to children.
    tree.send(-worker, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while True:  # Whoever slips through one round is adopted, and met in the next.
            tree.kill_families(procfs.children(os.getpid()))
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            signal.sigtimedwait([signal.SIGCHLD], 0.05)


def remove_tree(path: str) -> None:
    """Removes a folder if it exists, also one in which a worker left read-only folders."""
    shutil.rmtree(path, ignore_errors=True)
    if os.path.exists(path):
        for parent, folders, _ in os.walk(path):
            for folder in (os.path.join(parent, name) for name in folders):
                if not os.path.islink(folder):
                    with contextlib.suppress(OSError):
                        os.chmod(folder, 0o700)
        shutil.rmtree(path, ignore_errors=True)
