import json

import pytest

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import open_corpus
from mlcompopt.optimizers.gradient.languages import select_modules
from mlcompopt.toolchains.policy import Policy
from tests import programs
from tests.optimizers.gradient.runs import train
from tests.support import mlcompopt


@pytest.fixture(scope="module")
def c_corpus(wheel, tmp_path_factory):
    return programs.make_corpus(tmp_path_factory.mktemp("c") / "c", wheel, [], range(20, 26))


@pytest.mark.parametrize(
    ("cpp_modules", "skip_c", "expected"),
    [
        (1, None, (1, False, True)),
        (1, True, (1, False, True)),
        (1, False, (8, False, False)),
        (0, None, (7, True, False)),
        (0, False, (7, True, False)),
    ],
)
def test_c_is_skipped_unless_it_is_nearly_all_of_the_code(
    wheel, c_corpus, tmp_path, cpp_modules, skip_c, expected
):
    mixed = programs.make_corpus(tmp_path / "mixed", wheel, range(cpp_modules), c_seeds=[9])
    chosen = select_modules([open_corpus(mixed), open_corpus(c_corpus)], skip_c)
    counts = [len(corpus.modules) for corpus in chosen.corpora]
    assert (sum(counts), chosen.mostly_c, chosen.skips_c) == expected
    assert all(counts)


def test_skipping_everything_is_refused(c_corpus):
    with pytest.raises(UserError, match="every module is C"):
        select_modules([open_corpus(c_corpus)], True)


def test_a_policy_from_cpp_leaves_c_as_it_is(train_corpus, c_corpus, tmp_path):
    done = train(tmp_path, train_corpus, f"--data_path={c_corpus}", rounds=1)
    assert "training skips 6 of the modules" in done.stderr
    assert Policy.load(tmp_path / "latest_policy").restrained
    flags = [f"--policy_path={tmp_path / 'best_policy'}", f"--output_path={tmp_path / 'c.json'}"]
    done = mlcompopt("evaluate", f"--data_path={c_corpus}", "--clang_path=wheel", *flags)
    assert "leaves C to clang" in done.stderr
    score = json.loads((tmp_path / "c.json").read_text())
    assert score["policy_linked_size"] == score["default_linked_size"] > 0


def test_a_policy_from_c_decides_for_c(c_corpus, tmp_path):
    train(tmp_path, c_corpus, rounds=1)
    policy = Policy.load(tmp_path / "best_policy")
    assert not policy.skips_c and not policy.restrained
