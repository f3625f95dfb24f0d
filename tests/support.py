"""What the tests of several parts share."""

import os
import shutil
import subprocess
import sys
import time

import pytest

from tests import forked

COMPILERS = ("wheel", "clang-19", "clang-22")
MLCOMPOPT = (sys.executable, "-m", "mlcompopt")


def require(program):
    """The path of a program that CI installs. Elsewhere, its absence skips the test."""
    found = shutil.which(program)
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return found


def mlcompopt(*arguments, check=True, fresh=False, **options):
    """Runs the command line, which must show no traceback however it ends.

    With `fresh`, and wherever its process matters, that is a new interpreter.
    """
    words = [*map(str, arguments)]
    if fresh or options.keys() - {"cwd"} or any("--ray_address" in word for word in words):
        done = subprocess.run([*MLCOMPOPT, *words], capture_output=True, text=True, **options)
    else:
        done = forked.run(words, **options)
    assert "Traceback" not in done.stderr, done.stderr
    assert not check or done.returncode == 0, done.stderr
    return done


def wait_until(condition, seconds=120):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value
