"""The process that follows a build, and how its owner starts and ends it.

The build stays in the terminal's process group. So it gets Ctrl-C and Ctrl-Z, and can ask for a
passphrase. If a signal reaches only the owner, or the owner is killed, the build gets SIGTERM, on
which Make deletes what it has half made. Jobs that a finished build leaves behind run on.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from mlcompopt.base.errors import UserError
from mlcompopt.tracing import ptrace
from mlcompopt.tracing.ptrace import Observer, Tracer

_END, _GRACE_SECONDS = signal.SIGUSR1, 10
_FROM_THE_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM)


def follow(module: str, arguments: Sequence[str], **options: Any) -> int:
    """Runs a module that calls `serve`, and returns its status. `options` are `Popen`'s."""
    answer, writer = os.pipe()
    os.set_inheritable(writer, True)
    if options.get("close_fds", True):
        options["pass_fds"] = [*options.get("pass_fds", ()), writer]
    with open(answer, "rb") as answers:
        try:
            argv = [sys.executable, "-P", "-m", module, str(writer), *arguments]
            process = subprocess.Popen(argv, **options)
        finally:
            os.close(writer)
        try:
            said = answers.read()
        except BaseException:
            process.send_signal(_END)
            process.wait()
            raise
    if not said:
        return process.wait() or 1
    threading.Thread(target=process.wait, daemon=True).start()  # It stays for background jobs.
    return int(said)


class Follower:
    """In the following process: runs one command after another."""

    def __init__(self) -> None:
        self.is_interrupted = False
        self._tracer: Tracer | None = None
        for number in _FROM_THE_TERMINAL:
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, self._note)
        signal.signal(_END, self._on_request)
        signal.signal(signal.SIGALRM, lambda *_: self._send(signal.SIGKILL))
        ptrace.signal_on_parents_death(_END)

    def run(self, argv: Sequence[str], observers: Sequence[Observer]) -> int:
        if self.is_interrupted:
            return -signal.SIGTERM
        self._tracer = Tracer(argv, observers)
        return self._tracer.wait()

    def end(self) -> None:
        """Asks the command to end, and kills it if it doesn't."""
        self._send(signal.SIGTERM)
        signal.alarm(_GRACE_SECONDS)

    def wait_until_ended(self) -> None:
        """For a command that has been interrupted. What doesn't end by itself is killed."""
        signal.alarm(_GRACE_SECONDS)
        self.wait_for_the_rest()

    def wait_for_the_rest(self) -> None:
        if self._tracer:
            self._tracer.wait_for_the_rest()
        signal.alarm(0)

    def _note(self, *_: object) -> None:
        """The build has had this signal too. A second one would cut its cleaning up short."""
        self.is_interrupted = True

    def _on_request(self, *_: object) -> None:
        if not self.is_interrupted:
            self._send(signal.SIGTERM)
        self.is_interrupted = True
        signal.alarm(_GRACE_SECONDS)

    def _send(self, number: int) -> None:
        if self._tracer:
            self._tracer.send_signal(number)


def serve(work: Callable[[Follower, Sequence[str]], int]) -> NoReturn:
    """The main function of a module that `follow` runs."""
    writer, follower = int(sys.argv[1]), Follower()
    os.set_inheritable(writer, False)
    try:
        status = work(follower, sys.argv[2:])
    except (UserError, OSError) as error:
        sys.exit(f"mlcompopt: {error}")
    if follower.is_interrupted:
        follower.wait_until_ended()
    ptrace.signal_on_parents_death(0)
    with contextlib.suppress(OSError):
        os.write(writer, b"%d" % status)
    os.closerange(0, os.sysconf("SC_OPEN_MAX"))  # Whoever reads the build's output can go on.
    follower.wait_for_the_rest()
    os._exit(0)
