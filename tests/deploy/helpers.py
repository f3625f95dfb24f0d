"""Running the launcher, and the training worker that it must agree with."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np

from mlcompopt.toolchains.llvm.channel import advised_compile
from mlcompopt.toolchains.llvm.inliner import Inliner
from mlcompopt.toolchains.policy import Policy
from tests import programs

LAUNCHER = str(Path(sysconfig.get_path("scripts")) / "mlcompopt-cc")
TRUSTING = (sys.executable, "-c", "from mlcompopt.deploy.launcher import main; exit(main(True))")
"""The launcher as `run` starts it, which gives any source the choices for single functions."""


def environment(policy, **more):
    """This process's environment, less any cache settings, with `policy` as the launcher's."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("CCACHE_", "MLCOMPOPT_", "CMAKE_"))
        and name not in ("CFLAGS", "CXXFLAGS", "LDFLAGS", "MAKEFLAGS")
    }
    chosen = {} if policy is None else {"MLCOMPOPT_POLICY": policy}
    return {**kept, **{name: str(value) for name, value in {**chosen, **more}.items()}}


def run(*argv, cwd, policy=None, check=True, env=(), **options):
    done = subprocess.run(
        list(map(str, argv)),
        cwd=cwd,
        env=environment(policy, **dict(env)),
        capture_output=True,
        text=True,
        **options,
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def compiler_of(toolchain):
    """The word that names a toolchain's compiler to the launcher."""
    return "wheel" if toolchain.request == "wheel" else toolchain.clang[0]


def reference(toolchain, policy, folder, *arguments):
    """Compiles with the numpy policy, as validation does. Returns the object and what was asked."""
    rows = []

    def advisor(header):
        logit = policy.bind(header.offsets)

        def decide(raw):
            rows.append(np.frombuffer(raw, np.int64))
            return logit(raw) > 0

        return decide

    advised_compile(
        [*toolchain.driver, *arguments, "-o", "reference.o"], [Inliner(advisor)], folder
    )
    return (folder / "reference.o").read_bytes(), np.array(rows)


def needing(feature):
    """A policy that reads a feature of that name."""
    return Policy((feature,), programs.cost_policy(30).layers, "clang version 99")
