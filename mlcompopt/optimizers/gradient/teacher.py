"""What the warm start imitates: the heuristic's answers, amended, and how sure to be of each."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlcompopt.measure.worker import Decisions

# In the units of clang's cost estimate, which counts 5 for an instruction.
_BREAK_EVEN = 10
_COST_SCALE = 20


def teacher_logits(
    demonstrations: Sequence[Decisions], last_call_bonus: float
) -> tuple[NDArray[Any], NDArray[np.float64]]:
    """The distinct observations, and a logit to learn for each.

    The heuristic sees that inlining removes a callee's body only when that is a static function's
    last call. Templates and inline functions go the same way, so the teacher also inlines where the
    cost is within a bonus that is spread over the calls that are left. It is the less sure the
    nearer the cost is to that limit, which sends exploration to the answers that are in doubt.
    """
    features = demonstrations[0].features
    observations, first = np.unique(
        np.concatenate([shown.observations for shown in demonstrations]), axis=0, return_index=True
    )
    answers = np.concatenate([shown.actions for shown in demonstrations])[first]
    cost = observations[:, features.index("cost_estimate")]
    # A function that other modules can see counts one user more than it has calls.
    other_calls = np.maximum(observations[:, features.index("callee_users")] - 2, 0)
    limit = _BREAK_EVEN + last_call_bonus / (1 + 2 * other_calls)
    if last_call_bonus:
        answers |= cost < limit
    distance = np.abs(np.arcsinh(cost / _COST_SCALE) - np.arcsinh(limit / _COST_SCALE))
    return observations, np.where(answers, 1, -1) * np.minimum(0.5 + 2 * distance, 5)
