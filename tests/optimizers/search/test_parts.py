"""The search's own reasoning, without a run around it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlcompopt.measure.objective import Objective
from mlcompopt.measure.trial import Trial
from mlcompopt.optimizers.search.choices import changed, choices_of, name_of, policy_of
from mlcompopt.optimizers.search.functions import AnswerLever, LevelLever
from mlcompopt.optimizers.search.lever import SearchProblem, Solution
from mlcompopt.optimizers.search.optimizer import culprit
from mlcompopt.optimizers.search.pace import Pace
from mlcompopt.toolchains.configuration import Configuration
from mlcompopt.toolchains.llvm import catalogue
from mlcompopt.toolchains.policy import Policy, empty_policy
from tests.deploy.helpers import run
from tests.measuring import drive, fitted, measuring
from tests.optimizers.made_up import budget
from tests.projects import Project

_OPTIONS = ["-a", "-b=1", "-b=2", "-opt-disable=x", "-opt-disable=y"]
_choice = st.one_of(
    st.sampled_from(_OPTIONS).map(lambda o: (("option", name_of(o)), o)),
    st.tuples(st.sampled_from(["a.c", "x/a.c"]), st.sampled_from(_OPTIONS), st.booleans()).map(
        lambda each: (("file", each[0], name_of(each[1])), each[1] * each[2])
    ),
    st.tuples(st.text('fg"é\n', min_size=1), st.booleans()).map(lambda a: (("answer", a[0]), a[1])),
    st.just((("pipeline",), "lto<Oz>")),
)


@settings(derandomize=True, max_examples=200)
@given(st.lists(_choice), st.sampled_from(["plain", "thin", "full"]))
def test_choices_survive_the_policys_file(pairs, kind):
    plain = Policy((), (), config=Configuration(kind))
    content = policy_of(dict(pairs), plain).to_bytes()
    loaded = Policy.from_stored(json.loads(content), None)
    assert policy_of(choices_of(loaded), plain).to_bytes() == content


def test_answers_are_sorted_with_a_line_each():
    policy = Policy((), (), config=Configuration("full", answers={"g": False, "f": True}))
    assert b'\n  "f": "inline",\n  "g": "call"\n' in policy.to_bytes()


@pytest.mark.parametrize("bad", range(6))
def test_bisection_finds_the_change_that_breaks_the_check(bad):
    sound = {("option", "-gone"): "-gone", ("option", "-kept"): "-kept"}
    changes = {("option", "-gone"): None} | {("answer", str(n)): True for n in range(5)}
    key = list(changes)[bad]

    def passes(choices, works=lambda choices: choices.get(key) == sound.get(key)):
        yield from ()
        return not choices or works(choices)  # The user's own build passes.

    broken = changed(sound, changes)
    assert drive(culprit(sound, broken, passes), None) == (key, changes[key])
    assert drive(culprit(sound, broken, lambda each: passes(each, bool)), None) is None


def levers_for(corpus, measure):
    """The levers for single functions, and the baseline that they start from."""
    baseline = measure([Trial(corpus.path)])[0].build
    empty, pace = fitted(empty_policy("", corpus.kind), corpus), Pace(budget(), None, {}, False)
    problem = SearchProblem([corpus.path], Objective(), baseline, baseline, empty, pace)
    return [AnswerLever(problem), LevelLever(problem, "-Oz")], Solution({}, baseline)


@pytest.mark.thorough
def test_a_candidate_that_is_never_confirmed_is_not_tried_again(built, clang22, tmp_path):
    corpus = built("plain").corpus
    with measuring(corpus, clang22, tmp_path) as measure:
        levers, best = levers_for(corpus, measure)
        for lever in levers:
            tried, candidates = set(), []
            while lever.expected_gain_per_second(best):
                (proposal,) = lever.propose(best)
                names = {flip.name for flip in proposal.notes}
                assert tried.isdisjoint(names)
                tried |= names
                policy = policy_of(proposal.change, empty_policy("", corpus.kind))
                (result,) = measure([Trial(corpus.path, policy)])
                candidates += lever.judge(proposal, best, result.build, 1.0)
            assert candidates


_PROMOTED = """
static long pool[4096], used;
long total;
static long mix(long a) { for (int i = 0; i < used; i++) a = a * pool[i] / (i + 3) ^ a; return a; }
void* take(unsigned long size) { long* start = pool + used; used += size / 4 + 1; return start; }
void note(long value) { total = mix(total) * 31 + mix(value); }
"""


def test_no_choice_is_keyed_by_a_name_that_thinlto_made(clang22, tmp_path):
    project = Project(tmp_path / "source", "thin")
    (project.folder / "support.c").write_text(_PROMOTED)
    project.build()
    corpus = project.extract(tmp_path / "corpus")
    with measuring(corpus, clang22, tmp_path) as measure:
        levers, best = levers_for(corpus, measure)
    assert any(name.startswith("mix.llvm.") for name in best.build.weights)
    for lever in levers:
        names = set()
        while proposals := lever.propose(best):
            names |= {key[1] for key in proposals[0].change}
        assert "note" in names and not any(name.startswith("mix") for name in names)


def test_clang_knows_every_option_of_the_catalogue(clang22, tmp_path):
    options = [*catalogue.IR_OPTIONS, *catalogue.CODE_OPTIONS, *catalogue.EXPERIMENTAL]
    options += [option for own in catalogue._BY_TARGET.values() for option in own]
    flags = [word for option in options for word in ("-mllvm", option)]
    done = run(*clang22.driver, *flags, "-xc", "-c", "/dev/null", cwd=tmp_path)
    assert done.stderr == ""
