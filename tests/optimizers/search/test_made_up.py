"""The search on a made-up program, whose best policy is known."""

import dataclasses
import json

import pytest

from mlcompopt.base.errors import UserError
from mlcompopt.measure.objective import Objective, Violation
from mlcompopt.measure.store import digest
from mlcompopt.measure.trial import Trial
from mlcompopt.measure.worker.checking import Check
from mlcompopt.optimizers.protocol import Stop
from mlcompopt.optimizers.search.choices import choices_of, policy_of
from mlcompopt.optimizers.search.function_options import FunctionOptionLever
from mlcompopt.optimizers.search.functions import AnswerLever, LevelLever
from mlcompopt.optimizers.search.lever import Candidate, Proposal, SearchProblem, Solution
from mlcompopt.optimizers.search.moves import moves_of
from mlcompopt.optimizers.search.optimizer import LocalSearch
from mlcompopt.optimizers.search.options import OptionLever
from mlcompopt.optimizers.search.pace import Pace
from mlcompopt.optimizers.search.registers import RegisterLever
from mlcompopt.optimizers.search.repairing import Repairer
from mlcompopt.optimizers.search.state import SearchState
from mlcompopt.toolchains.configuration import (
    Configuration,
    Kind,
    Unit,
    Verification,
    VerifiedProgram,
)
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.protocols import Catalogue
from tests.optimizers.made_up import Program, budget, measure, run
from tests.run.reporting.kit import report

CHECK = Check(("{program}",), ".")


def problem_of(program, rounds=None, seconds=1e6, **objective):
    (baseline,) = measure(program, [Trial(program.PATH)])
    units = {"a.c": Unit(functions=program.FUNCTIONS)}
    verification = Verification({"app": VerifiedProgram(("app",))})
    empty = Policy((), (), config=Configuration(Kind.FULL, units=units, verification=verification))
    pace = Pace(budget(seconds), rounds, {"a.c": 500_000}, lto=True)
    return SearchProblem([program.PATH], Objective(**objective), *[baseline.build] * 2, empty, pace)


def search_of(program, rounds=None, width=1, seconds=1e6, starts=(), more=False, **objective):
    problem = problem_of(program, rounds, seconds, **objective)
    moves = moves_of(Catalogue({(option,): 0.1 for option in (*program.OPTIONS, "-crash")}), {})
    levers = {
        "options": OptionLever(problem, moves, per_file=False, seed=0),
        "answers": AnswerLever(problem),
        "levels": LevelLever(problem, "-Oz"),
    }
    if more:
        levers["functions"] = FunctionOptionLever(problem, {"cold": 0.1}, seed=0)
        levers["registers"] = RegisterLever(problem, seed=0)
    return LocalSearch(problem, levers, width, starts)


def size_of(program, policy):
    return measure(program, [Trial(program.PATH, policy)])[0].build.size


def validate(search, program):
    """Gives the search the verdict on its best policy, as the loop does."""
    (result,) = measure(program, [Trial(program.PATH, search.best(), check=CHECK)])
    verdict = {"failed": len(result.failures), "failures": result.failures}
    return search.review(report(0, 0, policy_digest=digest(search.best().to_bytes()), **verdict))


@pytest.mark.parametrize("width", [1, 2, 8])
def test_it_finds_the_best_and_then_stops(width):
    program = Program()
    search = search_of(program, width=width)
    reason, rounds = run(search, program)
    config = search.best().config
    assert reason == "nothing left to try" and size_of(program, search.best()) == Program.BEST
    assert {"-good", "-fine", "-limit=2"} <= set(config.options) and config.levels == {
        "calls_huge": "Os"
    }
    assert config.answers == {"tiny": True, "once": True}
    sizes = [each.metrics["size"] for each in rounds]
    assert sizes == sorted(sizes, reverse=True) and sizes[0] == Program.BASELINE
    assert sum(gain for _, gain, _ in search.facts()["levers"]) == Program.BASELINE - Program.BEST


def test_each_function_gets_its_own_option_and_climbs_out_of_a_worse_allocation():
    program = Program()
    search = search_of(program, width=2, more=True)
    assert run(search, program)[0] == "nothing left to try"
    assert search.best().config.function_options == {"main": ("cold",)}
    assert size_of(program, search.best()) == Program.BEST - 30 - 5 * 10
    assert policy_of(choices_of(best := search.best()), best).config == best.config


def test_a_number_that_gains_is_followed_past_the_catalogue():
    class Further(Program):
        def measure(self, trial):
            self.OPTIONS = Program.OPTIONS | {"-limit=4": -120, "-limit=7": -200}
            return super().measure(trial)

    search = search_of(Program())
    run(search, Further())
    assert "-limit=7" in search.best().config.options


