"""A build's own GCC."""

import dataclasses
import functools
import hashlib
import os
from dataclasses import dataclass

from mlcompopt.toolchains.builtin import GCC, NAME
from mlcompopt.toolchains.configuration import Configuration, ForGcc, Kind
from mlcompopt.toolchains.gcc import catalogue
from mlcompopt.toolchains.gcc.driver import adapted, ask, version_and_target, version_of
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.protocols import Catalogue


@dataclass(frozen=True)
class Gcc:
    """A `Toolchain`."""

    driver: tuple[str, ...]
    """The compiler, and the build's own flags for the target and for optimisation."""
    taken: frozenset[str] = frozenset()
    """The names of the options that the build gives itself. A policy leaves those alone."""

    features: tuple[str, ...] = ()

    @functools.cached_property
    def version(self) -> str:
        return version_of(self.driver[0])

    @functools.cached_property
    def identity(self) -> str:
        return hashlib.sha256(os.fsencode(ask(self.driver[0], "-v"))).hexdigest()[:16]

    def empty_policy(self, kind: Kind, exempt_files: tuple[str, ...] = ()) -> Policy:
        own = ForGcc(version_and_target(self.driver[0])[1])
        return Policy(
            (), (), self.version, config=Configuration(kind, exempt_files=exempt_files, gcc=own)
        )

    def catalogue(self, kind: Kind, triple: str, for_speed: bool = False) -> Catalogue:
        listing = ask(*self.driver, "-Q", "--help=optimizers", "--help=params")
        options = catalogue.options_in(listing, self.taken, kind.has_lto, for_speed)
        singly: dict[tuple[str, ...], float] = {
            (name,): percent for name, percent in options.items()
        }
        empty = "-fno-lto", "-S", "-xc", os.devnull, "-o", os.devnull
        passes = catalogue.passes_in(ask(*self.driver, "-fdump-passes", *empty))
        helpful = {
            name: share for name, share in catalogue.FOR_OUTLINING.items() if name in options
        }
        return Catalogue(
            singly,
            catalogue.EXPERIMENTAL,
            function_options=passes,
            per_file_under_lto=True,
            for_outlining=helpful if triple.startswith(("arm", "riscv")) else None,
            reserved_registers=[n.partition("-ffixed-")[2] for n in self.taken if "-ffixed-" in n],
        )

    def adapt(self, policy: Policy) -> tuple[Policy, str]:
        if not policy.config.gcc:
            return policy, ""
        config, warning = adapted(policy.config, policy.compiler, self.driver[0])
        return dataclasses.replace(policy, config=config), warning

    def builtin(self, kind: Kind, triple: str) -> Policy:
        empty, shipped = self.empty_policy(kind), Policy.load(NAME, kind, GCC)
        offered = self.adapt(shipped)[0].config.options
        options = tuple(each for each in offered if catalogue.name_of(each) not in self.taken)
        return dataclasses.replace(empty, config=empty.config._replace(options=options))

    def __str__(self) -> str:
        return f"{self.version} from {self.driver[0]}"
