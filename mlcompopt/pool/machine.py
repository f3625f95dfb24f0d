"""What a worker's machine offers, for those who decide where work runs."""

import dataclasses
from pathlib import Path

from mlcompopt.pool.topology import cpu_order, free_memory


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@dataclasses.dataclass(frozen=True)
class Machine:
    """Nodes in containers on one machine have the same `boot_id`, and may share CPUs."""

    boot_id: str
    cpus: tuple[int, ...]  # Those that its workers may use, as `cpu_order()` lists them.
    free_memory: int  # In bytes, when the workers started.

    @classmethod
    def here(cls) -> "Machine":
        return cls(_boot_id(), cpu_order(), free_memory())

    @property
    def is_here(self) -> bool:
        return self.boot_id == _boot_id()
