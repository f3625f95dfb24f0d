"""What the driver and a node's agent say to each other. Workers are named by their index."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mlcompopt.pool.call import CallTiming
from mlcompopt.pool.machine import Machine
from mlcompopt.pool.messages import Reply
from mlcompopt.pool.pickling import Part
from mlcompopt.pool.profiler import Usage

Payload = Sequence[bytes | bytearray]


def detach(parts: Sequence[Part]) -> Payload:
    """Copies for Ray to carry. An array made from a bytearray is writable, as the original was."""
    return [*map(bytes, parts[:1]), *map(bytearray, parts[1:])]


class StartCall(NamedTuple):
    worker: int
    method: str
    arguments: Payload
    files: Mapping[str, str]  # The name of the node's copy of each shared file.


class CancelCall(NamedTuple):
    worker: int


class SetPaused(NamedTuple):
    worker: int
    paused: bool


class SetSuspended(NamedTuple):
    """Ctrl-Z in the driver, or the end of it."""

    suspended: bool


class SetAffinity(NamedTuple):
    worker: int
    cpus: frozenset[int]


class SetNice(NamedTuple):
    worker: int
    nice: int


class StoreFile(NamedTuple):
    name: str
    content: bytes


class DropFile(NamedTuple):
    name: str


class Close(NamedTuple):
    """Ends the node's workers and removes its files."""


Order = (
    StartCall
    | CancelCall
    | SetPaused
    | SetSuspended
    | SetAffinity
    | SetNice
    | StoreFile
    | DropFile
    | Close
)


class Started(NamedTuple):
    machine: Machine
    agent_pid: int
    pids: list[int]


class Refused(NamedTuple):
    """The node can't start workers."""

    reason: str


class Answer(NamedTuple):
    """The end of a worker's call: its reply, or a PoolError, or neither if it was cancelled."""

    worker: int
    timing: CallTiming
    reply: Reply | None = None
    parts: Payload = ()
    error: BaseException | None = None


class News(NamedTuple):
    answers: list[Answer]
    pids: list[int]
    replaced_workers: int
    usage: Usage
