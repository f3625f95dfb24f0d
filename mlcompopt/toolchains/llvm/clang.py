"""Choosing a clang, and finding out by trial what it can do."""

import dataclasses
import functools
import hashlib
import os
import shutil
import time
from dataclasses import dataclass

from mlcompopt.base.errors import MachineError, UserError
from mlcompopt.toolchains.builtin import target_of
from mlcompopt.toolchains.configuration import Kind
from mlcompopt.toolchains.llvm import embeddings
from mlcompopt.toolchains.llvm.catalogue import catalogue_for
from mlcompopt.toolchains.llvm.channel import Header, advised_compile
from mlcompopt.toolchains.llvm.inliner import DEFAULT_FEATURE, INCLUDE_DEFAULT, Decide, Inliner
from mlcompopt.toolchains.llvm.scratch import watched_scratch
from mlcompopt.toolchains.llvm.versions import adapted, major_in
from mlcompopt.toolchains.llvm.wheel import wheel_driver, wheel_linker
from mlcompopt.toolchains.policy import Policy, builtin_with_network, empty_policy
from mlcompopt.toolchains.process import ToolError, run_tool
from mlcompopt.toolchains.protocols import Catalogue

_OLDEST, _NEWEST_TESTED = 19, 22
_FIRST_WITH_CHANNEL = 17
_PROBE_SECONDS = 60
# One call, which any heuristic inlines.
_PROBE_SOURCE = "static int next(int x) { return x + 1; }\nint f(int x) { return next(x); }\n"
_WHAT_WORKS = (
    f"Use clang {_OLDEST} or later (on Debian, apt install clang-{_OLDEST} and pass "
    f"--clang_path=clang-{_OLDEST}), or --clang_path=wheel for the clang that came with mlcompopt."
)


@dataclass(frozen=True)
class Clang:
    """A `Toolchain`: a clang that has shown that its inliner takes advice, and a linker."""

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

    @property
    def major_version(self) -> int | None:
        return major_in(self.version)

    def require_embeddings(self) -> None:
        if not _offers_embeddings(self.driver):
            raise UserError(
                f"{self} gives its inliner no IR2Vec embeddings. Use clang 22 or later, such as "
                "--clang_path=wheel."
            )

    def empty_policy(self, kind: Kind, exempt_files: tuple[str, ...] = ()) -> Policy:
        return empty_policy(self.version, kind, exempt_files)

    def catalogue(self, kind: Kind, triple: str, for_speed: bool = False) -> Catalogue:
        return catalogue_for(kind, triple, for_speed)

    def adapt(self, policy: Policy) -> tuple[Policy, str]:
        config, warning = adapted(policy.config, policy.compiler, self.clang)
        return dataclasses.replace(policy, config=config), warning

    def builtin(self, kind: Kind, triple: str) -> Policy:
        return self.adapt(builtin_with_network(kind, target_of(triple)))[0]

    def __str__(self) -> str:
        place = "the ziglang wheel" if self.request == "wheel" else self.clang[0]
        return f"{self.version} from {place}"


def find_toolchain(clang_path: str | None = None) -> Clang:
    """Returns the clang at `clang_path`, which may be a name on PATH or `wheel`.

    By default, that is `clang` on PATH if its version is tested and it works, and else the wheel's.
    """
    if clang_path is None:
        return _tested_clang_on_path() or find_toolchain("wheel")
    if clang_path == "wheel":
        driver = wheel_driver()
        return _probe(clang_path, driver[:2], driver)
    found = shutil.which(os.path.expanduser(clang_path))
    if found is None:
        raise UserError(f"There is no program {clang_path!r} to compile with. {_WHAT_WORKS}")
    found = os.path.abspath(found)
    return _probe(found if os.sep in clang_path else clang_path, (found,), (found,))


def _tested_clang_on_path() -> Clang | None:
    try:
        toolchain = find_toolchain("clang")
    except MachineError:  # A passing fault must not decide which compiler is used.
        raise
    except UserError:
        return None
    return toolchain if _OLDEST <= (toolchain.major_version or 0) <= _NEWEST_TESTED else None


@functools.cache
def _offers_embeddings(driver: tuple[str, ...]) -> bool:
    """Another clang refuses the options. It reads no vocabulary unless its inliner runs."""
    argv = [*driver, "-x", "c", "-c", "probe.c", *embeddings.flags_for("unread")]
    with watched_scratch(_PROBE_SECONDS) as (folder, spawner):
        (folder / "probe.c").write_text(_PROBE_SOURCE)
        try:
            run_tool(argv, folder, spawner)
        except ToolError:
            return False
    return True


@functools.cache
def _probe(request: str, clang: tuple[str, ...], driver: tuple[str, ...]) -> Clang:
    seen: list[dict[str, bytes]] = []

    def advisor(header: Header) -> Decide:
        def decide(raw: bytes) -> bool:
            seen.append({name: raw[at : at + 8] for name, at in header.offsets.items()})
            return False

        return decide

    deadline = time.monotonic() + _PROBE_SECONDS
    with watched_scratch(_PROBE_SECONDS) as (folder, spawner):
        (folder / "probe.c").write_text(_PROBE_SOURCE)
        argv = [*driver, "-x", "c", "-Oz", "-c", "probe.c", "-o", "probe.o", *INCLUDE_DEFAULT]
        try:
            banner = run_tool([*clang, "--version"], folder, spawner)
            title = banner.decode(errors="replace").partition("\n")[0]
            if (major := major_in(title)) and major < _FIRST_WITH_CHANNEL:
                raise ToolError(f"it is clang {major}, which is too old.")
            advised_compile(argv, [Inliner(advisor)], folder, spawner)
            if not seen:
                raise ToolError("its inliner asked for no advice")
        except (ToolError, MachineError) as error:
            hung = time.monotonic() >= deadline
            # A script whose interpreter is gone looks like a file that is briefly away.
            cannot_start = isinstance(error.__cause__, FileNotFoundError)
            if isinstance(error, MachineError) and not (hung or cannot_start):
                raise
            why = f"it ran for over {_PROBE_SECONDS} s" if hung else error
            raise UserError(
                f"{clang[0]} can't take inlining advice: {why}\n{_WHAT_WORKS}"
            ) from None
    fingerprint = f"{title} {os.path.getsize(clang[0])} {list(seen[0])}"
    return Clang(
        request=request,
        clang=clang,
        driver=driver,
        linker=wheel_linker(),
        version=title.partition(" (")[0],
        identity=hashlib.sha256(fingerprint.encode()).hexdigest()[:16],
        features=tuple(name for name in seen[0] if name != DEFAULT_FEATURE),
        labels_are_sound=any(seen[0].get(DEFAULT_FEATURE, b"")),
    )
