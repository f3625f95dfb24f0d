"""Ways to answer LLVM's inliner, and the record of what they were asked."""

from collections.abc import Sequence

import numpy as np

from mlcompopt.measure.worker.exploration import Exploration
from mlcompopt.measure.worker.interface import Decisions
from mlcompopt.toolchains.llvm.channel import Header
from mlcompopt.toolchains.llvm.embeddings import is_element
from mlcompopt.toolchains.llvm.inliner import (
    DEFAULT_FEATURE,
    OVERWRITTEN_FEATURE,
    Decide,
    Decider,
    obeying,
)
from mlcompopt.toolchains.policy import Policy

NO_DECISIONS = Decisions((), np.zeros((0, 0), np.int64), np.zeros(0, np.bool_))


class Recorder:
    """A decider that passes questions on to another, and keeps them with their answers."""

    def __init__(self, decider: Decider) -> None:
        self._decider = decider
        self._header: Header | None = None
        self._rows: list[bytes] = []
        self._actions: list[bool] = []

    def __call__(self, header: Header) -> Decide:
        self._header = header
        decide, rows, actions = self._decider(header), self._rows, self._actions

        def record(raw: bytes) -> bool:
            action = decide(raw)
            rows.append(raw)
            actions.append(action)
            return action

        return record

    def decisions(self, features: tuple[str, ...]) -> Decisions:
        """Among `features`, the elements of embeddings must come last."""
        actions = np.array(self._actions, np.bool_)
        if not (self._rows and self._header):
            return Decisions(features, np.zeros((0, len(features)), np.int64), actions)
        content, offsets = b"".join(self._rows), self._header.offsets
        integers = np.frombuffer(content, np.int64).reshape(len(actions), -1)
        scalars = [offsets[name] // 8 for name in features if not is_element(name)]
        if len(scalars) == len(features):
            return Decisions(features, integers[:, scalars], actions)
        floats = np.frombuffer(content, np.float32).reshape(len(actions), -1)
        elements = [offsets[name] // 4 for name in features[len(scalars) :]]
        return Decisions(features, np.hstack([integers[:, scalars], floats[:, elements]]), actions)


def exploring(policy: Policy, exploration: Exploration, logits: list[float]) -> Decider:
    """Appends the policy's logit for each question to `logits`."""

    def decider(header: Header) -> Decide:
        logit = obeying(policy.bind(header.offsets), header)
        answer = exploration.bind(header.offsets)

        def decide(raw: bytes) -> bool:
            value = logit(raw)
            logits.append(value)
            return answer(raw, value)

        return decide

    return decider


def heuristic(labels_are_sound: bool) -> Decider:
    """Gives the answer that clang sends along under `INCLUDE_DEFAULT`."""

    def decider(header: Header) -> Decide:
        at = header.offsets[DEFAULT_FEATURE if labels_are_sound else OVERWRITTEN_FEATURE]
        return lambda raw: any(raw[at : at + 8])

    return decider


def replaying(answers: Sequence[bool]) -> Decider:
    remaining = iter(answers)
    return lambda _: lambda _: next(remaining, False)
