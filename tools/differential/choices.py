"""Random policies, far wilder than any that a search would keep."""

import dataclasses
import random
from collections.abc import Sequence

from mlcompopt.corpus import Corpus
from mlcompopt.toolchains.configuration import ANY_FUNCTION, Kind, Outlining
from mlcompopt.toolchains.llvm.allocator import SIZES, STEPS
from mlcompopt.toolchains.outlining import PASSES
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.protocols import Toolchain


def random_policy(
    rng: random.Random, toolchain: Toolchain, corpus: Corpus, names: Sequence[str]
) -> Policy:
    """`names` are the functions that may get choices of their own."""
    catalogue, empty = (
        toolchain.catalogue(corpus.kind, corpus.triple),
        toolchain.empty_policy(corpus.kind),
    )

    def some(groups: Sequence[Sequence[str]], share: float) -> tuple[str, ...]:
        chosen = [option for group in groups if rng.random() < share for option in group]
        return tuple({option.rpartition("=")[0] or option: option for option in chosen}.values())

    def weights(advisor: str) -> dict[str, tuple[float, ...]]:
        return {
            name: tuple(rng.gauss(0, 2 * STEPS[advisor]) for _ in range(SIZES[advisor]))
            for name in [ANY_FUNCTION, *names]
        }

    own = [[each] for each in catalogue.function_options]
    config = empty.config._replace(
        options=some(list(catalogue.options), rng.choice([0.03, 0.1, 0.3])),
        answers={name: rng.random() < 0.6 for name in names if rng.random() < 0.4},
        function_options={name: each for name in names if (each := some(own, 1 / len(own)))},
        verification=empty.config.verification._replace(max_stack_growth=rng.choice([0, 4096])),
    )
    if catalogue.for_outlining is not None and rng.random() < 0.7:
        config = config._replace(outlining=Outlining(PASSES))
    if not config.gcc:
        if pipeline := rng.choice([*catalogue.pipelines, ""]):
            pipeline = ",".join([pipeline, *rng.sample(list(catalogue.passes), rng.randrange(4))])
        config = config._replace(
            levels={name: "Os" for name in [*names, "memset", "memcpy"] if rng.random() < 0.2},
            pipeline=f"forceattrs,{pipeline}"
            if pipeline and corpus.kind is Kind.THIN
            else pipeline,
            prelink_options=some(list(catalogue.prelink_options), 0.3),
            **{advisor: weights(advisor) for advisor in SIZES if rng.random() < 0.5},
        )
    return dataclasses.replace(empty, config=config)
