import itertools

import numpy as np
import pytest

from mlcompopt.toolchains.policy import Policy
from tests import programs
from tests.deploy.helpers import reference


@pytest.fixture(scope="session")
def recorded(wheel, tmp_path_factory):
    """Features that a real clang sent, in the order of `wheel.features`."""
    folder = tmp_path_factory.mktemp("recorded")
    tables = []
    for seed in range(6):
        (folder / "unit.cpp").write_text(programs.source(seed))
        limit = programs.cost_policy(20 * seed)
        tables.append(reference(wheel, limit, folder, "-Oz", "-c", "unit.cpp")[1])
    return np.concatenate(tables)


@pytest.fixture(scope="session")
def policy(wheel, recorded):
    """A policy of the usual shape, in which every feature counts and both answers are common.

    Its features are fewer than clang's and in another order, so they must be bound by name.
    """
    rng = np.random.default_rng(0)
    features = tuple(map(str, rng.permutation(wheel.features)[:-3]))
    sizes = [len(features), 64, 32, 1]
    layers = [
        (rng.normal(0, inputs**-0.5, (inputs, outputs)), rng.normal(0, 0.1, outputs))
        for inputs, outputs in itertools.pairwise(sizes)
    ]
    logits = Policy(features, tuple(layers)).logits(recorded, wheel.features)
    # The boundary goes in the widest gap near the median, so no answer hangs on rounding.
    middle = np.sort(logits)[len(logits) * 2 // 5 : len(logits) * 3 // 5]
    gap = np.diff(middle).argmax()
    layers[-1][1][0] -= middle[gap : gap + 2].mean()
    return Policy(features, tuple(layers), 'clang "22"\\\n#error é??/', step=7, skips_c=True)


@pytest.fixture(scope="session")
def policy_path(policy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy") / "best policy é"
    policy.save(folder)
    return folder


@pytest.fixture
def work(tmp_path):
    """A folder with `unit.cpp`."""
    (tmp_path / "unit.cpp").write_text(programs.source(1))
    return tmp_path
