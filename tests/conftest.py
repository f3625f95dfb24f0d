import pytest

from mlcompopt.llvm import find_toolchain
from tests import programs, support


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
