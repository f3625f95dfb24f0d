"""Follows a command and all that it starts, with ptrace and a seccomp filter, as strace does.

It needs no privilege, and sees static programs and cleared environments too. The filter stops a
process only for the system calls that were asked for. `follow` waits for any child, so it needs a
process of its own, which `following` starts. If that dies, the kernel kills all that it followed.
"""

import contextlib
import ctypes
import errno
import os
import signal
import struct
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from mlcompopt.base.errors import UserError


class _Machine(NamedTuple):
    audit_arch: int
    argument_registers: tuple[int, ...]
    """Where a system call's first arguments stand in `NT_PRSTATUS`."""
    calls: Mapping[str, int]


# fmt: off
_MACHINES = {
    "x86_64": _Machine(0xC000003E, (14, 13, 12, 7), {
        "execve": 59, "open": 2, "creat": 85, "openat": 257, "openat2": 437, "rename": 82,
        "renameat": 264, "renameat2": 316, "link": 86, "linkat": 265, "symlink": 88,
        "symlinkat": 266, "unlink": 87, "unlinkat": 263, "truncate": 76, "mkdir": 83,
        "mkdirat": 258, "rmdir": 84, "chmod": 90, "fchmodat": 268, "utimensat": 280, "stat": 4,
        "lstat": 6, "newfstatat": 262, "statx": 332, "access": 21, "faccessat": 269,
        "faccessat2": 439,
    }),
    "aarch64": _Machine(0xC00000B7, (0, 1, 2, 3), {
        "execve": 221, "openat": 56, "openat2": 437, "renameat": 38, "renameat2": 276,
        "linkat": 37, "symlinkat": 36, "unlinkat": 35, "truncate": 45, "mkdirat": 34,
        "fchmodat": 53, "utimensat": 88, "newfstatat": 79, "statx": 291, "faccessat": 48,
        "faccessat2": 439,
    }),
}
# fmt: on
_CONT, _GETEVENTMSG, _GETREGSET, _SETREGSET = 7, 0x4201, 0x4204, 0x4205
_SEIZE, _LISTEN, _GET_SYSCALL_INFO = 0x4206, 0x4208, 0x420E
_FORKS, _EXEC, _EXIT, _SECCOMP, _STOP = (1, 2, 3), 4, 6, 7, 128
_OPTIONS = sum(1 << event for event in (*_FORKS, _EXEC, _EXIT, _SECCOMP)) | 1 << 20  # EXITKILL
_ALL_CHILDREN = 0x40000000
_PAGE, _RED_ZONE = 4096, 256
_AT_FDCWD = -100

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]


class SystemCall:
    """One that a stopped process is about to make."""

    def __init__(self, pid: int, machine: _Machine, names: Mapping[int, str]) -> None:
        info = ctypes.create_string_buffer(88)
        _ptrace(_GET_SYSCALL_INFO, pid, len(info), info)
        self._free, number, *self.arguments = struct.unpack_from("16x8Q", info)
        self._free -= _RED_ZONE
        self.pid, self.name, self._machine = pid, names.get(number, ""), machine
        self._memory = os.open(f"/proc/{pid}/mem", os.O_RDWR)

    def close(self) -> None:
        os.close(self._memory)

    def integer_at(self, address: int) -> int:
        return int.from_bytes(os.pread(self._memory, 8, address), "little")

    def string_at(self, address: int) -> str:
        data = b""
        while b"\0" not in data:
            at = address + len(data)
            data += os.pread(self._memory, _PAGE - at % _PAGE, at) or b"\0"
        return os.fsdecode(data.partition(b"\0")[0])

    def strings_at(self, address: int) -> list[str]:
        found: list[str] = []
        while address and (pointer := self.integer_at(address + 8 * len(found))):
            found.append(self.string_at(pointer))
        return found

    def path(self, argument: int, folder_argument: int | None = None) -> str:
        """The absolute path that an argument names, with its links and dots as they are."""
        path = self.string_at(self.arguments[argument])
        if path.startswith("/"):
            return path
        folder = _AT_FDCWD
        if folder_argument is not None:
            folder = ctypes.c_int(self.arguments[folder_argument]).value
        link = "cwd" if folder == _AT_FDCWD else f"fd/{folder}"
        return os.path.join(os.readlink(f"/proc/{self.pid}/{link}"), path)

    def replace(self, argument: int, value: str | Sequence[str]) -> None:
        """Points an argument at a string, or at an array of strings.

        It must be short. It goes on the process's stack, which after musl's `posix_spawn` has 5 KB.
        """
        registers = (ctypes.c_uint64 * 64)()
        vector = (ctypes.c_uint64 * 2)(ctypes.addressof(registers), ctypes.sizeof(registers))
        _ptrace(_GETREGSET, self.pid, 1, vector)
        registers[self._machine.argument_registers[argument]] = self._push(value)
        _ptrace(_SETREGSET, self.pid, 1, vector)

    def _push(self, value: str | Sequence[str]) -> int:
        """Stores it in the unused part of the process's stack."""
        if isinstance(value, str):
            data = os.fsencode(value) + b"\0"
        else:
            pointers = [*map(self._push, value)]
            data = struct.pack(f"{len(pointers) + 1}Q", *pointers, 0)
        self._free = (self._free - len(data)) & -16
        if os.pwrite(self._memory, data, self._free) < len(data):
            raise OSError(errno.EFAULT, os.strerror(errno.EFAULT))
        return int(self._free)


