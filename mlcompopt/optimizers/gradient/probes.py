"""Plans which answers to overrule, so that one compile tells what each of many was worth.

Overruled calls that reach a common function can only be judged together. Since most are worse than
the policy's answer, the few good ones would take the blame as well, and a mistake that the policy
has once made would look right for ever. So those of one compile are chosen to lie apart.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from mlcompopt.measure.worker import Episode, Exploration
from mlcompopt.measure.worker.exploration import FEW_USERS, VETOED, CallKey, keying
from mlcompopt.optimizers.gradient.credit import callers_in, reachable
from mlcompopt.optimizers.gradient.settings import Collection

_SETTLED = 6.0
"""The logit of an answer that has been measured, which sends probes elsewhere first."""


class _Probe(NamedTuple):
    """The other answer for one callee, or for one call of a much-used callee."""

    keys: frozenset[CallKey]
    answer: bool
    reach: frozenset[int]
    sureness: float
    """The least size of a logit that it overrules."""


def plan(
    greedy: Episode, count: int, settings: Collection, rng: np.random.Generator
) -> list[Exploration]:
    """Up to `count` compiles, none of which repeats a probe. Doubtful answers tend to go first."""
    probes = [probe for probe in _probes(greedy) if rng.random() < settings.explored_share]
    ranks = rng.gumbel(size=len(probes)) + [_log_weight(probe, settings) for probe in probes]
    compiles: list[tuple[dict[CallKey, bool], set[int]]] = [({}, set()) for _ in range(count)]
    for index in np.argsort(-ranks).tolist():
        probe = probes[index]
        for planned, taken in compiles:
            if taken.isdisjoint(probe.reach) and planned.keys().isdisjoint(probe.keys):
                planned |= dict.fromkeys(probe.keys, probe.answer)
                taken |= probe.reach
                break
    return [Exploration(planned=planned) for planned, _ in compiles if planned]


def keys_of(episode: Episode) -> list[CallKey]:
    key_of = keying({name: column for column, name in enumerate(episode.decisions.features)})
    return list(map(key_of, episode.decisions.observations.tolist()))


def under(answers: Mapping[CallKey, bool], episode: Episode) -> Episode:
    """The episode as if these answers were the policy's own, so that only the others are flips."""
    if not answers or not episode.decisions:
        return episode
    signs = np.array([{True: 1, False: -1, None: 0}[answers.get(k)] for k in keys_of(episode)])
    logits = np.where((signs != 0) & (episode.logits > VETOED), signs * _SETTLED, episode.logits)
    flipped = episode.decisions.actions != (logits > 0)
    return dataclasses.replace(episode, logits=logits.astype(np.float32), flipped=flipped)


def _log_weight(probe: _Probe, settings: Collection) -> float:
    doubt = math.exp(-probe.sureness / max(settings.temperature, 1e-3))
    return math.log(max(doubt, settings.flip_floor, 1e-300) / math.sqrt(len(probe.reach)))


def _probes(greedy: Episode) -> Iterator[_Probe]:
    decisions, sites, logits = greedy.decisions, greedy.sites.tolist(), greedy.logits.tolist()
    users = decisions.observations[:, decisions.features.index("callee_users")].tolist()
    groups: defaultdict[tuple[int | CallKey, bool], set[CallKey]] = defaultdict(set)
    overruled: defaultdict[tuple[CallKey, bool], list[int]] = defaultdict(list)
    for position, key in enumerate(keys_of(greedy)):
        if logits[position] > VETOED:
            answer = logits[position] <= 0
            groups[key if users[position] > FEW_USERS else sites[position][1], answer].add(key)
            overruled[key, answer].append(position)

    inlined = callers_in(greedy.inlined.tolist())
    hosts = functools.cache(lambda caller: reachable(caller, inlined) & greedy.functions.keys())
    for keys, answer in dict.fromkeys((frozenset(v), k[1]) for k, v in groups.items()):
        positions = [position for key in keys for position in overruled[key, answer]]
        # A call in code that the link drops is not worth a question.
        if live := set[int]().union(*(hosts(sites[position][0]) for position in positions)):
            reach = frozenset(live | {sites[position][1] for position in positions})
            yield _Probe(keys, answer, reach, min(abs(logits[at]) for at in positions))
