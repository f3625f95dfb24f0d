"""What the rest of the package asks of a compiler, whichever it is."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from mlcompopt.toolchains.configuration import Kind
from mlcompopt.toolchains.policy import Policy


@dataclass(frozen=True)
class Catalogue:
    """The choices for a whole program, each with the percent that it usually saves."""

    options: Mapping[tuple[str, ...], float]
    """For the step that makes machine code. Those in one tuple are tried together."""
    experimental: Mapping[str, float] = field(default_factory=dict)
    """Options that may break a program."""
    pipelines: Mapping[str, float] = field(default_factory=dict)
    """Passes for an LTO link."""
    prelink_options: Mapping[tuple[str, ...], float] = field(default_factory=dict)
    """For the compiles of an LTO build."""
    passes: Mapping[str, float] = field(default_factory=dict)
    """Single passes that can follow those of an LTO link."""
    function_options: Mapping[str, float] = field(default_factory=dict)
    """What can be set for one function: an attribute with clang, a pass to leave out with GCC."""
    per_file_under_lto: bool = False
    """Whether a source's options stay with its functions through an LTO link."""
    late: Collection[str] = ()
    """The options that act only as machine code is made, after the optimiser."""
    slow: Collection[str] = ()
    """The options and pipelines under which a build takes much longer."""
    for_outlining: Mapping[str, float] | None = None
    """Options that give the outliner more to do. None if it can't read this compiler's assembly."""
    reserved_registers: Collection[str] = ()
    """Those that the build's flags keep from the compiler."""


class Toolchain(Protocol):
    """`toolchains.applying` has how a policy changes its commands."""

    @property
    def version(self) -> str: ...

    @property
    def identity(self) -> str:
        """Differs between compilers whose sizes can't be compared."""
        ...

    @property
    def features(self) -> tuple[str, ...]:
        """What its inliner tells a network of each call. Nothing, if it asks none."""
        ...

    def empty_policy(self, kind: Kind, exempt_files: tuple[str, ...] = ()) -> Policy:
        """The policy that makes no choice, and so gives the user's own build."""
        ...

    def catalogue(self, kind: Kind, triple: str, for_speed: bool = False) -> Catalogue:
        """Which choices exist for this kind of build and this target."""
        ...

    def adapt(self, policy: Policy) -> tuple[Policy, str]:
        """The policy less what this compiler lacks, and a warning if it was made with another."""
        ...

    def builtin(self, kind: Kind, triple: str) -> Policy:
        """The policy that ships for this build, with the network to start from if there is one."""
        ...
