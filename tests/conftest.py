import collections
import functools

import pytest

from mlcompopt.corpus import open_corpus
from mlcompopt.toolchains.llvm.clang import find_toolchain
from tests import measuring, programs, projects, support

_SLOW = (
    "optimizers/gradient/test_train.py",
    "pool/cluster/",
    "optimizers/",
    "watching/",
    "deploy/",
    "test_",
    "toolchains/test_builtin.py",
    "corpus/test_program.py",
    "validation/",
    "api/",
    "measure/",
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


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the slow variants")


def _slow_variants(items):
    seen = collections.Counter()
    for item in items:
        if marker := item.get_closest_marker("thorough"):
            seen[item.function] += 1
            if seen[item.function] > marker.kwargs.get("after", 0):
                yield item


def pytest_collection_modifyitems(config, items):
    """The slow files go first, so that no worker is left alone with one at the end."""
    if not config.getoption("--thorough"):
        left_out = list(_slow_variants(items))
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]

    def rank(item):
        name = item.nodeid.removeprefix("tests/")
        return next((n for n, start in enumerate(_SLOW) if name.startswith(start)), len(_SLOW))

    items.sort(key=rank)
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(_QUICK):
            item.add_marker(pytest.mark.quick)


@pytest.fixture(scope="module", autouse=True)
def _no_worker_outlives_a_file():
    yield
    measuring.close_shared_pool()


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
    def project(kind, firmware, clang, more_c):
        folder = tmp_path_factory.mktemp(kind)
        made = projects.Project(folder / "source", kind, clang, firmware=firmware, more_c=more_c)
        made.build()
        made.extract(folder / "extracted")
        # Moved, as to another machine.
        made.corpus = open_corpus((folder / "extracted").rename(folder / "corpus"))
        return made

    def with_defaults(kind, firmware=False, clang="clang-22", more_c=""):
        return project(kind, firmware, clang, more_c)

    return with_defaults


@pytest.fixture(scope="session")
def clang22():
    return find_toolchain(support.require("clang-22"))
