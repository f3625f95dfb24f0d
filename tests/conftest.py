import functools

import pytest

from mlcompopt.corpus import open_corpus
from mlcompopt.toolchains.llvm.clang import find_toolchain
from tests import programs, projects, support

_SLOW = (
    "optimizers/gradient/test_train.py",
    "pool/cluster/",
    "optimizers/",
    "watching/",
    "deploy/",
    "test_",
)
_QUICK = (
    *("base/", "cli/test_flags.py", "measure/test_objective.py", "measure/test_work.py"),
    *(f"optimizers/gradient/test_{name}.py" for name in ("credit", "made_up", "probes")),
    *(
        "optimizers/search/test_made_up.py",
        "optimizers/evolution/test_made_up.py",
        "optimizers/imitation/test_best_known.py",
        "validation/lending/test_planner.py",
        "validation/test_history.py",
    ),
    *("validation/test_runner.py", "run/reporting/test_summary.py", "pool/test_topology.py"),
    *(f"toolchains/test_{name}.py" for name in ("policy", "elf", "bitcode")),
    *(f"corpus/test_{name}.py" for name in ("command", "database", "reader")),
)


def pytest_collection_modifyitems(items):
    """The slow files go first, so that no worker is left alone with one at the end."""

    def rank(item):
        name = item.nodeid.removeprefix("tests/")
        return next((n for n, start in enumerate(_SLOW) if name.startswith(start)), len(_SLOW))

    items.sort(key=rank)
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(_QUICK):
            item.add_marker(pytest.mark.quick)


@pytest.fixture(scope="session")
def wheel():
    """The toolchain that is always there."""
    return find_toolchain("wheel")


@pytest.fixture(scope="session", params=support.COMPILERS)
def toolchain(request):
    """Each supported compiler in turn."""
    return find_toolchain("wheel" if request.param == "wheel" else support.require(request.param))


@pytest.fixture(scope="session")
def train_corpus(wheel, tmp_path_factory):
    """The folder of eight small modules for the wheel's compiler. Don't change it."""
    return programs.make_corpus(tmp_path_factory.mktemp("corpus") / "train", wheel, range(8))


@pytest.fixture(scope="session")
def held_out_corpus(wheel, tmp_path_factory):
    """The folder of four other modules. Don't change it."""
    return programs.make_corpus(tmp_path_factory.mktemp("corpus") / "held", wheel, range(100, 104))


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Gives the built `Project` of a kind, with its `corpus`. Don't change either."""

    @functools.cache
    def project(kind, firmware=False, clang="clang-22", more_c=""):
        folder = tmp_path_factory.mktemp(kind)
        made = projects.Project(folder / "source", kind, clang, firmware=firmware, more_c=more_c)
        made.build()
        made.extract(folder / "extracted")
        # Moved, as to another machine.
        made.corpus = open_corpus((folder / "extracted").rename(folder / "corpus"))
        return made

    return project


@pytest.fixture(scope="session")
def clang22():
    return find_toolchain(support.require("clang-22"))
