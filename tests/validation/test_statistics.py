"""The paired interval, on made-up corpora whose true difference is known."""

import numpy as np
import pytest

from mlcompopt.measure.objective import merit
from mlcompopt.measure.report import CorpusCost
from mlcompopt.validation.statistics import lead_of


def corpora(defaults, sizes):
    """Both have a row for each corpus, and a column for each module."""
    return [
        CorpusCost(before.sum(), after.sum(), list(zip(before, after, strict=True)))
        for before, after in zip(defaults, sizes, strict=True)
    ]


def two_policies(rng, shape, saving, lead=0.0):
    """Sizes span orders of magnitude. A policy's luck has heavy tails, and is mostly bad."""
    defaults = rng.lognormal(8, 1.5, shape)
    common, spread = rng.normal(saving, 0.02, shape), rng.lognormal(-4, 0.7, shape)
    for own in (lead, 0.0):
        luck = spread * (1 - rng.lognormal(0, 0.8, shape))
        yield corpora(defaults, defaults * (1 - common - own - luck))


@pytest.mark.parametrize(
    ("shape", "saving"),
    [((1, 6), 0.05), ((1, 20), 0.05), ((3, 8), 0.05), ((3, 8), 0.01), ((8, 5), 0.01)],
    ids=["6 modules", "20 modules", "3 corpora", "3 corpora that may grow", "8 programs"],
)
def test_equal_policies_are_told_apart_in_at_most_6_percent_of_1000_trials(shape, saving):
    rngs = map(np.random.default_rng, range(1000))
    claims = sum(lead_of(*two_policies(rng, shape, saving)).is_proven for rng in rngs)
    print(f"{claims} claims")
    assert 0 < claims <= 60


def test_a_true_lead_is_found_and_lies_in_the_interval():
    rngs = map(np.random.default_rng, range(200))
    leads = [lead_of(*two_policies(rng, (1, 30), 0.05, lead=0.05)) for rng in rngs]
    assert sum(each.low > 0 for each in leads) > 160
    assert sum(each.low <= 0.05 <= each.high for each in leads) > 184


def test_pairing_sees_a_small_lead_through_a_large_spread():
    defaults = np.full((1, 12), 1000.0)
    sizes = defaults * np.linspace(0.6, 1.3, 12)
    ours, theirs = corpora(defaults, sizes - 2), corpora(defaults, sizes)
    assert not lead_of(ours).is_proven
    paired = lead_of(ours, theirs)
    assert (paired.low, paired.value, paired.high) == pytest.approx((0.002,) * 3)
    assert not lead_of(ours, ours).is_proven


def test_the_interval_is_on_the_figure_that_is_ranked():
    defaults = np.full((2, 6), 1000.0)
    policy = corpora(defaults, defaults * [[0.9], [1.06]])
    lead = lead_of(policy)
    assert (
        lead.value == pytest.approx(merit([each.pair for each in policy])) == pytest.approx(-0.04)
    )
    assert lead.low < lead.value < lead.high


@pytest.mark.parametrize(
    ("shape", "units", "has_interval"),
    [
        ((1, 5), (5, "modules"), False),
        ((2, 3), (6, "modules"), True),
        ((6, 9), (6, "programs"), True),
    ],
)
def test_the_units_are_programs_where_there_are_enough(shape, units, has_interval):
    lead = lead_of(*two_policies(np.random.default_rng(0), shape, 0.05))
    assert (lead.units, lead.unit) == units and (lead.low is not None) == has_interval


def test_corpora_are_paired_whatever_their_order():
    ours, theirs = two_policies(np.random.default_rng(0), (3, 4), 0.05)
    assert lead_of(ours, theirs[::-1]) == lead_of(ours, theirs)
