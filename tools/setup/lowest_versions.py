"""Runs a quick set of tests with each dependency at the lowest version that pyproject.toml allows.

Run it with the Python that has mlcompopt and its test extra. That environment isn't changed: the
versions that differ go into a temporary folder, which is put in front of it.
"""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).resolve().parents[2]
# Between them, they reach every dependency.
TESTS = (
    "tests/api/test_api.py",
    "tests/toolchains/test_policy.py",
    "tests/toolchains/test_faults.py",
    "tests/run/reporting",
    "tests/cli/test_errors.py",
    "tests/pool/test_measuring.py",
)


def lowest_pins() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = []
    for text in project["dependencies"] + project["optional-dependencies"]["ray"]:
        requirement = Requirement(text)
        bounds = [each.version for each in requirement.specifier if each.operator == ">="]
        if not bounds:
            sys.exit(f"pyproject.toml gives {requirement.name} no lowest version. Add one with >=.")
        if Version(importlib.metadata.version(requirement.name)) != Version(bounds[0]):
            pins.append(f"{requirement.name}=={bounds[0]}")
    return pins


def main() -> int:
    pins = lowest_pins()
    print("Testing with", *pins, flush=True)
    with tempfile.TemporaryDirectory(prefix="mlcompopt-lowest-") as overlay:
        # With their own dependencies, so that pip refuses bounds that can't hold together.
        install = ["install", "--quiet", "--disable-pip-version-check", "--no-warn-conflicts"]
        install += ["--no-compile", "--only-binary=:all:", f"--target={overlay}", *pins]
        if status := subprocess.call([sys.executable, "-m", "pip", *install]):
            return status
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([overlay, str(ROOT)])}
        pytest = [sys.executable, "-m", "pytest", "-q", "--thorough", *TESTS, *sys.argv[1:]]
        return subprocess.call(pytest, cwd=ROOT, env=environment)


if __name__ == "__main__":
    sys.exit(main())
