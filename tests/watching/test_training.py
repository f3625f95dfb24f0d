"""`train`, `split`, `check` and the flags that edit commands take a watched build."""

import pytest

from mlcompopt import api
from mlcompopt.corpus import open_corpus
from mlcompopt.toolchains.policy import Policy
from tests.optimizers.gradient.runs import lines
from tests.support import mlcompopt
from tests.watching import kit


def test_gcc_learns_options_on_some_programs_and_is_scored_on_another(tmp_path, monkeypatch):
    folders = [
        kit.firmware(tmp_path / name, is_startup_plain=True) for name in ("first", "second", "held")
    ]
    for number, folder in enumerate(folders):
        kit.shell(folder, f"sed -i 's/+ 1;/+ {number + 2};/' one.c two.c")
    first, second, held = (kit.watch(folder, monkeypatch, "app.bin").path for folder in folders)
    flags = f"--data_path={first}", f"--data_path={second}", f"--validation_data_path={held}"
    bindings = "--gin_bindings=Search.rounds=4", "--gin_bindings=WarmStart.builtin=False"
    mlcompopt("train", "--num_workers=1", *flags, *bindings, f"--root_dir={tmp_path / 'run'}")

    config = Policy.load(tmp_path / "run/latest_policy").config
    assert config.gcc and config.options and not (config.units or config.symbols)
    last = lines(tmp_path / "run/validation.jsonl")[-1]
    kit.run_under(tmp_path / "run/latest_policy", folders[2], "make")
    assert (
        kit.size(folders[2] / "app.elf") == last["policy_linked_size"] < last["default_linked_size"]
    )


@pytest.mark.parametrize("compiler", ["gcc", "clang-22"])
def test_a_watched_build_is_split_checked_and_edited(tmp_path, monkeypatch, compiler):
    folder = kit.hosted(tmp_path / "source", compiler)
    corpus, workers = kit.watch(folder, monkeypatch), api.Workers(1)
    parts = api.split(corpus.path, tmp_path / "parts", validation_fraction=0.3, test_fraction=0)
    names = [module.name for path in parts.values() for module in open_corpus(path).modules]
    assert sorted(names) == ["main.c", "one.c", "two.c"]
    assert api.check(parts["train"], workers=workers) > 0

    edit = ["FlagEdits.add = ['-fno-omit-frame-pointer']"]
    sizes = api.evaluate(corpus.path, "builtin", gin=edit, workers=workers).sizes
    kit.shell(folder, "make -B CFLAGS='-Os -fno-omit-frame-pointer'")
    assert sizes.default_linked_size == kit.size(folder / "app")


@pytest.mark.thorough
def test_clang_can_have_its_options_searched_too(tmp_path, monkeypatch):
    corpus = kit.watch(kit.hosted(tmp_path / "source", "clang-22"), monkeypatch)
    settings = {"optimizer": "search", "gin": ["Search.rounds=1"], "workers": api.Workers(1)}
    best = api.train(corpus.path, tmp_path / "run", **settings)
    policy = Policy.load(tmp_path / "run/latest_policy")
    assert policy.config.options and not (policy.has_network or policy.config.units)
    assert best.linked_reduction > 0
