"""Progress on standard error: bars on a terminal, and occasional plain lines in a log."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator
from typing import ClassVar, Protocol, Self

import rich.console
import rich.progress

_log = logging.getLogger(__name__)
_LINE_SECONDS = 15.0


class Update(Protocol):
    def __call__(self, done: float, note: str = "", total: float | None = None) -> None:
        """Moves the bar to `done`, and its end to `total` if that is given."""


class Progress:
    """Holds the bars of one command. Bars may nest, and any thread may update them."""

    _open: ClassVar[list["Progress"]] = []

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._display: rich.progress.Progress | None = None

    def __enter__(self) -> Self:
        console = rich.console.Console(file=sys.stderr)
        if sys.stderr.isatty() and not console.is_dumb_terminal:
            self._display = rich.progress.Progress(
                rich.progress.TextColumn("{task.description}", markup=False),
                rich.progress.BarColumn(bar_width=20),
                rich.progress.TaskProgressColumn(),
                rich.progress.TimeElapsedColumn(),
                rich.progress.TextColumn("{task.fields[note]}", markup=False),
                console=console,
                transient=True,
                refresh_per_second=2,  # Drawing takes CPU time from the compilers.
                redirect_stdout=sys.stdout.isatty(),
            )
        self._open.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._open.remove(self)
        if self._display and self._display.live.is_started:
            self._display.stop()

    @contextlib.contextmanager
    def bar(self, label: str, total: float | None) -> Iterator[Update]:
        """A bar for the length of the block. A `total` of None is unknown."""
        if (display := self._display) is None:
            yield self._lines(label, total)
            return
        task = display.add_task(label, total=total, note="")

        def update(done: float, note: str = "", total: float | None = None) -> None:
            display.update(task, completed=done, total=total, note=note)

        try:
            display.start()
            yield update
        finally:
            display.remove_task(task)
            if not display.tasks:
                display.stop()

    @classmethod
    @contextlib.contextmanager
    def counter(cls, label: str) -> Iterator[Callable[[int, int], None]]:
        """A bar that is told (done, total). It joins the open `Progress`, or opens one."""
        with contextlib.ExitStack() as stack:
            progress = cls._open[-1] if cls._open else stack.enter_context(cls())
            update = stack.enter_context(progress.bar(label, None))
            yield lambda done, total: update(done, f"{done:,} of {total:,}", total)

    def _lines(self, label: str, end: float | None) -> Update:
        last = self._clock()

        def update(done: float, note: str = "", total: float | None = None) -> None:
            nonlocal last, end
            end = end if total is None else total
            if (now := self._clock()) - last >= _LINE_SECONDS:
                last = now
                parts = [f"{min(done / end, 1):.0%}" if end else f"{done:,.0f}", note]
                _log.info("%s: %s", label, ", ".join(filter(None, parts)))

        return update
