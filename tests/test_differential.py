"""A few programs of the differential run."""

import pytest

from mlcompopt.measure.worker import BuildWorker
from mlcompopt.pool import LocalWorkerPool
from tests.support import require
from tools.differential.trial import examine


@pytest.fixture(scope="module")
def pool():
    with LocalWorkerPool(BuildWorker, 1) as opened:
        yield opened


@pytest.mark.parametrize(
    ("compiler", "seed"), [("gcc", 7), ("gcc", 2), ("clang-22", 4), ("gcc", 0)]
)
@pytest.mark.thorough(after=3)
def test_a_random_program_behaves_alike_under_any_policy(pool, compiler, seed):
    for program in ("csmith", "qemu-system-arm", "qemu-system-riscv32", "arm-none-eabi-gcc"):
        require(program)
    outcome = examine(seed, compiler, pool, every_route=True, seconds=10)
    assert outcome.ran and outcome.choices and not outcome.faults
