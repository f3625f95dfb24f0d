import numpy as np

from mlcompopt.measure.explanation import Departure, Explanation
from mlcompopt.measure.worker import Decisions
from mlcompopt.toolchains.policy import Policy

FEATURES = ("cost_estimate", "callee_users", "num_loops")


def test_it_finds_the_feature_of_a_rule_and_the_calls_where_that_differs():
    # Inlines under a cost of 30, whatever the users and the loops.
    layer = np.array([[-1.0], [0.0], [0.0]]), np.arcsinh([29.5])
    rows = np.array([(cost, 2 + cost % 2 * 6, cost % 7) for cost in range(-10, 60)])
    by_clang = (rows[:, 0] < 5) | (rows[:, 0] == 59)
    learnt = Explanation.of(Policy(FEATURES, (layer,)), [Decisions(FEATURES, rows, by_clang)])

    (driver,) = learnt.drivers
    assert driver.feature == "cost_estimate" and driver.lean == -driver.changed < -0.3
    assert learnt.questions == 70
    assert learnt.departures == [
        Departure("5 to 24", "1 or 2", 10, 10, 0),
        Departure("5 to 24", "6 or more", 10, 10, 0),
        Departure("25 to 49", "6 or more", 13, 3, 0),
        Departure("25 to 49", "1 or 2", 12, 2, 0),
        Departure("50 to 99", "6 or more", 5, 0, 1),
    ]
