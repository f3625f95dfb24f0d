import numpy as np

from mlcompopt.measure.worker import Decisions, Episode
from mlcompopt.measure.worker.episodes import key_of
from mlcompopt.optimizers.gradient.probes import keys_of, under
from mlcompopt.optimizers.gradient.replay import Comparison
from mlcompopt.optimizers.gradient.sharing import Sharing
from mlcompopt.optimizers.imitation.best_known import BestKnown

MAIN, LEAF = key_of("main"), key_of("leaf")


def episode(size, inlined, logit):
    """A module with one call."""
    asked = Decisions(("callee_users",), np.array([[2]]), np.array([inlined]))
    sites, flipped = np.array([[MAIN, LEAF]]), np.array([inlined != (logit > 0)])
    logits = np.array([logit], np.float32)
    return Episode(
        size, asked, flipped, sites, sites[:inlined], {MAIN: size}, frozenset(), {}, logits
    )


def flip(to, growth, module=0):
    logit = -1 if to else 1
    return Comparison(module, 0, episode(100, not to, logit), episode(100 + growth, to, logit))


def memory(*comparisons, capacity=10, found=()):
    known = BestKnown(1, capacity, Sharing(np.array([0]), np.array([1.0])), 1.0, dict(found))
    known.add(comparisons)
    return known


def answers(known, module=0):
    return list(known.answers(module, episode(100, False, -1)).values())


def test_the_better_answer_is_kept_for_its_module_whichever_was_tried():
    assert answers(memory(flip(True, -5))) == answers(memory(flip(False, 5))) == [True]
    assert answers(memory(flip(True, 5))) == [False]
    assert answers(memory(flip(True, -5)), module=1) == []
    assert memory().gains(flip(False, -5)) and not memory().gains(flip(False, 5))


def test_a_later_measurement_replaces_an_earlier_one():
    known = memory(flip(True, -5), flip(True, -9), flip(False, -2))
    assert answers(known) == [False] and known.examples()[1].tolist() == [-2]


def test_where_either_answer_loses_the_network_decides():
    known = memory(flip(True, 5), flip(False, 7), found={"leaf": True})
    assert answers(known) == [] and known.examples()[1].tolist() == [-5, 7]


def test_an_answer_of_a_search_stands_until_it_is_measured():
    assert answers(memory(found={"leaf": True, "other": False})) == [True]
    assert answers(memory(flip(True, 5), found={"leaf": True})) == [False]


def test_the_longest_unvisited_module_goes_first_and_a_resume_keeps_the_order():
    known = memory(flip(True, -1, 0), flip(True, -2, 1), flip(True, -3, 0), capacity=2)
    (resumed := memory(capacity=2)).restore(known.state())
    resumed.add([flip(True, -4, 2)])
    assert resumed.examples()[1].tolist() == [3, 4] and answers(resumed) == [True]
    resumed.restore(memory().state())
    assert resumed.examples()[0].shape == (0, 1)


def test_known_answers_are_no_flips_and_never_lift_a_veto():
    (key,) = keys_of(known := episode(90, True, -1))
    assert known.flipped[0] and not under({key: True}, known).flipped[0]
    assert not under({key: True}, episode(100, False, -50)).flipped[0]
