"""Starts one keeper with its worker, and holds the pool's ends of their descriptors."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile

from mlcompopt.pool.keeper import remove_tree
from mlcompopt.pool.message_socket import MessageSocket
from mlcompopt.pool.tray import Tray
from mlcompopt.pool.tree import ProcessTree

# A fresh interpreter: no fork of a process with threads, and no second run of __main__.
_BOOTSTRAP = (
    "import json, os, sys; sys.path[:] = json.loads(os.environ.pop('MLCOMPOPT_SYS_PATH')); "
    "from mlcompopt.pool.keeper import main; main()"
)
_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS"), "1"
)


class WorkerProcess:
    """`tree` is None until the worker has reported its id."""

    def __init__(self) -> None:
        self.tree: ProcessTree | None = None
        self.final_cpu_seconds = 0.0
        self._exit_code: int | None = None
        self._unread = b""
        name = f"mlcompopt-worker-{os.urandom(6).hex()}"
        self._scratch = os.path.join(tempfile.gettempdir(), name)
        environment = {
            **os.environ,
            **_ONE_THREAD,
            "TMPDIR": self._scratch,
            "MLCOMPOPT_SYS_PATH": json.dumps([each for each in sys.path if isinstance(each, str)]),
        }
        ours, theirs = socket.socketpair()
        opened: list[socket.socket | Tray] = [ours]
        try:
            with theirs:
                self.tray = Tray()
                opened.append(self.tray)
                self.report, their_report = socket.socketpair()
                opened.append(self.report)
                with their_report:
                    passed = (theirs.fileno(), self.tray.outlet.fileno(), their_report.fileno())
                    self._keeper = subprocess.Popen(
                        [sys.executable, "-P", "-c", _BOOTSTRAP, *map(str, (os.getpid(), *passed))],
                        stdin=subprocess.DEVNULL,
                        env=environment,
                        pass_fds=passed,
                        process_group=0,  # The terminal's signals are for the owner to act on.
                    )
        except BaseException:
            for each in opened:
                each.close()
            raise
        ours.setblocking(False)
        self.report.setblocking(False)
        self.channel = MessageSocket(ours)

    def read_report(self) -> bool:
        """Takes in what the keeper wrote. False once everything has ended."""
        try:
            data = self.report.recv(256)
        except BlockingIOError:
            return True
        *lines, self._unread = (self._unread + data).split(b"\n")
        for first, *rest in map(bytes.split, lines):
            if rest:
                self._exit_code, self.final_cpu_seconds = int(first), float(rest[0])
            else:
                self.tree = ProcessTree(int(first), self._keeper.pid)
        return bool(data) and self._exit_code is None

    def kill(self) -> None:
        self.channel.hang_up()
        if self.tree is not None:
            self.tree.kill()
            self._keeper.send_signal(signal.SIGCONT)
        else:
            self._keeper.terminate()  # If this is lost, the worker finds the channel closed.

    def release(self) -> str:
        """Frees everything once the report has ended, and says how the worker died."""
        if self.tree is not None:
            if self._exit_code is None:
                self.tree.kill()
            self.tree.forget()
        self.channel.close()
        self.tray.close()
        self.report.close()
        keeper_code = self._keeper.wait()
        remove_tree(self._scratch)
        code = keeper_code if self._exit_code is None else self._exit_code
        if code >= 0:
            return f"exited with code {code}"
        try:
            name = signal.Signals(-code).name
        except ValueError:
            name = f"signal {-code}"
        hint = " (the machine may be out of memory)" if -code == signal.SIGKILL else ""
        return f"was killed by {name}{hint}"
