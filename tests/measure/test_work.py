"""The executor, on a real pool."""

import time

import pytest

from mlcompopt.measure.work import Executor, OutOfTimeError, Work, task
from mlcompopt.pool import Call, CallTiming, LocalWorkerPool
from mlcompopt.run.lending import Scheduler
from mlcompopt.toolchains.process import ToolError
from tests.run.kit import Probe, count_of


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


@pytest.mark.parametrize(
    ("paused", "minds", "passes"), [(0, True, False), (1, True, True), (1, False, False)]
)
def test_a_check_that_failed_after_a_pause_is_run_again_unpaused(paused, minds, passes):
    def settled(error):
        def run(tasks):
            call = Call()
            call.timing = CallTiming(paused_seconds=paused if error else 0.0)
            call.set_exception(error) if error else call.set_result(None)
            yield 0, call

        return run

    def plan():
        (call,) = yield [Work(None, minds_pauses=minds)]
        return call.exception() is None

    assert Executor(settled(ToolError("too slow")), settled(None)).carry_out([plan()]) == [passes]
