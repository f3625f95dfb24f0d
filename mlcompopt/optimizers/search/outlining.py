"""The lever of the outliner: whether to run it, with which settings, and on which functions."""

import os
from collections.abc import Collection, Iterator, Mapping

import msgspec

from mlcompopt.measure.speed import SPEED, Instructions
from mlcompopt.measure.trial import Build, Object
from mlcompopt.optimizers.search.choices import OUTLINING, name_of
from mlcompopt.optimizers.search.lever import Candidate, Lever, Proposal, SearchProblem, Solution
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.configuration import Outlining, stem
from mlcompopt.toolchains.outlining import PASSES, Settings, shared_sequences

_START, _SHARING = "start", "sharing"
_SHARES = {
    _START: 0.08,
    _SHARING: 0.02,
    "address_bytes=12": 0.001,
    "rounds=4": 0.002,
    "window=12": 0.0002,
    "least_benefit=3": 0.0002,
    "strings": 0.0002,
    "sections": 0.0001,
}
"""What each move may save of a program. It sets a number, or leaves out the pass that it names."""
_COST = 3
"""An outlined build takes about so many times as long."""
_USUAL_SLOWDOWN = 0.08
"""What outlining adds to the instructions that cold code executes."""
_LEAST_COLD_SHARE = 1e-4


class _Progress(msgspec.Struct):
    made: set[str]
    cold_share: float
    """That of the executed instructions which may be in outlined functions."""


class OutliningLever(Lever):
    """`options` may pay only with the outliner. The build keeps the `reserved` registers apart."""

    state_model = _Progress
    sees_outlining = True

    def __init__(
        self, problem: SearchProblem, options: Mapping[str, float], reserved: Collection[str]
    ) -> None:
        self._problem, self._reserved = problem, reserved
        self._shares = _SHARES | {option: percent / 100 for option, percent in options.items()}
        speed = problem.objective.others.get("instructions")
        self._speed = speed if isinstance(speed, Instructions) else None
        limit = self._speed.max_slowdown if self._speed else None
        self._state = _Progress(set(), 1.0 if limit is None else min(limit / _USUAL_SLOWDOWN, 1))

    def expected_gain_per_second(self, best: Solution) -> float:
        share = max(map(self._shares.__getitem__, self._moves(best)), default=0)
        return share * best.build.size / (_COST * self._problem.pace.build_seconds)

    def propose(self, best: Solution) -> list[Proposal]:
        move = max(self._moves(best), key=self._shares.__getitem__)
        self._state.made.add(move)
        current: Outlining = best.choices.get(OUTLINING) or Outlining(PASSES)
        name, _, number = move.partition("=")
        if move.startswith("-"):
            return [Proposal({("option", name_of(move)): move}, notes=move)]
        if move == _START:
            outlining = self._fitted(current, best.build.as_compiled)
        elif move == _SHARING:
            outlining = current._replace(shared=_shared(current, best.build))
        elif number:
            knobs = dict(current.knobs) | {name: int(number)}
            outlining = current._replace(knobs=tuple(sorted(knobs.items())))
        else:
            outlining = current._replace(passes=tuple(p for p in current.passes if p != name))
        return [Proposal({OUTLINING: outlining}, notes=move)]

    def judge(
        self, proposal: Proposal, before: Solution, after: Build | None, seconds: float
    ) -> list[Candidate]:
        problem = self._problem
        if after is None or (gain := problem.objective.gain(before.build, after)) <= 0:
            return []
        broken = {each.guard for each in problem.objective.violations(problem.baseline, after)}
        if SPEED not in broken:
            return [Candidate(proposal.change, gain)]
        if proposal.notes == _START and self._state.cold_share > _LEAST_COLD_SHARE:
            self._state.cold_share /= 3
            self._state.made.discard(_START)
        return []

    def state(self) -> _Progress:
        return self._state

    def restore(self, state: _Progress) -> None:
        self._state = state

    def _moves(self, best: Solution) -> Iterator[str]:
        """Settings that an earlier policy has chosen stay, if few sources have changed since."""
        if OUTLINING not in best.choices:
            moves = [_START]
        elif self._problem.focus:
            moves = []
        else:
            moves = [m for m in self._shares if m != _SHARING or not self._problem.kind.has_lto]
        return (move for move in moves if move not in self._state.made)

    def _fitted(self, outlining: Outlining, build: Build) -> Outlining:
        """With the functions of this build that it must spare, or that the link drops."""
        compiled = {stem(name) for each in _objects(build) for name in each.survey.functions}
        return outlining._replace(
            kept=tuple(sorted({*outlining.kept, *self._problem.frozen})),
            kept_starts=tuple((n, c) for n, c in sorted(self._problem.delicate.items()) if c),
            hot=tuple(sorted(self._hot(build))),
            discarded=tuple(sorted(compiled - {*map(stem, build.weights)})),
            reserved=tuple(sorted(self._reserved)),
        )

    def _hot(self, build: Build) -> Iterator[str]:
        """Those that execute most for their size, until the rest is within its share."""
        counts: Mapping[str, int] = self._speed.by_function(build) if self._speed else {}
        own = {name: count for name, count in counts.items() if name}
        excess = sum(own.values()) - self._state.cold_share * sum(counts.values())
        for name in sorted(own, key=lambda name: -own[name] / max(build.weights[name].size, 1)):
            if excess > 0:
                excess -= own[name]
                yield stem(name)


def _objects(build: Build) -> Iterator[Object]:
    """As their compiles gave them, with the functions that the link then dropped."""
    return (each.compiled or each for each in build.objects.values())


def _shared(outlining: Outlining, build: Build) -> tuple[tuple[str, ...], ...]:
    files = (each.assembly for each in _objects(build))
    texts = [os.fsdecode(faults.retry(file.path.read_bytes)) for file in files if file]
    return shared_sequences(texts, Settings(**outlining.settings()))  # type: ignore[arg-type]
