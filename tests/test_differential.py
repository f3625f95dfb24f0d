"""A few programs of the differential run."""

import pytest

from tests.support import require
from tools.differential.trial import examine


@pytest.mark.parametrize("seed", [0, 1, 2, 4, 11, 201])
def test_a_random_program_behaves_alike_under_any_policy(seed):
    for program in ("csmith", "qemu-system-arm", "arm-none-eabi-gcc", "clang-22"):
        require(program)
    outcome = examine(seed, seconds=60)
    assert outcome.ran and not outcome.faults
