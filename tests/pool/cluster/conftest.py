import contextlib
import os
from unittest import mock

import pytest

from tests.pool.cluster.nodes import ENVIRONMENT, Cluster


@pytest.fixture(scope="module", autouse=True)
def ray_environment():
    with mock.patch.dict(os.environ, ENVIRONMENT):
        os.environ.pop("RAY_ADDRESS", None)
        yield


@pytest.fixture(scope="module")
def cluster(ray_environment):
    """Without nodes so far."""
    with contextlib.closing(Cluster()) as cluster:
        yield cluster
