"""front/: a policy for each point of a search's front of size against speed."""

import shutil
import time
from collections.abc import Sequence
from typing import NamedTuple

from mlcompopt.measure.objective import Objective
from mlcompopt.measure.trial import Trial
from mlcompopt.measure.work import OutOfTimeError
from mlcompopt.run.context import RunContext
from mlcompopt.run.reporting.record import Point
from mlcompopt.toolchains.policy import Policy

_LEAST_SECONDS = 10
"""That the checks get, however late it is."""


class Offer(NamedTuple):
    policy: Policy
    size: int
    instructions: int


def keep_front(context: RunContext, objective: Objective, offers: Sequence[Offer]) -> None:
    """Stores those that pass the check, in place of an earlier run's."""
    folder, count = context.folder.front, len(context.corpora)
    trials = [
        Trial(c.path, o.policy, check=objective.check) for o in offers for c in context.corpora
    ]
    try:
        deadline = max(context.budget.cutoff, time.monotonic() + _LEAST_SECONDS)
        results = context.evaluators.measure(trials, deadline)
    except OutOfTimeError:
        return
    points = []
    folder.mkdir(exist_ok=True)
    for number, offer in enumerate(offers):
        if not any(each.failures for each in results[number * count : (number + 1) * count]):
            points.append(Point(f"{offer.size}-bytes", offer.size, offer.instructions))
            offer.policy.save(folder / points[-1].name)
    context.describe(front=points)
    for stale in {*folder.glob("*-bytes")} - {folder / point.name for point in points}:
        shutil.rmtree(stale)
