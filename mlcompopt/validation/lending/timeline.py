"""A bounded record of who had each CPU."""

from collections import deque
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Use = Literal["training", "update", "validation", "share", "idle"]
"""`validation` is time that training left idle; `share` is time that training waited for."""

USES: tuple[Use, ...] = ("training", "update", "validation", "share", "idle")
_SHOWN_SLOTS = 16
_KEPT_SPANS = 4000


class Slot(NamedTuple):
    """One CPU of one machine."""

    node: str
    cpu: int


@dataclass(frozen=True)
class _StoredSlot:
    node: str
    cpu: int


@dataclass(frozen=True)
class StoredTimeline:
    """What `Timeline.to_json` gives."""

    seconds: dict[str, float]
    slots: list[_StoredSlot]
    spans: list[tuple[int, str, float, float]]


class Timeline:
    """Totals for all CPUs since `start`, and the latest spans of the first few."""

    def __init__(self, start: float) -> None:
        self._start = start
        self._current: dict[Slot, tuple[Use, float]] = {}
        self._rows: dict[Slot, int] = {}
        self._spans: deque[tuple[int, Use, float, float]] = deque(maxlen=_KEPT_SPANS)
        self._seconds = dict.fromkeys(USES, 0.0)

    def mark(self, slot: Slot, use: Use | None, now: float) -> None:
        """Notes what `slot` does from `now` on. None says that it is gone."""
        if slot in self._current:
            before, since = self._current[slot]
            if before == use:
                return
            del self._current[slot]
            self._seconds[before] += now - since
            if slot in self._rows and before != "idle":
                self._spans.append((self._rows[slot], before, since, now))
        elif len(self._rows) < _SHOWN_SLOTS:
            self._rows.setdefault(slot, len(self._rows))
        if use:
            self._current[slot] = use, now

    def to_json(self, now: float) -> dict[str, Any]:
        """Spans are [row of `slots`, use, start, end], in seconds since the start."""
        seconds, spans = dict(self._seconds), list(self._spans)
        for slot, (use, since) in self._current.items():
            seconds[use] += now - since
            if slot in self._rows and use != "idle":
                spans.append((self._rows[slot], use, since, now))
        return {
            "version": 1,
            "cpus": len(self._current),
            "seconds": seconds,
            "slots": [slot._asdict() for slot in self._rows],
            "spans": [
                [row, use, round(start - self._start, 4), round(end - self._start, 4)]
                for row, use, start, end in spans
            ],
        }
