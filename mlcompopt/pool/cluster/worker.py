"""The driver's handle on one worker of a node."""

from collections.abc import Iterable

from mlcompopt.pool.base_worker import BaseWorker
from mlcompopt.pool.checks import check_cpus, check_nice
from mlcompopt.pool.cluster.messages import (
    Answer,
    CancelCall,
    SetAffinity,
    SetNice,
    SetPaused,
    Started,
)
from mlcompopt.pool.cluster.outbox import ForgetFiles, Outbox, Receipt, SendCall
from mlcompopt.pool.cluster.runtime import ClusterNode
from mlcompopt.pool.errors import (
    CallTimeoutError,
    NodeLostError,
    WorkerCrashError,
    WorkerStartError,
)
from mlcompopt.pool.record import CallRecord, Ending
from mlcompopt.pool.router import Router
from mlcompopt.pool.stats import Outcome

# A call that was on this many nodes when they died may well be the reason.
_MAX_ATTEMPTS = 4
_OUTCOMES: dict[type, Outcome] = {CallTimeoutError: "timeout", WorkerCrashError: "crash"}


class RemoteWorker(BaseWorker):
    """Meets the Worker protocol. Once its node is lost, its settings change nothing."""

    router: Router

    def __init__(
        self,
        router: Router,
        outbox: Outbox,
        node: ClusterNode,
        started: Started,
        index: int,
        home: int,
    ) -> None:
        super().__init__(router)
        self.node, self.machine = node.id, started.machine
        self.pid, self.home_cpu = started.pids[index], home
        self.pausing: Receipt | None = None  # For the latest pause or resume.
        self._outbox, self._address, self._index = outbox, node.address, index

    def __repr__(self) -> str:
        state = "paused" if self.paused else "busy" if self.record else "idle"
        return f"<RemoteWorker {self._address} pid={self.pid} {'lost' if self.failure else state}>"

    def pause(self) -> None:
        with self.router:
            self.set_paused(True)
        self.wait_for_node()

    def resume(self) -> None:
        with self.router:
            self.set_paused(False)
        self.wait_for_node()

    def wait_for_node(self) -> None:
        if self.pausing is not None:
            self.pausing.wait()

    def set_affinity(self, cpus: Iterable[int]) -> None:
        self.pin(check_cpus(cpus, self.machine.cpus)).wait()

    def pin(self, cpus: Iterable[int]) -> Receipt:
        self.router.check_owner()
        return self._outbox.request(SetAffinity(self._index, frozenset(cpus)))

    def set_nice(self, nice: int) -> None:
        check_nice(nice)
        self.router.check_owner()
        self._outbox.request(SetNice(self._index, nice)).wait()

    def apply_pause(self) -> None:
        self.pausing = self._outbox.request(SetPaused(self._index, self.paused))

    def is_up(self) -> bool:
        return self.failure is None

    def start(self, record: CallRecord) -> None:
        self._outbox.post(SendCall(self._index, record.method, record.request))

    def abort(self, record: CallRecord) -> None:
        self.note_times(record)
        self._outbox.post(CancelCall(self._index))

    def on_answer(self, answer: Answer) -> None:
        """Takes the lock itself, after unpickling."""
        record, error = self.record, answer.error
        if record is None:
            return  # The node has been given up meanwhile.
        if answer.reply is not None and record.ending is None:
            ending = record.unpack(answer.reply, answer.parts)
        elif error is not None:
            ending = Ending(_OUTCOMES.get(type(error), "error"), error)
        else:
            ending = Ending("cancelled")
        with self.router:
            if self.record is not record:
                return
            if isinstance(error, WorkerStartError):
                self.lose(error)
                return
            if isinstance(error, OSError):
                self._outbox.post(ForgetFiles(self._index))
            timing = answer.timing
            record.running_seconds, record.paused_seconds = (
                timing.running_seconds,
                timing.paused_seconds,
            )
            record.cpu_seconds, self.record = timing.cpu_seconds, None
            self.router.end(record, ending)
            self.router.feed(self)

    def lose(self, failure: NodeLostError | WorkerStartError) -> None:
        """Leaves the pool. A call that any worker may run goes back to the queue."""
        if self.failure is not None:
            return
        record, self.record = self.record, None
        self.router.workers.remove(self)
        self.router.retire(self, failure)
        if isinstance(failure, WorkerStartError) and not self.router.workers:
            self.router.fail(failure)  # Unlike a lost node, this isn't worth waiting out.
        if record is not None and record.ending is None:
            self.note_times(record)
            if record.pinned or record.attempts >= _MAX_ATTEMPTS:
                self.router.refuse(record, failure)
            else:
                self.router.requeue(record, self)
