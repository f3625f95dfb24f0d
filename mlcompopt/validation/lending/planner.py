"""Decides who gets each CPU. It sends no signal and reads only the clock that it is given.

    CPU 0   |share| training     | training   |update|share| training ...
    CPU 1   |share| training  | validation           |share| training ...

Training workers stay on their CPUs. A validation worker goes to whichever CPU of its machine is
lent, so a paused compile never waits for one CPU while another is idle.

The share is a delay at the start of a batch of training tasks. It is charged by the clock, however
few CPUs are held, since a delay to one task can delay a whole round by as much.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from mlcompopt.validation.lending.timeline import Slot, Timeline, Use

W = TypeVar("W")
Side = Literal["training", "validation"]

_MIN_CREDIT = 0.02  # A shorter loan isn't worth its signals.
_MAX_CREDIT = 30.0


@dataclass(frozen=True)
class Start(Generic[W]):
    """Give the worker the next task of its side."""

    worker: W
    side: Side


@dataclass(frozen=True)
class Lend(Generic[W]):
    """Let the validation worker run on this CPU."""

    worker: W
    cpu: int


@dataclass(frozen=True)
class Pause(Generic[W]):
    """Stop the validation worker before going on."""

    worker: W


class Planner(Generic[W]):
    """Tell it what has changed, then carry out what `decide()` returns, in order."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.cpu_share = 0.0
        self.max_paused: int | None = None
        """On each machine. Any started task may have to pause, so this limits starts."""
        self.affordable: dict[str, int] = {}
        """What each machine's memory allows, which is the limit where `max_paused` is None."""
        self.queued: dict[Side, int] = {"training": 0, "validation": 0}
        self._clock = clock
        self._now = clock()
        self._timeline = Timeline(self._now)
        self._touched: set[Slot] = set()

        self._homes: dict[W, Slot] = {}
        self._load: dict[Slot, int] = {}
        self._free: dict[W, None] = {}  # Dicts serve as ordered sets.
        self._reserved: Collection[Slot] = ()
        self._vacant: dict[Slot, None] = {}

        self._nodes: dict[W, str] = {}
        self._spare: defaultdict[str, list[W]] = defaultdict(list)
        self._paused: defaultdict[str, list[W]] = defaultdict(list)
        self._started: Counter[str] = Counter()
        self._lent: dict[Slot, W] = {}
        self._last_slot: dict[W, Slot] = {}

        self._behind = False
        self._credit = 0.0
        self._sharing = False
        self._holding = False

    def add_training_workers(self, homes: Mapping[W, Slot]) -> None:
        for worker, slot in homes.items():
            self._homes[worker] = slot
            self._free[worker] = None
            self._load.setdefault(slot, 0)
            self._touch(slot)

    def add_validation_workers(self, nodes: Mapping[W, str]) -> None:
        self._nodes.update(nodes)
        for worker, node in nodes.items():
            self._spare[node].append(worker)

    def remove(self, worker: W) -> None:
        """Forgets a worker of either side, and the task that it may have."""
        self.finished(worker)
        if (slot := self._homes.pop(worker, None)) is not None:
            del self._free[worker]
            if slot not in self._homes.values():
                del self._load[slot]
                self._touch(slot)
        elif worker in self._nodes:
            self._spare[self._nodes.pop(worker)].remove(worker)
            self._last_slot.pop(worker, None)

    def finished(self, worker: W) -> None:
        """The worker's task has ended, in whatever way."""
        if worker in self._homes and worker not in self._free:
            self._free[worker] = None
            self._load[self._homes[worker]] -= 1
            self._touch(self._homes[worker])
        elif worker in self._nodes and worker not in self._spare[node := self._nodes[worker]]:
            self._spare[node].append(worker)
            self._started[node] -= 1
            if worker in self._paused[node]:  # Its result was already on the way.
                self._paused[node].remove(worker)
            else:
                del self._lent[self._last_slot[worker]]
                self._touch(self._last_slot[worker])

    def begin_batch(self) -> None:
        """Training has queued a round's tasks."""
        self._account()
        self._sharing = self._credit >= _MIN_CREDIT

    def reserve(self, slots: Collection[Slot]) -> None:
        """Keeps these CPUs for the trainer's update, in place of those kept so far."""
        before, self._reserved = self._reserved, frozenset(slots)
        for slot in (*before, *slots):
            self._touch(slot)

    def set_behind(self, behind: bool) -> None:
        """Validation earns its share only while it is behind: where idle time is enough, never."""
        self._account()
        self._behind = behind
        if not behind:
            self._credit = 0.0

    @property
    def deadline(self) -> float | None:
        """When to call `decide()` again, if nothing happens before."""
        return self._now + self._credit / (1 - self.cpu_share) if self._holding else None

    def decide(self) -> list[Start[W] | Lend[W] | Pause[W]]:
        self._account()
        actions: list[Start[W] | Lend[W] | Pause[W]] = []
        for slot in self._touched & self._lent.keys():
            if slot in self._reserved or slot not in self._load:
                actions.append(self._reclaim(slot))
        if self._credit < 1e-6 or not self.queued["training"]:
            self._sharing = False
        if self._sharing:
            actions += self._lend()
        actions += self._train()
        actions += self._lend()

        holding = self._sharing and bool(self.queued["training"] and self._lent)
        if holding != self._holding:
            self._holding = holding
            self._touched.update(self._lent)
        for slot in sorted(self._touched):
            self._timeline.mark(slot, self._use(slot), self._now)
        self._touched.clear()
        return actions

    def timeline(self) -> dict[str, Any]:
        return self._timeline.to_json(self._clock())

    def _account(self) -> None:
        now = self._clock()
        rate = self.cpu_share * self._behind - self._holding
        self._credit = min(self._credit + rate * (now - self._now), _MAX_CREDIT)
        self._now = now

    def _train(self) -> list[Start[W] | Pause[W]]:
        actions: list[Start[W] | Pause[W]] = []
        # An empty CPU is better than a lent one, and that is better than sharing a CPU.
        for may_reclaim, may_crowd in ((False, False), (True, False), (True, True)):
            for worker in list(self._free) if self.queued["training"] else ():
                slot = self._homes[worker]
                if not self.queued["training"] or (self._load[slot] and not may_crowd):
                    continue
                if slot in self._lent:
                    if self._sharing or not may_reclaim:
                        continue
                    actions.append(self._reclaim(slot))
                del self._free[worker]
                self._load[slot] += 1
                self._touch(slot)
                self.queued["training"] -= 1
                actions.append(Start(worker, "training"))
        return actions

    def _lend(self) -> list[Start[W] | Lend[W]]:
        actions: list[Start[W] | Lend[W]] = []
        for slot in list(self._vacant):
            node = slot.node
            limit = self.affordable.get(node) if self.max_paused is None else self.max_paused
            has_room = limit is None or self._started[node] < limit
            if self._paused[node]:
                worker = self._take(self._paused[node], slot)
                actions.append(Lend(worker, slot.cpu))
            elif self.queued["validation"] and self._spare[node] and has_room:
                worker = self._take(self._spare[node], slot)
                self.queued["validation"] -= 1
                self._started[node] += 1
                actions += [Lend(worker, slot.cpu), Start(worker, "validation")]
            else:
                continue
            self._lent[slot], self._last_slot[worker] = worker, slot
            self._touch(slot)
        return actions

    def _take(self, workers: list[W], slot: Slot) -> W:
        """Prefers the worker that is already pinned there."""
        worker = next((w for w in workers if self._last_slot.get(w) == slot), workers[0])
        workers.remove(worker)
        return worker

    def _reclaim(self, slot: Slot) -> Pause[W]:
        worker = self._lent.pop(slot)
        self._paused[slot.node].append(worker)
        return Pause(worker)

    def _touch(self, slot: Slot) -> None:
        self._touched.add(slot)
        if self._use(slot) == "idle":
            self._vacant[slot] = None
        else:
            self._vacant.pop(slot, None)

    def _use(self, slot: Slot) -> Use | None:
        if slot not in self._load:
            return None
        if self._load[slot]:
            return "training"
        if slot in self._lent:
            return "share" if self._holding else "validation"
        return "update" if slot in self._reserved else "idle"
