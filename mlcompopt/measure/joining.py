"""Several corpora as one, so that a search or the ladder can decide for all of them together."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from mlcompopt.measure.trial import Build, Measurement
from mlcompopt.toolchains.functions import LinkedFunction
from mlcompopt.toolchains.survey import Survey

_APART = 1 << 64
"""Added to the addresses of each further program, since equal ones would mean folded functions."""


def joined(results: Sequence[Measurement]) -> Measurement:
    """Takes one policy's results on each of the corpora. If any has no build, there is none."""
    if len(results) == 1:
        return results[0]
    builds = [result.build for result in results if result.build]
    return Measurement(
        _joined(builds) if len(builds) == len(results) else None,
        [problem for result in results for problem in result.failures],
        cpu_seconds=sum(result.cpu_seconds for result in results),
    )


def _joined(builds: Sequence[Build]) -> Build:
    """A function that several programs have counts with its bytes in all of them."""
    weights: dict[str, LinkedFunction] = {}
    for number, build in enumerate(builds):
        for name, own in build.weights.items():
            first = weights.get(name, LinkedFunction(0, own.copies, own.address + number * _APART))
            weights[name] = first._replace(size=first.size + own.size * first.copies // own.copies)
    is_outlined = any(build.before_outlining for build in builds)
    clones = {name: own for build in builds for name, own in build.survey.clones.items()}
    return Build(
        sum(build.size for build in builds),
        {name: each for build in reversed(builds) for name, each in build.objects.items()},
        sum(build.object_size for build in builds),
        builds[0].policy,
        padding=sum(build.padding for build in builds),
        before_outlining=_joined([b.as_compiled for b in builds]) if is_outlined else None,
        parts=builds,
        survey=dataclasses.replace(Survey.merged([b.survey for b in builds]), clones=clones),
        weights=weights,
        instructions={
            workload: sum((Counter(build.instructions[workload]) for build in builds), Counter())
            for workload in builds[0].instructions
            if all(workload in build.instructions for build in builds)
        },
    )
