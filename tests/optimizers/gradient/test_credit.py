import numpy as np
import pytest

from mlcompopt.measure.worker import Decisions, Episode
from mlcompopt.optimizers.gradient.credit import assign_credit
from mlcompopt.optimizers.gradient.replay import Comparison, ReplayBuffer
from mlcompopt.optimizers.gradient.sharing import Sharing

MAIN, OTHER, MIDDLE, LEAF, TWIG = 16, 32, 48, 64, 80


def episode(functions, *decisions, mergeable=(), users=2):
    """Each decision is (caller, callee, inlined, flipped)."""
    table = np.array(decisions, np.int64).reshape(-1, 4)
    actions = table[:, 2].astype(bool)
    asked = Decisions(("callee_users",), np.full((len(table), 1), users), actions)
    flipped, sites = table[:, 3].astype(bool), table[:, :2]
    return Episode(0, asked, flipped, sites, sites[actions], functions, frozenset(mergeable))


def outcomes(greedy, explored):
    return [(outcome.flips, outcome.growth) for outcome in assign_credit(greedy, explored)]


def test_unrelated_flips_get_their_own_outcomes():
    greedy = episode({MAIN: 50, OTHER: 50, LEAF: 30, TWIG: 30})
    explored = episode({MAIN: 60, OTHER: 90}, (MAIN, LEAF, 1, 1), (OTHER, TWIG, 1, 1))
    assert outcomes(greedy, explored) == [
        ([0], {MAIN: 10, LEAF: -30}),
        ([1], {OTHER: 40, TWIG: -30}),
    ]


def test_flips_that_remove_a_body_together_share_it():
    greedy = episode({MAIN: 50, OTHER: 50, LEAF: 30})
    explored = episode({MAIN: 60, OTHER: 55}, (MAIN, LEAF, 1, 1), (OTHER, LEAF, 1, 1))
    assert outcomes(greedy, explored) == [([0, 1], {MAIN: 10, OTHER: 5, LEAF: -30})]


def test_flips_of_a_callee_that_stays_are_kept_apart():
    greedy = episode({MAIN: 50, OTHER: 50, LEAF: 30})
    explored = episode({MAIN: 60, OTHER: 45, LEAF: 30}, (MAIN, LEAF, 1, 1), (OTHER, LEAF, 1, 1))
    assert outcomes(greedy, explored) == [([0], {MAIN: 10}), ([1], {OTHER: -5})]


def test_a_flip_reaches_whatever_its_caller_is_inlined_into():
    greedy = episode({MAIN: 50, LEAF: 30}, (MIDDLE, LEAF, 0, 0), (MAIN, MIDDLE, 1, 0))
    explored = episode({MAIN: 70}, (MIDDLE, LEAF, 1, 1), (MAIN, MIDDLE, 1, 0))
    assert outcomes(greedy, explored) == [([0], {MAIN: 20, LEAF: -30})]


def test_a_flip_answers_for_later_decisions_in_its_caller():
    greedy = episode({MAIN: 50, LEAF: 30}, (MAIN, LEAF, 0, 0), (MAIN, TWIG, 1, 0))
    explored = episode({MAIN: 55, TWIG: 40}, (MAIN, LEAF, 1, 1), (MAIN, TWIG, 0, 0))
    assert outcomes(greedy, explored) == [([0], {MAIN: 5, LEAF: -30, TWIG: 40})]


def test_a_flip_that_earns_a_body_pays_for_the_last_call_too():
    greedy = episode({MAIN: 50, OTHER: 50, LEAF: 30}, (MAIN, LEAF, 0, 0), (OTHER, LEAF, 0, 0))
    explored = episode({MAIN: 70, OTHER: 75}, (MAIN, LEAF, 1, 1), (OTHER, LEAF, 1, 0))
    assert outcomes(greedy, explored) == [([0], {MAIN: 20, OTHER: 25, LEAF: -30})]


def test_a_flip_pays_for_the_copies_of_a_callee_that_it_moves():
    calls = [(MAIN, TWIG, 0, 0), (MIDDLE, TWIG, 0, 0)]
    greedy = episode({MAIN: 50, OTHER: 50, LEAF: 9, TWIG: 30}, *calls, (OTHER, MIDDLE, 1, 0))
    calls = [(MAIN, LEAF, 1, 1), (MAIN, TWIG, 1, 0), (MIDDLE, TWIG, 1, 0), (OTHER, MIDDLE, 1, 0)]
    explored = episode({MAIN: 70, OTHER: 75}, *calls)
    assert outcomes(greedy, explored) == [([0], {MAIN: 20, OTHER: 25, LEAF: -9, TWIG: -30})]


@pytest.mark.parametrize(("users", "charged"), [(2, 100), (11, 10)])
def test_one_call_of_many_is_charged_its_part_of_the_body(users, charged):
    others = [(OTHER, LEAF, 1, 0)] * 9
    greedy = episode({MAIN: 80}, (MAIN, LEAF, 1, 0), *others)
    explored = episode({MAIN: 50, LEAF: 100}, (MAIN, LEAF, 0, 1), *others, users=users)
    assert outcomes(greedy, explored) == [([0], {MAIN: -30, LEAF: charged})]


def test_flips_without_names_or_effect_are_left_out():
    greedy = episode({MAIN: 50, OTHER: 50})
    explored = episode({MAIN: 50, OTHER: 70}, (MAIN, LEAF, 1, 1), (0, 0, 1, 1))
    assert outcomes(greedy, explored) == []


@pytest.fixture
def removal():
    """Inlining LEAF adds 10 bytes to MAIN and removes a template's 30."""
    greedy = episode({MAIN: 50, LEAF: 30}, (MAIN, LEAF, 0, 0), mergeable=[LEAF])
    return greedy, episode({MAIN: 60}, (MAIN, LEAF, 1, 1))


def window_of(capacity, modules=1):
    return ReplayBuffer(1, capacity, Sharing(np.array([0, LEAF]), np.array([1.0, modules])), 1.0)


@pytest.mark.parametrize(("modules", "saving"), [(1, 20), (2, 5), (6, -5)])
def test_a_template_counts_once_for_all_modules_of_its_corpus(removal, modules, saving):
    window = window_of(10, modules)
    window.add([Comparison(0, 0, *removal)])
    assert window.examples()[1].tolist() == [saving]


def test_the_saving_is_the_same_whichever_way_the_flip_went():
    greedy = episode({MAIN: 60}, (MAIN, LEAF, 1, 0))
    explored = episode({MAIN: 50, LEAF: 30}, (MAIN, LEAF, 0, 1))
    window = window_of(10)
    window.add([Comparison(0, 0, greedy, explored)])
    assert window.examples()[1].tolist() == [20]


def test_the_window_stays_bounded(removal):
    window = window_of(3, modules=2)
    for _ in range(40):
        window.add([Comparison(0, 0, *removal)])
    assert window.examples()[1].tolist() == [5, 5, 5]
