"""The process that runs a build and records what each of its programs reads and writes.

A file is known by its content at the moment of the access, since builds overwrite and delete.
"""

import hashlib
import os
import stat
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from mlcompopt.base import records
from mlcompopt.base.errors import UserError
from mlcompopt.base.words import expand_response_files
from mlcompopt.toolchains.invocation import Tool, arguments_of, read, tool_of, value_of
from mlcompopt.tracing import following, ptrace
from mlcompopt.tracing.accesses import CALLS, KERNELS, SYMLINKS, PathResolver, accesses_of
from mlcompopt.tracing.journal import Journal
from mlcompopt.tracing.overlay import Overlay
from mlcompopt.tracing.steering import Steering, Undoing

VERSION = 1
SYSTEM = ("/usr/", "/lib/", "/lib64/", "/bin/", "/sbin/", "/etc/", "/nix/", "/snap/", "/run/")
"""What is read from these belongs to the machine, unless the build is in there too."""
PIPES = "/.pipes/"
"""A pipe is recorded as a file in this made-up folder."""
_SOURCES = ("/usr/src/", "/usr/local/src/")
_TOOLCHAINS = ("/usr/include/", "/usr/lib/", "/usr/lib64/", "/nix/")


class Order(msgspec.Struct):
    argv: list[str]
    store: str
    """The folder for the contents of files, each named by its digest. If empty, none is kept."""
    clock: int = 0
    flags: tuple[str, ...] = ()
    """For linkers, which are to let an image pass that is too large."""
    scripts: dict[str, str] = {}
    """Linker scripts, and the relaxed copies that the linker is to get in their place."""
    journal: str = ""
    """The folder of a journal in which to enter what the command changes."""
    overlay: str = ""
    """A folder that takes all that the command writes."""
    only_compiles: bool = False


class Process(msgspec.Struct):
    """A program that ran. A compiler or linker also stands for all that it started."""

    argv: list[str]
    directory: str
    environment: dict[str, str]
    """As far as it differs from that of the build."""
    parent: int | None
    tool: Tool | None
    start: int
    end: int = 0
    status: int = 0
    stdin: str = ""
    stdout: str = ""
    """A file or a pipe, unless errors go there too."""
    executed: set[str] = msgspec.field(default_factory=set)
    reads: dict[str, tuple[str, int]] = {}
    """The digest of each file that it read before writing it, and the time."""
    outputs: dict[str, str] = {}
    """The digest, at its end, of each file that it or its descendants wrote."""
    folders: set[str] = msgspec.field(default_factory=set)
    links: dict[str, str] = {}


class Trace(msgspec.Struct):
    status: int
    processes: list[Process]
    policies: list[str] = []
    """Those that the build applies itself, and that were taken out."""


@dataclass
class _Running:
    process: Process
    number: int
    pid: int
    parent: "_Running | None"
    written: set[str] = field(default_factory=set)


def store_content(content: bytes, store: Path) -> str:
    digest = hashlib.sha256(content).hexdigest()[:32]
    if not (store / digest).exists():
        partial = store / f".{digest}.{os.getpid()}"  # Several recorders may share the store.
        partial.write_bytes(content)
        partial.chmod(0o700)
        partial.replace(store / digest)
    return digest


