"""What a network goes by, and where it departs from clang's own inliner, on recorded questions."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus
from mlcompopt.measure.evaluator import Measure
from mlcompopt.measure.trial import Trial
from mlcompopt.measure.worker import Decisions, Exploration
from mlcompopt.toolchains.llvm.embeddings import tensor_of, tensors_of
from mlcompopt.toolchains.policy import Policy

_MAX_JOBS, _MAX_BYTES, _MAX_LOOKS = 16, 1_000_000, 200
_MAX_QUESTIONS = 20_000
_LISTED = 8
# Each band with its upper limit. A function that other modules can see has a user more than calls.
_COSTS = {"under 5": 4, "5 to 24": 24, "25 to 49": 49, "50 to 99": 99, "100 or more": np.inf}
_USERS = {"1 or 2": 2, "3 to 5": 5, "6 or more": np.inf}


@dataclass(frozen=True)
class Driver:
    feature: str
    changed: float
    """The share of answers that change when the feature's values are shuffled."""
    lean: float
    """The share that turn to inlining when it gets a higher value, less those that turn away."""


@dataclass(frozen=True)
class Departure:
    """The calls of one band of cost and of users."""

    cost: str
    users: str
    questions: int
    only_policy: int
    """How many of them the policy inlines and clang doesn't."""
    only_clang: int


@dataclass(frozen=True)
class Explanation:
    questions: int
    drivers: Sequence[Driver]
    departures: Sequence[Departure]
    """Of every band that has any, the most first."""

    @classmethod
    def of(cls, policy: Policy, shown: Sequence[Decisions]) -> Self:
        """`shown` has the answers of clang's own inliner."""
        names, rng = shown[0].features, np.random.default_rng(0)
        kept = rng.permutation(sum(map(len, shown)))[:_MAX_QUESTIONS]
        rows = np.concatenate([each.observations for each in shown])[kept]
        by_clang = np.concatenate([each.actions for each in shown])[kept]
        answers = policy.logits(rows, names) > 0
        drivers = []
        for feature in tensors_of(policy.features):  # An embedding is shuffled whole.
            columns = [at for at, name in enumerate(names) if tensor_of(name) == feature]
            shuffled = rows.copy()
            shuffled[:, columns] = rng.permutation(rows[:, columns])
            turned = (policy.logits(shuffled, names) > 0).astype(int) - answers
            rose = np.sign((shuffled - rows)[:, columns].sum(axis=1))
            drivers.append(
                Driver(feature, float(np.mean(turned != 0)), float(np.mean(turned * rose)))
            )
        drivers = sorted((each for each in drivers if each.changed), key=lambda each: -each.changed)
        departures = sorted(
            _departures(rows, names, answers, by_clang),
            key=lambda each: -each.only_policy - each.only_clang,
        )
        return cls(len(rows), drivers[:_LISTED], departures)


def explain(policy: Policy, corpora: Sequence[Corpus], measure: Measure) -> Explanation | None:
    """Records clang's own inliner on a sample. None if there is no network, or no question."""
    results = measure(list(_sample(policy, corpora)) if policy.layers else [])
    asked = [result.decisions for result in results if result.decisions]
    return Explanation.of(policy, asked) if asked else None


def _sample(policy: Policy, corpora: Sequence[Corpus]) -> Iterator[Trial]:
    """What the network decides in: the first LTO link, or else a seeded choice of modules."""
    fitting = [corpus for corpus in corpora if policy.config.fits(corpus.kind)]
    for corpus in fitting:
        if corpus.program and corpus.kind.has_lto:
            yield Trial(corpus.path, trace=Exploration(), vocabulary=policy.vocabulary)
            return
    modules = [module for corpus in fitting for module in corpus.modules]
    room, jobs = _MAX_BYTES, 0
    for index in np.random.default_rng(0).permutation(len(modules))[:_MAX_LOOKS].tolist():
        module = modules[index]
        try:
            in_c, size = module.is_c(), module.byte_size()
        except (UserError, OSError):
            continue  # Training or validation has named it.
        if room > 0 and jobs < _MAX_JOBS and not (policy.skips_c and in_c):
            room, jobs = room - size, jobs + 1
            path, vocabulary = module.storage.path, policy.vocabulary
            yield Trial(path, modules=[module], trace=Exploration(), vocabulary=vocabulary)


def _departures(
    rows: NDArray[Any],
    names: Sequence[str],
    by_policy: NDArray[np.bool_],
    by_clang: NDArray[np.bool_],
) -> Iterator[Departure]:
    costs = np.searchsorted(list(_COSTS.values()), rows[:, names.index("cost_estimate")])
    users = np.searchsorted(list(_USERS.values()), rows[:, names.index("callee_users")])
    for (i, cost), (j, user) in itertools.product(enumerate(_COSTS), enumerate(_USERS)):
        band = (costs == i) & (users == j)
        more, fewer = np.sum(band & by_policy & ~by_clang), np.sum(band & by_clang & ~by_policy)
        if more or fewer:
            yield Departure(cost, user, int(band.sum()), int(more), int(fewer))
