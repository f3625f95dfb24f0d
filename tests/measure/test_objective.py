import pytest

from mlcompopt.measure.objective import Objective, Violation, prefers, total_reduction
from mlcompopt.measure.trial import Build


def build(size, object_size=0):
    """Guards are for programs, and read nothing of this one."""
    return Build(size, {}, object_size, program=object())


class AtLeast500:
    def violations(self, baseline, candidate):
        return [Violation("floor", "too small")] * (candidate.size < 500)


class ObjectBytes:
    def cost(self, build):
        return build.object_size


@pytest.mark.parametrize(("size", "wins"), [(899, True), (900, False), (500, True), (499, False)])
def test_a_candidate_wins_if_it_costs_less_and_breaks_no_guard(size, wins):
    objective = Objective(guards=[AtLeast500()])
    assert objective.improves(build(1000), build(900), build(size)) == wins
    assert not objective.improves(build(1000), build(900), None)


def test_the_metric_decides():
    baseline, candidate = build(1000, 50), build(2000, 40)
    assert Objective(ObjectBytes()).improves(baseline, baseline, candidate)
    assert not Objective().improves(baseline, baseline, candidate)
    assert Objective(ObjectBytes()).gain(baseline, candidate) == 10


def test_corpora_count_by_their_bytes_and_the_one_that_grows_most_counts_twice():
    assert total_reduction([(100, 50), (9900, 9900)]) == 0.005
    steady, uneven = [(1000, 950), (1000, 990)], [(1000, 910), (1000, 1020)]
    assert total_reduction(uneven) > total_reduction(steady) and prefers(steady, uneven)
    assert prefers(uneven, None) and not prefers(steady, steady)