class _Recorder(ptrace.Observer):
    calls = ("execve", *CALLS, *SYMLINKS)

    def __init__(self, order: Order, locate: Callable[[str], str], scratch: str) -> None:
        self._locate, self._unseen = locate, (*KERNELS, PIPES, os.path.join(scratch, "command-"))
        self.processes: list[Process] = []
        self._order, self._clock = order, order.clock
        self._own: tuple[str, ...] = (os.path.join(os.getcwd(), ""), *_SOURCES)
        """The folders that hold the build's own files, even if they are among the system's."""
        self._log = _stream(os.getpid(), 1)
        self._running: dict[int, _Running] = {}
        self._starting: dict[int, str] = {}
        self._router = PathResolver()
        self._digests: dict[str, tuple[tuple[int, ...], str]] = {}
        self._made: set[str] = set()

    def forked(self, parent: int, child: int) -> None:
        if parent in self._running:
            self._running[child] = self._running[parent]

    def calling(self, call: ptrace.SystemCall) -> None:
        running = self._running.get(call.pid)
        if call.name == "execve":
            self._starting[call.pid] = call.path(0)
        elif call.name in SYMLINKS:
            self._router.forget()
        elif running:
            for access in accesses_of(call):
                if (
                    access.writes
                    or os.path.isfile(self._locate(os.path.normpath(access.path)))
                    or os.path.isfile(access.path)
                ):
                    self._note(running, access.path, access.reads, access.writes)

    def executed(self, pid: int) -> None:
        parent, program = self._running.get(pid), os.readlink(f"/proc/{pid}/exe")
        if parent and parent.process.tool:
            parent.process.executed.add(self._note(parent, program, True, False))
            return
        argv, directory = _strings(pid, "cmdline") or [""], os.readlink(f"/proc/{pid}/cwd")
        named = self._starting.pop(pid, program)
        if os.path.realpath(named) == program:  # Else it was a script, and this is its interpreter.
            argv[0] = named
        tool = tool_of(argv)
        if tool or program.endswith("ar"):
            try:
                argv[1:] = expand_response_files(argv[1:], directory)
            except UserError:
                tool = None  # It fails, and says why.
        argv = [word for word in argv if word not in self._order.flags]
        folders = _include_folders(argv, directory) if tool else []
        self._claim(folders, argv if tool else [], directory)
        pairs = (entry.partition("=")[::2] for entry in _strings(pid, "environ"))
        environment = {name: value for name, value in pairs if os.environ.get(name) != value}
        number = parent.number if parent else None
        process = Process(argv, directory, environment, number, tool, self._tick())
        for route in map(self._router.route, folders):
            process.folders.update([route.path, *route.folders])
            process.links.update(route.links)
        self._running[pid] = running = _Running(process, len(self.processes), pid, parent)
        self.processes.append(process)
        process.executed.add(self._note(running, os.path.join(directory, argv[0]), True, False))
        stdin, stdout, stderr = (_stream(pid, number) for number in range(3))
        if stdin:
            process.stdin = self._note(running, stdin, True, False)
        if stdout not in ("", stderr, self._log):
            appends = os.path.isfile(stdout) and os.path.getsize(stdout) > 0
            process.stdout = self._note(running, stdout, appends, True)

    def exiting(self, pid: int, status: int) -> None:
        running = self._running.pop(pid, None)
        while running and running.pid == pid:  # It may have become one program after another.
            process = running.process
            process.end, process.status = self._tick(), status
            process.outputs = dict(self._contents(running.written))
            if running.parent:
                running.parent.written.update(process.outputs)
            running = running.parent

    def _note(self, running: _Running, path: str, reads: bool, writes: bool) -> str:
        """Records an access, and returns the real path."""
        if path.startswith(self._unseen) and not path.startswith("/dev/shm/"):
            return path
        route, process = self._router.route(path), running.process
        real = route.path
        if not writes and real.startswith(SYSTEM) and not self._is_the_builds(real):
            process.links.update(link for link in route.links if self._is_the_builds(link[0]))
            return real
        process.folders.update(route.folders)
        process.links.update(route.links)
        if reads and real not in running.written and real not in process.reads:
            for _, digest in self._contents([real]):
                process.reads[real] = digest, self._tick()
        if writes:
            running.written.add(real)
            process.folders.add(os.path.dirname(real))
            self._made.add(real)
            self._digests.pop(real, None)
        return real

    def _claim(self, folders: list[str], argv: list[str], directory: str) -> None:
        """A source is the build's wherever it lies, and so is what lies beside it."""
        named = (os.path.join(directory, each) for each in read(argv).sources) if argv else ()
        for folder in [*folders, *map(os.path.dirname, named)]:
            real = os.path.join(os.path.realpath(folder), "")
            is_toolchains = real.startswith(_TOOLCHAINS) and folder in folders
            if real.startswith(SYSTEM) and not (is_toolchains or real.startswith(self._own)):
                self._own += (real,)

    def _is_the_builds(self, path: str) -> bool:
        return path.startswith(self._own) or path in self._made

    def _contents(self, paths: Iterable[str]) -> Iterable[tuple[str, str]]:
        """Stores those that are regular files, and yields each with its digest."""
        for path in paths if self._order.store else ():
            try:
                status = os.stat(self._locate(path))
                if not stat.S_ISREG(status.st_mode):
                    continue
                stamp = status.st_ino, status.st_size, status.st_mtime_ns
                is_known = self._digests.get(path, (None,))[0] == stamp
                content = b"" if is_known else Path(self._locate(path)).read_bytes()
            except OSError:
                continue
            if not is_known:
                self._digests[path] = stamp, store_content(content, Path(self._order.store))
            yield path, self._digests[path][1]

    def _tick(self) -> int:
        self._clock += 1
        return self._clock


def _include_folders(argv: Sequence[str], directory: str) -> list[str]:
    """Those that exist. A compiler may warn of a missing one, though it reads nothing there."""
    flags = ("-I", "-iquote", "-isystem", "-idirafter")
    named = (value_of(argument, flag) for argument in arguments_of(argv[1:]) for flag in flags)
    return [*filter(os.path.isdir, (os.path.join(directory, each) for each in named if each))]


def _strings(pid: int, name: str) -> list[str]:
    return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes()).split("\0")[:-1]


def _stream(pid: int, number: int) -> str:
    try:
        target = os.readlink(f"/proc/{pid}/fd/{number}")
    except OSError:
        return ""
    if target.startswith("pipe:"):
        return PIPES + target[6:-1]
    return target if os.path.isfile(target) else ""


def _main(follower: following.Follower, paths: Sequence[str]) -> int:
    order_path, trace_path = map(Path, paths)
    order, scratch = records.load(Order, order_path, VERSION, ""), str(order_path.parent)
    overlay = Overlay(order.overlay, scratch, not order.only_compiles) if order.overlay else None
    recorder = _Recorder(order, overlay.locate if overlay else str, scratch)
    steering = Steering(scratch, order.flags, order.scripts)
    undoing = Undoing(Journal(order.journal), scratch) if order.journal else None
    status = follower.run(order.argv, [*filter(None, [recorder, undoing, overlay, steering])])
    if undoing:  # What a background job went on to write would stay.
        follower.end()
        follower.wait_for_the_rest()
    records.save(Trace(status, recorder.processes, steering.policies), trace_path, VERSION)
    return 0


if __name__ == "__main__":
    following.serve(_main)
