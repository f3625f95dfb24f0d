"""Choosing a clang, and finding out by trial what it can do."""

import contextlib
import functools
import hashlib
import os
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlcompopt.errors import UserError
from mlcompopt.llvm.channel import Header
from mlcompopt.llvm.inliner import DEFAULT_FEATURE, INCLUDE_DEFAULT, Decide, advised_compile
from mlcompopt.llvm.process import Process, ToolError, run_tool
from mlcompopt.llvm.wheel import wheel_dir, wheel_driver

_PROBE_SECONDS = 60
# One call, which any heuristic inlines.
_PROBE_SOURCE = "static int next(int x) { return x + 1; }\nint f(int x) { return next(x); }\n"
_WHAT_WORKS = (
    "Use clang 19 or later (on Debian, apt install clang-19 and pass --clang_path=clang-19), "
    "or --clang_path=wheel for the clang that came with mlcompopt."
)


@dataclass(frozen=True)
class Toolchain:
    """A clang that has shown that its inliner takes advice, and a linker."""

    request: str
    """What `find_toolchain` takes to find this clang again, on another machine too."""
    clang: tuple[str, ...]
    """The start of a command line. `-cc1` may follow."""
    driver: tuple[str, ...]
    """The start of a driver command line that compiles for this machine unless told otherwise."""
    linker: tuple[str, ...]
    version: str
    identity: str
    """Differs between compilers whose sizes can't be compared."""
    features: tuple[str, ...]
    labels_are_sound: bool
    """False where asking for the heuristic's answer overwrites a feature, as in clang 19."""

    def __str__(self) -> str:
        place = "the ziglang wheel" if self.request == "wheel" else self.clang[0]
        return f"{self.version} from {place}"


def find_toolchain(clang_path: str | None = None) -> Toolchain:
    """Returns the clang at `clang_path`, which may be a name on PATH or `wheel`.

    By default, that is `clang` on PATH if it can do the job, and else the wheel's.
    """
    if clang_path is None:
        with contextlib.suppress(UserError):
            return find_toolchain("clang")
        clang_path = "wheel"
    if clang_path == "wheel":
        driver = wheel_driver()
        return _probe(clang_path, driver[:2], driver)
    found = shutil.which(os.path.expanduser(clang_path))
    if found is None:
        raise UserError(f"There is no program {clang_path!r} to compile with. {_WHAT_WORKS}")
    found = os.path.abspath(found)
    return _probe(found if os.sep in clang_path else clang_path, (found,), (found,))


@functools.cache
def _probe(request: str, clang: tuple[str, ...], driver: tuple[str, ...]) -> Toolchain:
    seen: list[dict[str, bytes]] = []

    def advisor(header: Header) -> Decide:
        def decide(raw: bytes) -> bool:
            seen.append({name: raw[at : at + 8] for name, at in header.offsets.items()})
            return False

        return decide

    with tempfile.TemporaryDirectory(prefix="mlcompopt-") as scratch:
        folder = Path(scratch)
        (folder / "probe.c").write_text(_PROBE_SOURCE)
        argv = [*driver, "-x", "c", "-Oz", "-c", "probe.c", "-o", "probe.o", *INCLUDE_DEFAULT]
        try:
            banner = run_tool([*clang, "--version"], folder, _spawn_briefly)
            advised_compile(argv, advisor, folder, _spawn_briefly)
            if not seen:
                raise ToolError("its inliner asked for no advice")
        except ToolError as error:
            raise UserError(
                f"{clang[0]} can't take inlining advice: {error}\n{_WHAT_WORKS}"
            ) from error
    title = banner.decode(errors="replace").partition("\n")[0]
    fingerprint = f"{title} {os.path.getsize(clang[0])} {list(seen[0])}"
    return Toolchain(
        request=request,
        clang=clang,
        driver=driver,
        linker=(str(wheel_dir() / "zig"), "ld.lld"),
        version=title.partition(" (")[0],
        identity=hashlib.sha256(fingerprint.encode()).hexdigest()[:16],
        features=tuple(name for name in seen[0] if name != DEFAULT_FEATURE),
        labels_are_sound=any(seen[0].get(DEFAULT_FEATURE, b"")),
    )


@contextlib.contextmanager
def _spawn_briefly(argv: Sequence[str], **options: Any) -> Iterator[Process]:
    """Runs a program that may hang, or be a script around the real one."""
    with subprocess.Popen(argv, process_group=0, **options) as process:

        def kill() -> None:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

        timer = threading.Timer(_PROBE_SECONDS, kill)
        timer.start()
        try:
            yield process
        finally:
            timer.cancel()
            timer.join()
            kill()
