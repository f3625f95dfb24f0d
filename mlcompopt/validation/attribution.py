"""Which modules account for a corpus's cost, and which functions for a module's growth."""

import dataclasses
import math
import numbers
from collections import Counter
from collections.abc import Sequence

import numpy as np

from mlcompopt.base.errors import UserError
from mlcompopt.measure.objective import Bytes, Metric, name_of
from mlcompopt.measure.report import CorpusCost, FunctionChange, ModuleSizes
from mlcompopt.measure.trial import Build
from mlcompopt.measure.work import Plan, Work, task
from mlcompopt.measure.worker import Builder
from mlcompopt.toolchains.symbols import demangle

_MAX_SHARES = 50
"""A corpus with more modules has them in so many groups, which bounds a report's size."""
_LISTED_FUNCTIONS = 5
_ADDITIVE = 0.02
"""A user's metric goes by module only if its modules' costs add up to within this of the whole."""


class Attribution:
    """Divides the costs of one corpus's builds among the modules of its baseline."""

    def __init__(self, metric: Metric, baseline: Build, is_divided: bool) -> None:
        self._metric, self._baseline = metric, baseline
        # Only bytes can be traced from a real program back to its modules.
        self._is_divided = is_divided and (isinstance(metric, Bytes) or not baseline.program)
        self._default: tuple[float, list[float]] | None = None

    def cost_of(self, build: Build) -> Plan[CorpusCost]:
        baseline = self._baseline
        if self._default is None:
            self._default = yield from self._divide(baseline)
        default, before = self._default
        cost, after = self._default
        if build.program or (build.objects, build.size) != (baseline.objects, baseline.size):
            cost, after = yield from self._divide(build)
        if len(before) < 2 or len(before) != len(after) or not sum(before) > 0:
            return CorpusCost(default, cost)
        groups = np.arange(len(before)) % _MAX_SHARES
        old, new = np.bincount(groups, before), np.bincount(groups, after)
        # What is no module's, such as data and libraries, is spread alike on both sides.
        parts = old / old.sum()
        old, new = old + (default - old.sum()) * parts, new + (cost - new.sum()) * parts
        shares = [(float(f"{a:.8g}"), float(f"{b:.8g}")) for a, b in zip(old, new, strict=True)]
        return CorpusCost(default, cost, shares)

    def _divide(self, build: Build) -> Plan[tuple[float, list[float]]]:
        """The build's cost, and that of each module if it can be told."""
        cost = self._cost(build)
        if not self._is_divided or len(build.objects) < 2:
            return cost, []
        names = [*self._baseline.objects]
        sizes = yield from _linked_bytes(build, names)
        if isinstance(self._metric, Bytes) or not sum(sizes):
            return cost, sizes
        scale, parts = build.size / sum(sizes), []
        for name, size in zip(names, sizes, strict=True):
            own = build.objects[name]
            parts.append(
                self._cost(Build(round(size * scale), {name: own}, own.size, build.policy))
            )
        return cost, parts if math.isclose(sum(parts), cost, rel_tol=_ADDITIVE) else []

    def _cost(self, build: Build) -> float:
        cost = self._metric.cost(build)
        if not (isinstance(cost, numbers.Real) and 0 <= float(cost) < math.inf):
            raise UserError(
                f"The metric {name_of(self._metric)} gave {cost!r}. Have its `cost` return a "
                "number of at least 0."
            )
        return int(cost) if isinstance(cost, numbers.Integral) else float(cost)


def _linked_bytes(build: Build, modules: Sequence[str]) -> Plan[list[float]]:
    """A function that n modules define counts for 1/n in each. Empty where LTO makes the code."""
    objects = [build.objects[name] for name in modules]
    if build.program:
        if build.policy and build.policy.config.has_lto:
            return []
        definers = Counter(name for each in objects for name in each.survey.functions)
        return [
            sum(build.bytes_of(name) / definers[name] for name in each.survey.functions)
            for each in objects
        ]
    if build.linked:
        (call,) = yield [Work(task(Builder.apportion, [each.file for each in objects]))]
        if not call.exception():
            return list(call.result())
    return [each.size for each in objects]


def with_functions(module: ModuleSizes, baseline: Build, build: Build) -> Plan[ModuleSizes]:
    """Adds the functions that grew most. With LTO the program's own report has them."""
    if module.module not in build.objects:
        return module
    files = baseline.objects[module.module].file, build.objects[module.module].file
    (call,) = yield [Work(task(Builder.grown_functions, *files))]
    grown = [] if call.exception() else call.result()[:_LISTED_FUNCTIONS]
    changes = [FunctionChange(demangle(name), before, after, []) for name, before, after in grown]
    return dataclasses.replace(module, functions=changes)
