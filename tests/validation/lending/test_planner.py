import random
import runpy
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from mlcompopt.validation.lending.planner import Lend, Pause, Planner, Start
from mlcompopt.validation.lending.timeline import Slot

simulator = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[3] / "tools/benchmarks/lending.py"))
)


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def two_cpus(clock):
    planner = Planner(clock)
    planner.add_training_workers({"t0": Slot("a", 0), "t1": Slot("a", 1)})
    planner.add_validation_workers({"v0": "a", "v1": "a"})
    return planner


def test_a_paused_compile_moves_to_the_first_idle_cpu():
    planner = two_cpus(Clock())
    planner.queued["validation"] = 1
    assert planner.decide() == [Lend("v0", 0), Start("v0", "validation")]
    planner.queued["training"] = 2
    assert planner.decide() == [Start("t1", "training"), Pause("v0"), Start("t0", "training")]
    planner.finished("t1")
    assert planner.decide() == [Lend("v0", 1)]
    planner.finished("t0")
    planner.reserve([Slot("a", 1)])
    assert planner.decide() == [Pause("v0"), Lend("v0", 0)]


def test_the_share_delays_a_round_by_what_was_earned():
    clock = Clock()
    planner = two_cpus(clock)
    planner.cpu_share = 0.2
    planner.set_behind(True)
    planner.queued["validation"] = 5
    planner.decide()
    clock.now = 4.0
    planner.queued["training"] = 2
    planner.begin_batch()
    assert planner.decide() == []
    assert planner.deadline == pytest.approx(5.0)
    clock.now = planner.deadline
    assert Counter(map(type, planner.decide())) == {Pause: 2, Start: 2}
    assert planner.deadline is None
    assert planner.timeline()["seconds"] == pytest.approx(
        {"validation": 8, "share": 2, "training": 0, "update": 0, "idle": 0}
    )


def test_validation_that_keeps_up_takes_no_share():
    clock = Clock()
    planner = two_cpus(clock)
    planner.cpu_share = 0.5
    planner.set_behind(True)
    clock.now = 10.0
    planner.set_behind(False)
    planner.set_behind(True)
    planner.queued.update(training=2, validation=2)
    planner.begin_batch()
    assert planner.decide() == [Start("t0", "training"), Start("t1", "training")]


@pytest.mark.parametrize("seed", range(30))
def test_invariants_hold_under_any_events(seed):
    rng, clock = random.Random(seed), Clock()
    planner = Planner(clock)
    planner.cpu_share = share = rng.choice([0, 0.3])
    planner.max_paused = cap = rng.choice([1, 2, 99])
    planner.set_behind(True)
    homes, nodes, busy, places, reserved, held = {}, {}, set(), {}, set(), 0.0
    for number in range(400):
        elapsed = min(rng.random(), (planner.deadline or 1e9) - clock.now)
        held += elapsed * (planner.deadline is not None)
        clock.now += elapsed
        slot, event = Slot(rng.choice("ab"), rng.randrange(3)), rng.random()
        if event < 0.03:
            homes[f"t{number}"] = slot
            planner.add_training_workers({f"t{number}": slot})
        elif event < 0.07:
            nodes[f"v{number}"] = slot.node
            planner.add_validation_workers({f"v{number}": slot.node})
        elif event < 0.09 and (homes or nodes):
            planner.remove(worker := rng.choice([*homes, *nodes]))
            for table in (homes, nodes, places):
                table.pop(worker, None)
            busy.discard(worker)
        elif event < 0.15:
            planner.queued["training"] += rng.randint(1, 5)
            planner.begin_batch()
        elif event < 0.22:
            planner.queued["validation"] += rng.randint(1, 6)
        elif event < 0.3:
            planner.reserve(reserved := {slot} if rng.random() < 0.5 else set())
        elif busy:
            planner.finished(worker := rng.choice(sorted(busy)))
            busy.remove(worker)
            places.pop(worker, None)

        for action in planner.decide():
            if isinstance(action, Pause):
                del places[action.worker]
            elif isinstance(action, Lend):
                places[action.worker] = Slot(nodes[action.worker], action.cpu)
            else:
                assert action.worker not in busy
                busy.add(action.worker)
            training = {homes[worker] for worker in busy & homes.keys()}
            assert training.isdisjoint(places.values()), "a CPU runs both at once"
            assert len(set(places.values())) == len(places)

        training = {homes[worker] for worker in busy & homes.keys()}
        assert set(places.values()) <= set(homes.values()) - reserved
        started = Counter(nodes[worker] for worker in busy & nodes.keys())
        assert max(started.values(), default=0) <= cap
        for vacant in set(homes.values()) - training - set(places.values()) - reserved:
            waiting = {w for w, node in nodes.items() if node == vacant.node} - places.keys()
            assert not waiting & busy, "a compile is paused beside an idle CPU"
            assert not (waiting and planner.queued["validation"] and started[vacant.node] < cap)
        if planner.queued["training"] and planner.deadline is None:
            assert homes.keys() <= busy, "training waits for no reason"
        assert held <= share * clock.now + 1e-6


def workload(cpus, tasks, rounds=30):
    rng = random.Random(0)

    def draw(count):
        return [rng.lognormvariate(-2, 0.8) for _ in range(count)]

    return simulator.Workload(
        cpus, [draw(tasks) for _ in range(rounds)], draw(5 * cpus), signal=1e-4
    )


@pytest.mark.parametrize("shape", [(2, 40), (8, 8), (96, 200, 8)])
@pytest.mark.parametrize("share", [0, 0.1, 0.4])
def test_simulated_training_keeps_its_speed(shape, share):
    alone, beside, blocking = simulator.compare(workload(*shape), share)
    assert beside.reports > 0
    assert alone.seconds / beside.seconds >= 1 - share - 0.02
    assert beside.seconds <= blocking.seconds
    assert beside.busy_while_waiting >= 0.97


def test_on_one_cpu_only_the_share_brings_reports():
    load = workload(1, 10)
    assert simulator.Simulation(load, "concurrent", 0).run().reports == 0
    assert simulator.Simulation(load, "concurrent", 0.1).run().reports > 0


def test_the_timeline_stays_bounded_and_counts_everything():
    clock = Clock()
    planner = Planner(clock)
    planner.add_training_workers({cpu: Slot("a", cpu) for cpu in range(40)})
    for _ in range(400):
        planner.queued["training"] = 40
        planner.decide()
        clock.now += 3
        for cpu in range(40):
            planner.finished(cpu)
        planner.decide()
        clock.now += 1
    timeline = planner.timeline()
    assert (timeline["cpus"], len(timeline["slots"]), len(timeline["spans"])) == (40, 16, 4000)
    assert (timeline["seconds"]["training"], timeline["seconds"]["idle"]) == (48000, 16000)
