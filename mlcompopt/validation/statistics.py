"""Whether one policy's lead over another is real: a paired 95% interval for it.

Both policies were scored on the same *units*: whole corpora if there are enough, and else modules.
The lead is a sum over the units. If the two are equally good, each unit's term is as likely to be
negative as positive, whatever its size. The interval holds every lead that a test by flipping those
signs accepts. Its ends are then quantiles of the lead within random halves of the units (Hartigan's
typical values). Unlike a bootstrap, that keeps its level with few units of very unequal sizes.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from mlcompopt.measure.objective import merit, reduction
from mlcompopt.measure.report import CorpusCost, Lead

LEAST_UNITS = 6
"""With five, even a win on each has a chance of one in sixteen between equal policies."""

_TAIL = 0.025
_MAX_LISTED_UNITS = 11
_DRAWN_HALVES = 1999
_HALVES_AT_ONCE = 250

Floats = NDArray[np.float64]


def lead_of(policy: Iterable[CorpusCost], rival: Iterable[CorpusCost] | None = None) -> Lead:
    """By how much the policy's score exceeds the rival's, which by default is no policy.

    Both must have been scored on the same code, though its corpora may go by other names.
    """
    ours = _in_order(policy)
    theirs = _in_order(rival) if rival else [each.without_policy() for each in ours]
    by_module = len(ours) < LEAST_UNITS and all(
        len(a.shares) == len(b.shares) for a, b in zip(ours, theirs, strict=True)
    )
    (our_terms, weights), (their_terms, _) = _terms(ours, by_module), _terms(theirs, by_module)
    value = merit([each.pair for each in ours]) - merit([each.pair for each in theirs])
    unit = "modules" if len(weights) > len(ours) else "programs"
    if len(weights) < LEAST_UNITS:
        return Lead(value, None, None, len(weights), unit)
    low, high = _interval(our_terms - their_terms, weights)
    return Lead(value, min(low, value), max(high, value), len(weights), unit)


def _in_order(corpora: Iterable[CorpusCost]) -> list[CorpusCost]:
    return sorted(corpora, key=lambda each: (each.default, [own for own, _ in each.shares]))


def _terms(corpora: Sequence[CorpusCost], by_module: bool) -> tuple[Floats, Floats]:
    """Each unit's part of the score, and its part of the cost without a policy."""
    total = sum(each.default for each in corpora) or 1
    worst = min(corpora, key=lambda each: reduction(*each.pair))
    terms, weights = [], []
    for corpus in corpora:
        before, after = np.array(corpus.shares if by_module and corpus.shares else [corpus.pair]).T
        worth = 1 / total
        if corpus is worst and len(corpora) > 1 and reduction(*corpus.pair) < 0:
            worth += 1 / corpus.default  # Its growth is taken off once more.
        terms.append((before - after) * worth)
        weights.append(before / total)
    return np.concatenate(terms), np.maximum(np.concatenate(weights), 1e-12)


def _interval(terms: Floats, weights: Floats) -> tuple[float, float]:
    leads = np.sort(np.concatenate([(h @ terms) / (h @ weights) for h in _halves(len(terms))]))
    outside = int(_TAIL * (len(leads) + 1))
    return float(leads[outside - 1]), float(leads[-outside])


def _halves(units: int) -> Iterator[NDArray[np.int64]]:
    """Rows of ones and zeros that choose some units: all such rows, or a seeded sample."""
    if units <= _MAX_LISTED_UNITS:
        yield np.arange(1, 2**units)[:, None] >> np.arange(units) & 1
        return
    rng = np.random.default_rng(0)
    for start in range(0, _DRAWN_HALVES, _HALVES_AT_ONCE):
        rows = rng.integers(2, size=(min(_HALVES_AT_ONCE, _DRAWN_HALVES - start), units))
        yield rows[rows.any(axis=1)]
