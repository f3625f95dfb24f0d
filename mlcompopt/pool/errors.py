"""The ways in which a call fails through no exception of the worker's own."""


class PoolError(Exception):
    """Base of the pool's errors. An exception that a worker raises keeps its own type."""


class CallTimeoutError(PoolError):
    """A call ran for longer than the pool's timeout. Time spent paused or queued is free."""


class WorkerCrashError(PoolError):
    """The worker's process ended during the call. The message names the signal or exit code."""


class SerializationError(PoolError):
    """An argument, result or exception could not be pickled or unpickled."""


class WorkerStartError(PoolError):
    """Workers can't be had: the factory raised, they keep dying, or a cluster lacks the CPUs."""


class NodeLostError(PoolError):
    """The worker's machine left the cluster. The call may or may not have run."""


class PoolClosedError(PoolError, RuntimeError):
    """A call was submitted after `close()`."""


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from a worker: its traceback there, as text."""
