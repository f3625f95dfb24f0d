"""The executor, on a real pool."""

import time

import pytest

from mlcompopt.measure.work import Executor, OutOfTimeError, Work, task
from mlcompopt.pool import Call, CallTiming, LocalWorkerPool
from mlcompopt.toolchains.process import ToolError
from mlcompopt.validation.lending import Scheduler
from tests.validation.kit import Probe, count_of


@pytest.fixture(scope="module")
def executor():
    with LocalWorkerPool(Probe, count=1) as pool:
        yield Executor(Scheduler(pool, None).run)


def test_plans_share_work_and_the_longest_goes_first(executor):
    order = []

    def echo(value, cost):
        return Work(
            task(Probe.echo, value), lambda c: order.append(value) or c.result(), cost, value
        )

    def plan(own, cost):
        first = yield [echo("shared", 2), echo(own, cost)]
        return [*first, *(yield [echo(f"link {own}", 0)])]

    results = executor.carry_out([plan("a", 1), plan("b", 3)])
    assert results == [["shared", "a", "link a"], ["shared", "b", "link b"]]
    assert order == ["b", "shared", "a", "link a", "link b"]


@pytest.mark.parametrize("seconds", [-1, 0.2])
def test_the_deadline_ends_a_call_that_never_would(executor, tmp_path, seconds):
    def plan(value):
        (call,) = yield [Work(value)]
        return call.result()

    with pytest.raises(OutOfTimeError):
        executor.carry_out([plan(task(Probe.count, tmp_path / "log"))], time.monotonic() + seconds)
    assert executor.carry_out([plan(task(Probe.echo, 7))]) == [7]
    count = count_of(tmp_path / "log")
    assert executor.carry_out([plan(task(Probe.echo, 8))]) == [8]
    assert count_of(tmp_path / "log") == count


def settling(*errors):
    """A `run` whose calls take a second each, and end in these ways in turn."""
    endings = iter(errors)

    def run(tasks):
        call, error = Call(), next(endings)
        call.timing = CallTiming(queued_seconds=1, running_seconds=1, paused_seconds=1)
        call.set_exception(error) if error else call.set_result(None)
        yield 0, call

    return run


def passes(work):
    (call,) = yield [work]
    return call.exception() is None


@pytest.mark.parametrize("is_unpaused", [False, True])
def test_a_users_command_never_runs_where_it_may_be_paused(is_unpaused):
    too_slow = ToolError("too slow")
    executor = Executor(settling(too_slow, too_slow), settling(None))
    assert executor.carry_out([passes(Work(None, is_unpaused=is_unpaused))]) == [is_unpaused]


def test_a_call_that_is_made_again_counts_both_times():
    executor = Executor(settling(ToolError("it crashed"), None))
    assert executor.carry_out([passes(Work(None))]) == [True]
    assert executor.active_seconds == executor.paused_seconds == executor.queued_seconds == 2
