"""The main loop of a worker process."""

import contextlib
import os
import resource
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Sequence
from typing import Any

from mlcompopt.pool import messages, pickling, procfs, shared_file, tray, tree
from mlcompopt.pool.cancellation import CallInterrupted, CancellationManager
from mlcompopt.pool.errors import SerializationError
from mlcompopt.pool.message_socket import Message, MessageSocket
from mlcompopt.pool.messages import Reply
from mlcompopt.pool.pickling import Part

_Answer = tuple[Reply, Sequence[Part]]


def serve(channel: int, outlet: int) -> None:
    """Builds the worker's object, then answers calls until the pool hangs up."""
    connection, calls_ahead = socket.socket(fileno=channel), socket.socket(fileno=outlet)
    for each in (connection, calls_ahead):
        each.set_inheritable(False)
    connection.setblocking(True)
    with connection, calls_ahead, contextlib.suppress(EOFError, ConnectionError):
        _Server(MessageSocket(connection), calls_ahead).run()


def _failure(error: BaseException) -> tuple[str, str]:
    return pickling.describe(error), "".join(traceback.format_exception(error))


class _Server:
    def __init__(self, channel: MessageSocket, outlet: socket.socket) -> None:
        self._channel, self._outlet = channel, outlet
        # A process asleep in recv() is also woken, for nothing, when its last reply is read.
        self._inputs = select.poll()
        self._inputs.register(channel, select.POLLIN)
        self._inputs.register(outlet, select.POLLIN)
        self._manager = CancellationManager.current()
        self._pid, self._keeper = os.getpid(), os.getppid()
        self._signalled = False
        self._survivors: tuple[int, ...] = ()
        self._target: object = None
        self._siblings = None
        if procfs.lists_children():
            self._siblings = os.open(f"/proc/{self._keeper}/task/{self._keeper}/children", 0)

    def run(self) -> None:
        signal.signal(messages.CANCEL_SIGNAL, self._on_signal)
        sys.unraisablehook = self._on_unraisable
        while True:
            self._answer_one()

    def _next_message(self) -> Message:
        while not self._channel.buffered and (ready := self._inputs.poll()):
            if any(descriptor == self._channel.fileno() for descriptor, _ in ready):
                break
            if (call := tray.take(self._outlet)) is not None:  # Or the pool took it back.
                return (messages.CALL, call[1], {}), [call[2]]
        while (message := self._channel.receive()) is None:
            pass
        return message

    def _answer_one(self) -> None:
        (kind, *details), parts = self._next_message()
        began = time.perf_counter()
        if kind == messages.CANCEL:
            return  # Its call has been answered already.
        if kind == messages.START:
            reply, result = self._start(parts)
        else:
            method, copies = details
            shared_file.local_copies = copies
            reply, result = self._call_interruptibly(method, parts)
        if os.getpid() != self._pid:
            os._exit(0)  # The call forked, and this is the copy.
        self._survivors = self._offspring()
        header = (*reply[:-3], time.perf_counter() - began, self._cpu_seconds(), self._survivors)
        sent = self._channel.send(header, result)
        while not sent:
            sent = self._channel.flush()

    def _start(self, parts: Sequence[Part]) -> _Answer:
        try:
            self._target = pickling.load(parts)()
        except BaseException as error:
            return Reply("exception", *_failure(error)), ()
        return Reply("result"), ()

    def _on_signal(self, *_: object) -> None:
        # A signal can be late, and meant for the call before. CANCEL on the channel can't.
        self._signalled = True
        if self._manager._armed and self._channel.has_input():
            self._manager._interrupt()

    def _on_unraisable(self, unraisable: "sys.UnraisableHookArgs") -> None:
        if unraisable.exc_type is CallInterrupted:
            # Python drops what is raised in a finalizer. The pool's next signal raises it again.
            self._manager._armed = True
        else:
            sys.__unraisablehook__(unraisable)

    def _call_interruptibly(self, method: str, parts: Sequence[Part]) -> _Answer:
        manager = self._manager
        answer: _Answer = Reply("interrupted"), ()
        try:
            try:
                manager._begin_call()
                if self._signalled:  # It can be early, too.
                    self._on_signal()
                    self._signalled = False
                answer = self._call(method, parts)
            finally:
                manager._armed = False
        except CallInterrupted:
            pass
        if manager.cancelled:
            self._clear_up()
        return answer

    def _call(self, method: str, parts: Sequence[Part]) -> _Answer:
        started = time.perf_counter()
        try:
            args, kwargs = pickling.load(parts)
        except Exception as error:
            return Reply("unreadable", *_failure(error)), ()
        unpickle_seconds = time.perf_counter() - started
        kind: Any = "result"
        trace = ""
        try:
            value = getattr(self._target, method)(*args, **kwargs)
        except (CallInterrupted, SystemExit):
            raise
        except BaseException as error:
            kind, value, trace = "exception", error, _failure(error)[1]
        if type(value) in pickling.ATOMS:
            pickled = pickling.dump_atoms(value)
            return Reply(kind, "", "", unpickle_seconds, pickled.seconds), pickled.parts
        name = pickling.type_name(type(value))
        try:
            pickled = pickling.dump(value, f"the {kind} ({name}) of {method}() from the worker")
        except SerializationError as error:
            return Reply("unpicklable", str(error), trace or _failure(error)[1]), ()
        finally:
            del value  # An exception's traceback refers to this frame, and so to the arguments.
        return Reply(kind, name, trace, unpickle_seconds, pickled.seconds), pickled.parts

    def _offspring(self) -> tuple[int, ...]:
        """Two system calls tell that there is none, which is the usual case."""
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            if self._siblings is None or len(os.pread(self._siblings, 64, 0).split()) < 2:
                return ()
        return tuple(tree.offspring(self._pid, self._keeper))

    def _clear_up(self) -> None:
        """Kills what the call started since the pool last looked, and reaps it all."""
        while doomed := set(self._offspring()).difference(self._survivors):
            tree.kill_families(doomed)
            for pid in doomed:
                try:
                    os.waitpid(pid, 0)
                except ChildProcessError:
                    time.sleep(0.001)  # An orphan, which the keeper reaps.

    def _cpu_seconds(self) -> float:
        reaped = resource.getrusage(resource.RUSAGE_CHILDREN)
        total = time.process_time() + reaped.ru_utime + reaped.ru_stime
        if self._survivors:
            total += procfs.cpu_seconds(procfs.family(self._survivors))
        return total


def unbuffer_output() -> None:
    """A worker may end by SIGKILL, which would lose what it had printed."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(line_buffering=True)