def test_a_run_by_rounds_takes_no_notice_of_measured_time():
    class Erratic(Program):
        def measure(self, trial):
            result = yield from super().measure(trial)
            return dataclasses.replace(result, cpu_seconds=1000 ** (len(self.trials) % 3 - 1))

    asked = []
    for program in (Program(), Erratic()):
        reason, rounds = run(search_of(program, rounds=9), program)
        assert (reason, len(rounds)) == ("rounds", 1 + 9 + 1)  # The start, and the audit.
        asked.append([trial.policy.to_bytes() for trial in program.trials[1:]])
    assert asked[0] == asked[1]


def test_with_no_time_it_takes_only_the_best_start():
    program, starts = Program(), [{("option", name): name} for name in ("-bad", "-good", "-crash")]
    search = search_of(program, seconds=0, starts=starts)
    assert run(search, program)[0] == "time budget" and search.best().config.options == ("-good",)


def test_a_batch_that_runs_out_of_time_loses_nothing():
    program = Program()
    search = search_of(program)
    while search.best() is None or not search.best().config.options:
        search.tell(measure(program, search.ask().trials))
    best = search.best()
    assert not isinstance(search.ask(), Stop) and search.tell(None) is None
    assert search.best() is best


def test_a_guard_costs_only_the_gain_of_the_choice_that_breaks_it():
    class KeepsOnce:
        def violations(self, baseline, candidate):
            if "once" not in candidate.weights:
                yield Violation("made up", "once is gone", frozenset(["once"]))

    program = Program()
    run(search := search_of(program, guards=[KeepsOnce()]), program)
    assert size_of(program, search.best()) == Program.BEST + 50


def test_false_promises_do_not_keep_a_true_one_waiting():
    class Scripted(LevelLever):
        found = [  # noqa: RUF012
            [Candidate({("option", "-good"): "-good"}, 300)],
            [],
            [Candidate({("level", f"gone{n}"): "Os"}, 20) for n in range(64)],
        ]
        proposals = 0

        def expected_gain_per_second(self, best):
            return self.proposals < 3

        def propose(self, best):
            self.proposals += 1
            return [Proposal({("option", "-idle"): f"-idle={self.proposals}"}, whole=False)]

        def judge(self, proposal, before, after, seconds):
            return self.found.pop()

    program = Program()
    problem = problem_of(program, rounds=3)
    run(search := LocalSearch(problem, {"scripted": Scripted(problem, "-Oz")}, 2), program)
    assert size_of(program, search.best()) == Program.BASELINE - 300


def test_no_repair_is_made_twice():
    (baseline,) = measure(Program(), [Trial(Program.PATH)])
    repairer = Repairer(baseline.build, Configuration(Kind.FULL))
    broken = Solution({("level", "once"): "Os"}, baseline.build)
    violations = [Violation("made up", "once has changed", frozenset(["once"]))]
    assert [repairer.repaired({}, broken, violations) for _ in range(2)] == [{}, None]


@pytest.mark.parametrize(("choice", "loss"), [("-good", 300), ("tiny", 90)])
def test_a_choice_that_fails_the_check_is_dropped_for_good(choice, loss):
    program = Program(breaks_check=choice)
    run(search := search_of(program, check=CHECK), program)
    assert validate(search, program)
    run(search, program)
    assert not validate(search, program) and size_of(program, search.best()) == Program.BEST + loss
    (dropped,) = search.facts()["dropped"]
    assert choice in dropped


def test_a_resumed_search_repeats_no_settled_option(tmp_path):
    first, second = Program(), Program()
    run(search := search_of(first), first)
    search.state().save(tmp_path)
    resumed = search_of(second)
    resumed.restore(SearchState.load(tmp_path))
    _, rounds = run(resumed, second)
    assert rounds[0].step == search.state().round + 1
    assert not any({"-bad", "-crash"} & {*t.policy.config.options} for t in second.trials[1:])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"round": "x"}, "\"round\" is 'x': expected `int`"),
        ({"barred": [1]}, r'"barred\[0\]" is 1: expected `array`'),
        ({"levers": {"answers": {"rate": []}}}, r'"levers.answers".*"rate" is \[\]'),
        ({"version": 2}, "Upgrade"),
    ],
)
def test_a_damaged_state_is_named_with_its_key(tmp_path, edit, message):
    (tmp_path / "search.json").write_text(json.dumps({"version": 1} | edit))
    with pytest.raises(UserError, match=f"search.json.*{message}"):
        search_of(Program()).restore(SearchState.load(tmp_path))
