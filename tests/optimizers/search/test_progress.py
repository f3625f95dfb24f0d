"""Whatever the trials say and the levers want, the search repeats nothing, and it ends."""

import dataclasses
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from mlcompopt.measure.trial import Measurement, Problem
from mlcompopt.optimizers.protocol import Stop
from mlcompopt.optimizers.search.choices import choices_of
from mlcompopt.optimizers.search.function_options import FunctionOptionLever
from mlcompopt.optimizers.search.functions import AnswerLever, LevelLever
from mlcompopt.optimizers.search.lever import Candidate, Lever, Proposal
from mlcompopt.optimizers.search.moves import moves_of
from mlcompopt.optimizers.search.optimizer import LocalSearch
from mlcompopt.optimizers.search.options import OptionLever
from mlcompopt.toolchains.protocols import Catalogue
from tests.optimizers.made_up import Program, measure
from tests.optimizers.search.test_made_up import problem_of

_MOST_BATCHES = 3000


class Unreliable(Program):
    """Shares of its trials cost nothing, fail, or have a size that their functions belie."""

    def __init__(self, seed, free, failing, misleading):
        super().__init__()
        self._seed, self._shares = seed, (free, failing, misleading)

    def measure(self, trial):
        result = yield from super().measure(trial)
        if not (trial.policy and result.build and (choices := choices_of(trial.policy))):
            return result
        rng = random.Random(f"{self._seed} {sorted(choices.items())}")
        is_free, fails, misleads = (rng.random() < share for share in self._shares)
        seconds = 0.0 if is_free else 1.0
        if fails:
            return Measurement(failures=[Problem("made-up", None, "no")], cpu_seconds=seconds)
        size = result.build.size + rng.randrange(2000) if misleads else result.build.size
        return Measurement(dataclasses.replace(result.build, size=size), cpu_seconds=seconds)


class Stubborn(Lever):
    """It always expects much of the same few changes, and promises much after each."""

    def __init__(self, seed):
        self._rng = random.Random(seed)

    def expected_gain_per_second(self, best):
        return 1e9

    def propose(self, best):
        option = self._rng.choice(["-idle", "-bad", "-crash"])
        return [Proposal({("option", option): option}, whole=self._rng.random() < 0.5)]

    def judge(self, proposal, before, after, seconds):
        return [Candidate(proposal.change, 5000)]

    def state(self):
        return None

    def restore(self, state):
        pass


_SHARES = st.sampled_from([0.0, 0.3, 1.0])


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(0, 999), _SHARES, _SHARES, _SHARES, st.sampled_from([1, 2, 8]), st.booleans())
def test_no_trial_is_repeated_on_one_incumbent_and_the_search_ends(
    seed, free, failing, misleading, width, is_stubborn
):
    program = Unreliable(seed, free, failing, misleading)
    problem = problem_of(program)
    moves = moves_of(Catalogue({(option,): 0.1 for option in (*program.OPTIONS, "-crash")}), {})
    levers = {
        "options": OptionLever(problem, moves, per_file=False, seed=seed),
        "answers": AnswerLever(problem),
        "levels": LevelLever(problem, "-Oz"),
        "functions": FunctionOptionLever(problem, {"cold": 0.1}, seed),
    }
    levers |= {"stubborn": Stubborn(seed)} if is_stubborn else {}
    search, seen, sizes = LocalSearch(problem, levers, width), set(), []
    for _ in range(_MOST_BATCHES):
        if isinstance(asked := search.ask(), Stop):
            break
        best = search.best()
        incumbent = frozenset(choices_of(best).items()) if best else None
        # Once the search has ended, its audit leaves out each choice in turn.
        for trial in () if search.facts()["choices"] else asked.trials:
            key = incumbent, frozenset(choices_of(trial.policy).items())
            assert key not in seen
            seen.add(key)
        if done := search.tell(measure(program, asked.trials)):
            sizes.append(done.metrics["size"])
    assert isinstance(asked, Stop) and asked.reason == "nothing left to try"
    assert sizes == sorted(sizes, reverse=True)
    assert failing or misleading or sizes[-1] == Program.BEST - 30
