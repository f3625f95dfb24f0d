"""For each module, what every answer that was ever overruled there is worth."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlcompopt.measure.worker import Episode
from mlcompopt.measure.worker.episodes import key_of
from mlcompopt.measure.worker.exploration import CallKey
from mlcompopt.optimizers.gradient.credit import assign_credit
from mlcompopt.optimizers.gradient.probes import keys_of
from mlcompopt.optimizers.gradient.replay import Arrays, Comparison
from mlcompopt.optimizers.gradient.sharing import Sharing


class _Finding(NamedTuple):
    """The latest measurement of one answer for some calls, with a row for each."""

    inputs: list[NDArray[np.float16]]
    savings: list[float]
    """What inlining saved."""


class BestKnown:
    """`Examples`, and a `Guide`. Past `capacity` rows, the longest unvisited modules go.

    `found` has a search's answers by callee, which count as the best until they are measured.
    """

    def __init__(
        self, width: int, capacity: int, sharing: Sharing, power: float, found: Mapping[str, bool]
    ) -> None:
        self._width, self._capacity, self._sharing, self._power = width, capacity, sharing, power
        self._found = {key_of(symbol): answer for symbol, answer in found.items()}
        self._modules: dict[int, dict[tuple[CallKey, bool], _Finding]] = {}

    def answers(self, module: int, greedy: Episode) -> dict[CallKey, bool]:
        verdicts: dict[CallKey, set[bool]] = {}
        for (key, _), finding in self._modules.get(module, {}).items():
            verdicts.setdefault(key, set()).add(sum(finding.savings) > 0)
        calls = zip(keys_of(greedy), greedy.sites[:, 1].tolist(), strict=True)
        found = {key: self._found[callee] for key, callee in calls if callee in self._found}
        # Where either answer lost, the calls of one key differ, and only a network can part them.
        return {key: answer for key, answer in found.items() if key not in verdicts} | {
            key: own.pop() for key, own in verdicts.items() if len(own) == 1
        }

    def gains(self, comparison: Comparison) -> bool:
        savings = comparison.flips.savings(self._sharing, self._power)
        return bool(np.where(comparison.flips.actions, savings, -savings).sum() > 0)

    def add(self, comparisons: Iterable[Comparison]) -> None:
        for each in comparisons:
            flips, keys = each.flips, keys_of(each.after)
            places = [at for o in assign_credit(each.before, each.after) for at in o.flips]
            savings = flips.savings(self._sharing, self._power).tolist()
            new = _findings([keys[at] for at in places], flips.actions, flips.inputs, savings)
            known = self._modules[each.module] = self._modules.pop(each.module, {})
            for (key, answer), finding in new.items():
                if (sum(finding.savings) > 0) == answer:
                    known.pop((key, not answer), None)
            known |= new
        rows = {m: sum(len(f.savings) for f in own.values()) for m, own in self._modules.items()}
        excess = sum(rows.values()) - self._capacity
        for module in list(rows)[:-1]:
            if excess > 0:
                excess -= rows[module]
                del self._modules[module]

    def examples(self) -> tuple[NDArray[np.float16], NDArray[np.float64]]:
        findings = [finding for own in self._modules.values() for finding in own.values()]
        inputs = np.array([row for each in findings for row in each.inputs], np.float16)
        return inputs.reshape(-1, self._width), np.array([s for f in findings for s in f.savings])

    def state(self) -> Arrays:
        """A row of `subjects` is a module, an answer, a key's length, and that key padded."""
        subjects = [
            [module, answer, len(key), *key]
            for module, own in self._modules.items()
            for (key, answer), finding in own.items()
            for _ in finding.savings
        ]
        inputs, savings = self.examples()
        columns = list(itertools.zip_longest(*subjects, fillvalue=0))
        return {"subjects": np.array(columns, np.int64).T, "inputs": inputs, "savings": savings}

    def restore(self, state: Arrays) -> None:
        self._modules = {}
        rows = zip(
            state["subjects"].tolist(), state["inputs"], state["savings"].tolist(), strict=True
        )
        for (module, answer, length, *key), inputs, saving in rows:
            own = self._modules.setdefault(module, {})
            finding = own.setdefault((tuple(key[:length]), bool(answer)), _Finding([], []))
            finding.inputs.append(inputs)
            finding.savings.append(saving)


def _findings(
    keys: list[CallKey], answers: NDArray[Any], inputs: NDArray[Any], savings: list[float]
) -> dict[tuple[CallKey, bool], _Finding]:
    found: dict[tuple[CallKey, bool], _Finding] = {}
    for key, answer, row, saving in zip(keys, answers.tolist(), inputs, savings, strict=True):
        finding = found.setdefault((key, answer), _Finding([], []))
        finding.inputs.append(row)
        finding.savings.append(saving)
    return found