class Observer:
    """Each method is called while the process in question is stopped. This one does nothing."""

    calls: Collection[str] = ()
    """The system calls for which it wants `calling`."""

    def forked(self, parent: int, child: int) -> None:
        return

    def calling(self, call: SystemCall) -> None:
        return

    def executed(self, pid: int) -> None:
        return

    def exiting(self, pid: int, status: int) -> None:
        return


class Tracer:
    """Starts `argv`, and tells the observers of all that it does, in their order."""

    def __init__(self, argv: Sequence[str], observers: Sequence[Observer]) -> None:
        if (machine := _MACHINES.get(os.uname().machine)) is None:
            raise UserError(f"A build can be watched only on {' and '.join(_MACHINES)} machines.")
        calls = {name for each in observers for name in each.calls}
        self._machine, self._observers = machine, observers
        self._names = {number: name for name, number in machine.calls.items() if name in calls}
        self._first = _start(argv, machine, self._names)
        self._known, self._early = {self._first}, set[int]()

    def wait(self) -> int:
        """Returns the command's exit status, or minus the signal that killed it."""
        while True:
            pid, status = os.waitpid(-1, _ALL_CHILDREN)
            self._attend(pid, status)
            if pid == self._first and not os.WIFSTOPPED(status):
                return os.waitstatus_to_exitcode(status)

    def wait_for_the_rest(self) -> None:
        """Lets background jobs run unobserved. Their filtered calls would fail without a tracer."""
        self._observers = ()
        while self._known:
            try:
                self._attend(*os.waitpid(-1, _ALL_CHILDREN))
            except ChildProcessError:
                return

    def send_signal(self, number: int) -> None:
        """To every process that is left."""
        for pid in list(self._known):
            with contextlib.suppress(OSError):
                os.kill(pid, number)

    def _attend(self, pid: int, status: int) -> None:
        if not os.WIFSTOPPED(status):
            self._known.discard(pid)
            return
        event, number = status >> 16, os.WSTOPSIG(status)
        if pid not in self._known:  # A child can stop before its parent's fork is reported.
            self._early.add(pid)
            return
        # A process may be killed at any moment, and may pass any address to a system call.
        with contextlib.suppress(ProcessLookupError, FileNotFoundError, OverflowError):
            self._report(pid, event)
        with contextlib.suppress(ProcessLookupError):
            is_paused = event == _STOP and number != signal.SIGTRAP
            _ptrace(_LISTEN if is_paused else _CONT, pid, 0, 0 if event else number)

    def _report(self, pid: int, event: int) -> None:
        if event in _FORKS:
            self._known.add(child := _message(pid))
            for observer in self._observers:
                observer.forked(pid, child)
            if child in self._early:
                self._early.remove(child)
                _ptrace(_CONT, child)
        elif event == _SECCOMP and self._observers:
            with contextlib.closing(SystemCall(pid, self._machine, self._names)) as call:
                for observer in (each for each in self._observers if call.name in each.calls):
                    observer.calling(call)
        for observer in self._observers:
            if event == _EXEC:
                observer.executed(pid)
            elif event == _EXIT:
                observer.exiting(pid, os.waitstatus_to_exitcode(_message(pid)))


def signal_on_parents_death(number: int) -> None:
    """With 0, the process outlives its parent."""
    _libc.prctl(1, number, 0, 0, 0)


def _start(argv: Sequence[str], machine: _Machine, numbers: Collection[int]) -> int:
    gate, opener = os.pipe()
    if not (pid := os.fork()):
        try:
            os.close(opener)
            if os.read(gate, 1):
                for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these two.
                    signal.signal(number, signal.SIG_DFL)
                _install_filter(machine, numbers)
                os.execvp(argv[0], list(argv))
        except OSError as error:
            os.write(2, os.fsencode(f"{argv[0]} can't be run: {error.strerror}\n"))
        finally:
            os._exit(127)
    try:
        _ptrace(_SEIZE, pid, 0, _OPTIONS)
        os.write(opener, b"!")
    except OSError as error:
        raise UserError(
            f"The build can't be watched, because ptrace is refused: {error.strerror}. Don't run "
            "mlcompopt under a debugger or under itself; in a container, allow ptrace."
        ) from error
    finally:
        os.close(gate)
        os.close(opener)
    return pid


def _install_filter(machine: _Machine, numbers: Collection[int]) -> None:
    load, jump_if_equal, answer, allow, trace = 0x20, 0x15, 0x06, 0x7FFF0000, 0x7FF00000
    count = len(numbers)
    code = [(load, 0, 0, 4), (jump_if_equal, 0, count + 1, machine.audit_arch), (load, 0, 0, 0)]
    code += [(jump_if_equal, count - at, 0, number) for at, number in enumerate(numbers)]
    code += [(answer, 0, 0, allow), (answer, 0, 0, trace)]
    packed = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in code))
    program = struct.pack("HP", len(code), ctypes.addressof(packed))
    no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    if _libc.prctl(no_new_privileges, 1, 0, 0, 0) or _libc.prctl(set_seccomp, filter_mode, program):
        raise OSError(ctypes.get_errno(), "this kernel takes no seccomp filter")


def _message(pid: int) -> int:
    message = ctypes.c_ulong()
    _ptrace(_GETEVENTMSG, pid, 0, ctypes.byref(message))
    return message.value


def _ptrace(request: int, pid: int, address: int = 0, data: object = 0) -> None:
    if _libc.ptrace(request, pid, address, data) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
