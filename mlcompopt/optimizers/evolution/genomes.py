"""The part of a policy that evolution strategies vary, for each advisor, as a vector."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mlcompopt.base.errors import UserError
from mlcompopt.toolchains.configuration import ANY_FUNCTION
from mlcompopt.toolchains.llvm.allocator import SIZES, STEPS
from mlcompopt.toolchains.policy import Floats, Policy

ADVISORS = ("inliner", *SIZES)
_NETWORK_STEP = 0.1
_ALLOCATOR_STEP = 0.4
"""Of what makes a difference to one function. A step for all of them must be smaller."""


class Genome(NamedTuple):
    start: Floats
    step: float
    """By about how much each weight is perturbed."""
    policy: Callable[[Floats], Policy]


def genome_of(advisor: str, base: Policy, builtin: Policy) -> Genome:
    """The rest of `base` stays. If it has no network, the inliner's starts as `builtin`'s."""
    if advisor not in ADVISORS:
        raise UserError(f"--advisor is {advisor!r}. Give one of {', '.join(ADVISORS)}.")
    if advisor == "inliner":
        return _last_layer(base if base.layers else _with_network(base, builtin))
    table = getattr(base.config, advisor)

    def policy(vector: Floats) -> Policy:
        weights = tuple(np.clip(vector, -100, 100).round(3).tolist())
        config = base.config._replace(**{advisor: {**table, ANY_FUNCTION: weights}})  # type: ignore[arg-type]
        return dataclasses.replace(base, config=config)

    start = np.array(table.get(ANY_FUNCTION, [0.0] * SIZES[advisor]))
    return Genome(start, _ALLOCATOR_STEP * STEPS[advisor], policy)


def _with_network(base: Policy, builtin: Policy) -> Policy:
    if not builtin.layers:
        raise UserError(
            "No builtin network is for this target. Train one with --optimizer=gradient, and give "
            "it as --policy_path."
        )
    config = base.config._replace(pipeline=builtin.config.pipeline)
    return dataclasses.replace(builtin, compiler=base.compiler, skips_c=False, config=config)


def _last_layer(base: Policy) -> Genome:
    *hidden, (weights, biases) = base.layers

    def policy(vector: Floats) -> Policy:
        return dataclasses.replace(base, layers=(*hidden, (vector[:-1, None], vector[-1:])))

    return Genome(np.append(weights[:, 0], biases), _NETWORK_STEP, policy)
