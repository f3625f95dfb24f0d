"""The search's own reasoning, without a run around it."""

import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlcompopt.measure.program_scoring import ProgramScorer
from mlcompopt.measure.programs import ProgramBuilder
from mlcompopt.measure.report import Problem
from mlcompopt.measure.worker import InliningCompiler
from mlcompopt.measure.worker.checking import Check, CheckFailedError
from mlcompopt.optimizers.search import catalogue
from mlcompopt.optimizers.search.choices import changed, choices_of, name_of, policy_of
from mlcompopt.optimizers.search.functions import AnswerLever, LevelLever
from mlcompopt.optimizers.search.lever import Candidate
from mlcompopt.optimizers.search.offers import _culprit
from mlcompopt.pool import Call, CallTiming, LocalWorkerPool
from mlcompopt.run.lending import Scheduler
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.tuning import Tuning
from tests.deploy.helpers import run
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
    plain = Policy((), (), tuning=Tuning(kind))
    content = policy_of(dict(pairs), plain).to_bytes()
    loaded = Policy.from_stored(json.loads(content), None)
    assert policy_of(choices_of(loaded), plain).to_bytes() == content


def test_answers_are_sorted_with_a_line_each():
    policy = Policy((), (), tuning=Tuning("full", answers={"g": False, "f": True}))
    assert b'\n  "f": "inline",\n  "g": "call"\n' in policy.to_bytes()


@pytest.mark.parametrize("bad", range(6))
def test_bisection_finds_the_change_that_breaks_the_check(bad):
    sound = {("option", "-gone"): "-gone"}
    changes = {("option", "-gone"): None} | {("answer", str(n)): True for n in range(5)}
    key = list(changes)[bad]

    def passes(choices):
        return choices.get(key) == sound.get(key)

    assert _culprit(sound, changed(sound, changes), passes) == (key, changes[key])
    assert _culprit(sound, changed(sound, changes), lambda _: True) is None


@pytest.mark.parametrize("paused", [0.0, 1.0])
def test_a_check_that_failed_after_a_pause_is_run_again_unpaused(built, clang22, tmp_path, paused):
    def settled(error):
        call = Call()
        call.timing = CallTiming(running_seconds=2.0, paused_seconds=paused if error else 0.0)
        call.set_exception(error) if error else call.set_result(2.0)
        return lambda _: [(0, call)]

    builder = ProgramBuilder(built("plain").corpus, clang22, tmp_path)
    scorer = ProgramScorer(builder, settled(None), Check(("{program}",), "."))
    outcome = scorer.check(None, settled(CheckFailedError("too slow")))
    assert outcome == 2.0 if paused else isinstance(outcome, Problem)


@pytest.mark.parametrize("lever_type", [AnswerLever, LevelLever])
def test_a_find_that_is_never_confirmed_is_not_tried_again(built, clang22, tmp_path, lever_type):
    builder = ProgramBuilder(built("plain").corpus, clang22, tmp_path)
    with LocalWorkerPool(InliningCompiler.factory(clang22), 1) as pool:
        settle = functools.partial(faults.settle, Scheduler(pool, None).run)
        (plain,) = builder.build([builder.plain], settle)
        best, lever = Candidate({}, plain), lever_type(builder, plain, ())
        tried, finds = set(), []
        while lever.promise(best):
            (trial,) = lever.propose(best)
            names = {flip.name for flip in trial.notes}
            assert tried.isdisjoint(names)
            tried |= names
            (build,) = builder.build([policy_of(trial.change, builder.plain)], settle)
            finds += lever.judge(trial, best, build, 1.0)
    assert finds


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
    builder = ProgramBuilder(project.extract(tmp_path / "corpus"), clang22, tmp_path)
    with LocalWorkerPool(InliningCompiler.factory(clang22), 1) as pool:
        settle = functools.partial(faults.settle, Scheduler(pool, None).run)
        (plain,) = builder.build([builder.plain], settle)
    assert any(name.startswith("mix.llvm.") for name in plain.weights)
    for lever in (AnswerLever(builder, plain, ()), LevelLever(builder, plain, ())):
        names = set()
        while trials := lever.propose(Candidate({}, plain)):
            names |= {key[1] for key in trials[0].change}
        assert "note" in names and not any(name.startswith("mix") for name in names)


def test_clang_knows_every_option_of_the_catalogue(clang22, tmp_path):
    options = [*catalogue.IR_OPTIONS, *catalogue.CODE_OPTIONS, *catalogue.EXPERIMENTAL]
    options += [option for own in catalogue._BY_TARGET.values() for option in own]
    flags = [word for option in options for word in ("-mllvm", option)]
    done = run(*clang22.driver, *flags, "-xc", "-c", "/dev/null", cwd=tmp_path)
    assert done.stderr == ""
