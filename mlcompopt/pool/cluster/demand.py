"""Shows an autoscaler how many CPUs a pool lacks."""

import contextlib
import time
from typing import Any

from mlcompopt.pool.cluster.internals import load_ray

_LOOK_SECONDS = 0.5
_HANDOVER_SECONDS = 5.0  # For Ray's count of free CPUs to show those that were given back.


class Demand:
    """A pending placement group for each CPU, so that a cluster that can grow only in part does.

    `request_resources` would replace the requests of other programs, and outlive a killed driver.
    """

    def __init__(self) -> None:
        self._groups: list[Any] = []
        self._next_look = 0.0

    def show(self, cpus: int) -> None:
        """Call it often: CPUs that arrive are held by the groups until this hands them over."""
        if self._groups and cpus != len(self._groups):
            self.withdraw()
        if not cpus or time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _LOOK_SECONDS
        util = load_ray().util
        if not self._groups:
            self._groups.extend(util.placement_group([{"CPU": 1}]) for _ in range(cpus))
            return
        table = util.placement_group_table()
        if any(table[group.id.hex()]["state"] == "CREATED" for group in self._groups):
            self.withdraw()

    def withdraw(self) -> None:
        """All of them, since one that is pending would take the CPU that another gives back."""
        groups, self._groups = self._groups, []
        self._next_look = time.monotonic() + _HANDOVER_SECONDS
        with contextlib.suppress(Exception):  # The cluster itself may be gone.
            for group in reversed(groups):
                load_ray().util.remove_placement_group(group)
