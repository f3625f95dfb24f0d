"""Policies as a toolchain can take them: less the options that its clang lacks."""

import dataclasses

from mlcompopt.toolchains import builtin
from mlcompopt.toolchains.llvm import versions
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.tuning import Kind


def adapted(policy: Policy, toolchain: Clang) -> tuple[Policy, str]:
    """Also gives a warning, if the policy was made with another LLVM."""
    tuning, warning = versions.adapted(policy.tuning, policy.compiler, toolchain.clang)
    return dataclasses.replace(policy, tuning=tuning), warning


def builtin_for(kind: Kind, triple: str, toolchain: Clang) -> Policy:
    return adapted(Policy.load(builtin.file_of(kind, builtin.target_of(triple))), toolchain)[0]
