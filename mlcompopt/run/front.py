"""front/: a policy for each point of a search's front of size against speed."""

import shutil
import time
from collections.abc import Sequence
from typing import NamedTuple

from mlcompopt.measure.objective import Objective
from mlcompopt.measure.trial import Trial
from mlcompopt.measure.work import OutOfTimeError
from mlcompopt.run.frame import RunFrame
from mlcompopt.run.reporting.record import Point
from mlcompopt.toolchains.policy import Policy

_LEAST_SECONDS = 10
"""That the checks get, however late it is."""


class Offer(NamedTuple):
    policy: Policy
    size: int
    instructions: int


def keep_front(frame: RunFrame, objective: Objective, offers: Sequence[Offer]) -> None:
    """Stores those that pass the check, in place of an earlier run's."""
    (corpus,), folder = frame.corpora, frame.folder.front
    trials = [Trial(corpus.path, each.policy, check=objective.check) for each in offers]
    try:
        deadline = max(frame.budget.cutoff, time.monotonic() + _LEAST_SECONDS)
        results = frame.evaluators.measure(trials, deadline)
    except OutOfTimeError:
        return
    points = []
    folder.mkdir(exist_ok=True)
    for offer, result in zip(offers, results, strict=True):
        if not result.failures:
            points.append(Point(f"{offer.size}-bytes", offer.size, offer.instructions))
            offer.policy.save(folder / points[-1].name)
    frame.describe(front=points)
    for stale in {*folder.glob("*-bytes")} - {folder / point.name for point in points}:
        shutil.rmtree(stale)
