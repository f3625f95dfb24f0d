"""The contract, on this machine."""

from tests.pool.contract.calls import *  # noqa: F403
from tests.pool.contract.failures import *  # noqa: F403
from tests.pool.contract.owner import *  # noqa: F403
from tests.pool.contract.pausing import *  # noqa: F403
