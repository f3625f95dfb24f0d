"""Evaluators with no compiler behind them, whose best policy is known."""

import time
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import numpy as np

from mlcompopt.measure.trial import Build, Measurement, Problem
from mlcompopt.measure.trial import Program as LinkedProgram
from mlcompopt.measure.work import Executor
from mlcompopt.measure.worker import Decisions, Episode
from mlcompopt.optimizers.protocol import Budget, Stop
from mlcompopt.pool import SharedFile
from mlcompopt.toolchains.functions import Function, LinkedFunction
from mlcompopt.toolchains.memory import Footprint
from mlcompopt.toolchains.survey import Survey

# Any ELF file will do for the digest that a fitted policy records.
_PROGRAM = LinkedProgram(
    SharedFile(Path("/bin/true")),
    SimpleNamespace(footprint=Footprint(0, 0, (), 0)),
    (),
    False,
    False,
)


def budget(seconds=1e6):
    return Budget(seconds, time.monotonic())


def measure(evaluator, trials):
    return Executor(None).carry_out([evaluator.measure(trial) for trial in trials])


def run(optimizer, evaluator):
    """Asks and tells until the optimizer stops. Returns its reason, and its rounds."""
    rounds = []
    while not isinstance(asked := optimizer.ask(), Stop):
        rounds += filter(None, [optimizer.tell(measure(evaluator, asked.trials))])
    return asked.reason, rounds


class Program:
    """Three callers with a callee each. What each choice does to its size is in these tables."""

    PATH = Path("/made-up")
    OPTIONS: ClassVar = {
        "-good": -300,
        "-fine": -40,
        "-bad": 500,
        "-idle": 0,
        "-limit=1": -20,
        "-limit=2": -90,
    }
    INLINED: ClassVar = {"tiny": 10, "once": 50, "huge": 900}
    """What each callee of 100 bytes adds to its caller."""
    AT_OS: ClassVar = {"calls_huge": -16}
    """Any other function grows by 4 bytes."""
    COLD: ClassVar = {"main": -30}
    """Any other function grows by 6 bytes."""
    FUNCTIONS = ("main", *INLINED, *(f"calls_{name}" for name in INLINED))
    BASELINE = 10_000 + 3 * 1000 + 3 * 100
    BEST = BASELINE - 300 - 40 - 90 - 90 - 50 - 16

    def __init__(self, breaks_check=None):
        self.trials, self._breaks_check = [], breaks_check

    def measure(self, trial):
        yield from ()
        self.trials.append(trial)
        config = trial.policy.config if trial.policy else None
        options, answers, levels = (
            (config.options, config.answers, config.levels) if config else ((), {}, {})
        )
        if "-crash" in options:
            return Measurement(failures=[Problem("made-up", None, "it crashes")], cpu_seconds=1)
        sizes, calls, inlined = (
            {"main": 10_000 + sum(self.OPTIONS.get(o, 0) for o in options)},
            {},
            {},
        )
        for callee, growth in self.INLINED.items():
            caller = f"calls_{callee}"
            if answers.get(callee):
                sizes[caller], inlined[caller, callee] = 1000 + growth, growth
            else:
                sizes[caller], sizes[callee], calls[caller] = 1000, 100, {callee: 1}
        sizes = {n: size + (n in levels) * self.AT_OS.get(n, 4) for n, size in sizes.items()}
        for name in sizes if config else ():
            sizes[name] += (name in config.function_options) * self.COLD.get(name, 6)
            if config.allocates:  # Each starts 20 bytes worse, and can become 10 better.
                weight = (config.priority.get(name) or config.priority[""])[0]
                sizes[name] += 20 - round(30 * min(max(weight, 0), 1))
        functions = {
            n: Function(size, False, size, size, calls.get(n, {})) for n, size in sizes.items()
        }
        refused = frozenset((caller, *callee) for caller, callee in calls.items())
        build = Build(
            sum(sizes.values()),
            {},
            0,
            trial.policy,
            program=_PROGRAM,
            survey=Survey(functions, inlined, refused, frozenset(), {}),
            weights={
                name: LinkedFunction(size, 1, at) for at, (name, size) in enumerate(sizes.items())
            },
        )
        fails = trial.check and self._breaks_check in (*options, *answers)
        return Measurement(
            build, [Problem("made-up", "the check", "no")] * bool(fails), cpu_seconds=1
        )


class Calls:
    """Each module asks about the same calls. Inlining saves bytes under a cost of `BREAK_EVEN`."""

    FEATURES = ("cost_estimate", "callee_users", "callee_basic_block_count")
    COSTS = tuple(range(-10, 120, 5))
    BREAK_EVEN = 42

    def measure(self, trial):
        yield from ()
        rows = np.array([(cost, 2, number) for number, cost in enumerate(self.COSTS)], np.int64)
        actions = rows[:, 0] < 5  # As at -Oz.
        logits = trial.policy.logits(rows, self.FEATURES) if trial.policy else None
        if trial.policy:
            answer = trial.trace.bind({name: 8 * at for at, name in enumerate(self.FEATURES)})
            actions = np.array([answer(r.tobytes(), x) for r, x in zip(rows, logits, strict=True)])
        sizes = 1000 + actions * (rows[:, 0] - self.BREAK_EVEN)
        decisions, size = Decisions(self.FEATURES, rows, actions), int(sizes.sum())
        if not trial.policy:
            return Measurement(Build(size, {}, size), decisions=decisions)
        callers = np.arange(1, len(rows) + 1)
        sites = np.column_stack([callers, -callers])
        functions = dict(zip(callers.tolist(), sizes.tolist(), strict=True))
        flipped = actions != (logits > 0)
        episode = Episode(
            size, decisions, flipped, sites, sites[actions], functions, frozenset(), logits=logits
        )
        return Measurement(decisions=decisions, episode=episode)
