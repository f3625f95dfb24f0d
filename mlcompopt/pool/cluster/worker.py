"""The driver's handle on one worker of a node."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from mlcompopt.pool.checks import check_cpus, check_nice
from mlcompopt.pool.cluster.agent import Answer
from mlcompopt.pool.errors import (
    CallTimeoutError,
    NodeLostError,
    WorkerCrashError,
    WorkerStartError,
)
from mlcompopt.pool.job import Ending, Job
from mlcompopt.pool.scheduler import Slot
from mlcompopt.pool.stats import Outcome

if TYPE_CHECKING:
    from mlcompopt.pool.cluster.link import Link, Receipt

# A call that was on this many nodes when they died may well be the reason.
_MAX_ATTEMPTS = 4
_OUTCOMES: dict[type, Outcome] = {CallTimeoutError: "timeout", WorkerCrashError: "crash"}


class RemoteWorker(Slot):
    """Meets the Worker protocol. Once its node is lost, its settings change nothing."""

    def __init__(self, link: "Link", index: int, pid: int, home_cpu: int) -> None:
        super().__init__(link.scheduler)
        self.node, self.pid, self.home_cpu = link.node.id, pid, home_cpu
        self.link = link
        self.pausing: Receipt | None = None  # For the latest pause or resume.
        self._index = index

    def __repr__(self) -> str:
        state = "paused" if self.paused else "busy" if self.job else "idle"
        where = self.link.node.address
        return f"<RemoteWorker {where} pid={self.pid} {'lost' if self.failure else state}>"

    def pause(self) -> None:
        with self.scheduler:
            self.set_paused(True)
        self.wait_for_node()

    def resume(self) -> None:
        with self.scheduler:
            self.set_paused(False)
        self.wait_for_node()

    def wait_for_node(self) -> None:
        if self.pausing is not None:
            self.pausing.wait()

    def set_affinity(self, cpus: Iterable[int]) -> None:
        self.pin(check_cpus(cpus, self.link.machine.cpus)).wait()

    def pin(self, cpus: Iterable[int]) -> "Receipt":
        return self.link.request("pin", self._index, sorted(cpus))

    def set_nice(self, nice: int) -> None:
        check_nice(nice)
        self.link.request("nice", self._index, nice).wait()

    def apply_pause(self) -> None:
        self.pausing = self.link.request("pause", self._index, self.paused)

    def is_up(self) -> bool:
        return self.failure is None

    def start(self, job: Job) -> None:
        self.link.post("call", self._index, job.method, job.request)

    def abort(self, job: Job) -> None:
        self.note_times(job)
        self.link.post("cancel", self._index)

    def on_answer(self, answer: Answer) -> None:
        """Takes the lock itself, after unpickling."""
        job, error = self.job, answer.error
        if job is None:
            return  # The node has been given up meanwhile.
        if answer.reply is not None and job.ending is None:
            ending = job.unpack(answer.reply, answer.parts)
        elif error is not None:
            ending = Ending(_OUTCOMES.get(type(error), "error"), error)
        else:
            ending = Ending("cancelled")
        with self.scheduler:
            if self.job is not job:
                return
            if isinstance(error, WorkerStartError):
                self.lose(error)
                return
            if isinstance(error, OSError):
                self.link.post("forget", self._index)
            timing = answer.timing
            job.running_seconds, job.paused_seconds = timing.running_seconds, timing.paused_seconds
            job.cpu_seconds, self.job = timing.cpu_seconds, None
            self.scheduler.end(job, ending)
            self.scheduler.feed(self)

    def lose(self, failure: NodeLostError | WorkerStartError) -> None:
        """Leaves the pool. A call that any worker may run goes back to the queue."""
        if self.failure is not None:
            return
        job, self.job = self.job, None
        self.scheduler.slots.remove(self)
        self.scheduler.retire(self, failure)
        if isinstance(failure, WorkerStartError) and not self.scheduler.slots:
            self.scheduler.fail(failure)  # Unlike a lost node, this isn't worth waiting out.
        if job is not None and job.ending is None:
            self.note_times(job)
            if job.pinned or job.attempts >= _MAX_ATTEMPTS:
                self.scheduler.refuse(job, failure)
            else:
                self.scheduler.requeue(job, self)
