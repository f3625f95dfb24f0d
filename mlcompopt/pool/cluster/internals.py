"""Imports Ray, and holds all that we use of what it keeps private.

Ray has no public way to do these things. So pyproject.toml allows only the versions in
`TESTED_VERSIONS`, and with any other, a name that has moved is an error before Ray starts.
"""

import contextlib
import operator
import os
from collections.abc import Iterator
from typing import Any

from mlcompopt.base.errors import UserError

TESTED_VERSIONS = ">=2.61,<2.62"
# Despite its name, this makes Ray bind to loopback and not search for an outer address.
LOOPBACK_SWITCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"

_OUTER_ADDRESS = "_private.ray_constants.ENABLE_RAY_CLUSTER"
_UV_UPLOAD = "_private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV"
_API_SERVER = "_private.node.Node.start_api_server"
_FREE_RESOURCES = "_private.state.available_resources_per_node"
_MONITORS = ("_private.node.Node.start_monitor", "_private.node.Node.start_log_monitor")
# A Ray of one node shares its CPUs with the work, so it does no more than we need.
_LEAN_ENVIRONMENT = {
    "RAY_enable_worker_prestart": "0",  # Our actors have settings of their own, and can't use them.
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
}
_DRIVER_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # It would take SIGTERM from the program.
    "RAY_ENABLE_AUTO_CONNECT": "0",  # Or a call that comes after shutdown starts a new cluster.
}


def load_ray() -> Any:
    try:
        with _environment(_DRIVER_ENVIRONMENT):
            import ray
    except ImportError as error:
        raise UserError(
            f"Running on a cluster needs Ray ({error}). Install it: pip install 'mlcompopt[ray]'"
        ) from None
    try:
        operator.attrgetter(_OUTER_ADDRESS, _UV_UPLOAD, _API_SERVER, _FREE_RESOURCES, *_MONITORS)(
            ray
        )
    except AttributeError as error:
        raise UserError(
            f"Ray {ray.__version__} is not supported ({error}). "
            f"Install one that is: pip install 'ray{TESTED_VERSIONS}'"
        ) from None
    return ray


def free_cpus() -> dict[str, float]:
    """By node id."""
    nodes = operator.attrgetter(_FREE_RESOURCES)(load_ray())()
    return {node: resources.get("CPU", 0.0) for node, resources in nodes.items()}


@contextlib.contextmanager
def as_driver() -> Iterator[None]:
    """The settings under which to join or start Ray."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_environment(_DRIVER_ENVIRONMENT))
        # Under `uv run`, Ray would upload the working folder. It reads the variable when it is
        # imported, which the program may have done already.
        if "RAY_ENABLE_UV_RUN_RUNTIME_ENV" not in os.environ:
            stack.enter_context(_replaced(_UV_UPLOAD, False))
        yield


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """As `as_driver`, and Ray's processes that start in this block talk to this machine only."""
    with (
        _environment({LOOPBACK_SWITCH: "0"}),
        as_driver(),
        _replaced(_OUTER_ADDRESS, False),
        # Even with the dashboard and usage statistics off, this server asks three clouds'
        # metadata addresses where it runs. Ray has no option to leave it out, and works without.
        _replaced(_API_SERVER, _nothing),
    ):
        yield


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """As `on_loopback`, for a Ray that no node joins: it needs no autoscaler or relay of logs."""
    with on_loopback(), _environment(_LEAN_ENVIRONMENT), contextlib.ExitStack() as stack:
        for monitor in _MONITORS:
            stack.enter_context(_replaced(monitor, _nothing))
        yield


def _nothing(*args: object, **kwargs: object) -> None:
    pass


@contextlib.contextmanager
def _replaced(path: str, value: object) -> Iterator[None]:
    parent, _, name = path.rpartition(".")
    holder = operator.attrgetter(parent)(load_ray())
    before = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, before)


@contextlib.contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    """Sets those that the user hasn't."""
    added = {name: value for name, value in settings.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
