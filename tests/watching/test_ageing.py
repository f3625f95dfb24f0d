"""A policy over time: on a build that already has it, after edits, and for several programs."""

import json

import pytest

from mlcompopt import api
from mlcompopt.corpus import open_corpus
from mlcompopt.toolchains.policy import Policy
from tests.support import mlcompopt
from tests.watching import kit
from tests.watching.test_shrink import BUILD, shrink


@pytest.mark.parametrize(
    ("form", "line"),
    [("make", "include size/mlcompopt.mk"), ("flags", "CFLAGS += @size/compile.flags")],
)
@pytest.mark.thorough(after=1)
def test_every_command_sees_through_the_policy_that_a_build_has(tmp_path, monkeypatch, form, line):
    folder = kit.firmware(tmp_path / "source", is_startup_plain=True)
    corpus, plain = kit.watch(folder, monkeypatch, "app.bin"), kit.size(folder / "app.elf")
    policy = kit.gcc_policy(corpus, is_verified=True)
    api.export(policy, folder / "size", format=form)
    with (folder / "Makefile").open("a") as file:
        file.write(f"{line}\n")

    again = kit.watch(folder, monkeypatch, "app.bin")
    sizes = api.evaluate(again.path, policy, workers=api.Workers(1)).sizes
    assert (
        sizes.default_linked_size
        == plain
        > sizes.policy_linked_size
        == kit.size(folder / "app.elf")
    )
    shrink(folder, "--program=app.bin", "--gin_bindings=WarmStart.builtin=False", rounds=0)
    assert "-fno-move-loop-invariants" in Policy.load(folder / "run/best_policy").config.options


def test_evaluate_says_how_it_has_aged_and_tuning_again_drops_what_is_dead(tmp_path, monkeypatch):
    folder = kit.firmware(tmp_path / "source", is_startup_plain=True)
    passes = dict.fromkeys(("one1", "two1"), ("rtl-loop2_invariant",))
    policy = kit.gcc_policy(
        kit.watch(folder, monkeypatch, "app.bin"), (), True, function_options=passes
    )
    (then,) = Policy.load(policy).config.verification.programs.values()
    kit.shell(folder, "sed -i s/two1/renamed/ two.c main.c")

    corpus = kit.watch(folder, monkeypatch, "app.bin")
    flags = f"--data_path={corpus.path}", f"--policy_path={policy}", "--output_path=aged.md"
    mlcompopt("evaluate", *flags, "--num_workers=1", cwd=folder)
    text = (folder / "aged.md").read_text()
    assert f"{then.default_size - then.size:,}" in text and "two1" in text and "| --" in text

    said = shrink(folder, "--program=app.bin", f"--policy_path={policy}", rounds=0)
    assert Policy.load(folder / "run/best_policy").config.function_options.keys() == {"one1"}
    ((what, saved, _),) = json.loads((folder / "run/run.json").read_text())["choices"]
    assert what == "rtl-loop2_invariant left out of one1" and what in said
    assert 0 < saved < then.default_size - then.size


def test_several_images_are_each_checked_and_none_grows(tmp_path):
    folder = kit.hosted(tmp_path)
    (folder / "boot.c").write_text(
        (folder / "main.c").read_text().replace("note(two", "note(one").replace("7", "5")
    )
    with (folder / "Makefile").open("a") as file:
        file.write(".DEFAULT_GOAL = all\nall: app boot\nboot: boot.o one.o\n\t$(CC) $^ -o $@\n")
    (folder / "check.sh").write_text('basename "$1" >> checked\n')
    said = shrink(
        folder, "--program=app", "--program=boot", "--check_command=sh check.sh {program}"
    )
    assert {*(folder / "checked").read_text().split()} == {"app", "boot"}
    kit.run_under("run/best_policy", folder, "make")
    for name, each in Policy.load(folder / "run/best_policy").config.verification.programs.items():
        assert kit.size(folder / name) == each.size < each.default_size
        assert f"gives {each.size:,} bytes for {name}" in said


def test_a_rung_that_cant_be_tried_is_named(tmp_path):
    folder = kit.firmware(tmp_path)
    makefile = (folder / "Makefile").read_text()
    link = "$(CC) $(CFLAGS) -nostdlib -Tboard.ld -Wl,--gc-sections"
    (folder / "Makefile").write_text(makefile.replace(link, "arm-none-eabi-ld -Tboard.ld"))
    assert "the build calls ld itself" in shrink(folder, "--program=app.bin", rounds=0)


def test_a_larger_win_of_the_ladder_comes_first(tmp_path):
    folder = kit.hosted(tmp_path)
    flags = "--root_dir=run", "--program=app", "--gin_bindings=Search.rounds=0"
    said = " ".join(mlcompopt("shrink", *BUILD, *flags, cwd=folder).stdout.split())
    assert said.index("--rungs=") < said.index("Text and data in bytes")
    assert open_corpus(folder / "run/corpus").program_name == "app"
