"""An episode counts each function as the program's own link does."""

import subprocess

import pytest

from mlcompopt.measure.trial import Trial
from mlcompopt.measure.worker import Exploration
from mlcompopt.measure.worker.episodes import key_of
from mlcompopt.toolchains.functions import functions_of, places_of, weigh
from tests import programs, projects
from tests.measuring import measuring

_TWINS = """
void sink(int);
#define BODY { sink(x); sink(x + 1); sink(x * 3); }
__attribute__((noinline)) void left(int x) BODY
__attribute__((noinline)) void right(int x) BODY
void unused(int x) { sink(-x); }
__attribute__((noinline)) void sink(int x) { __asm__ volatile("" :: "r"(x)); }
void _start(void) { left(1); right(2); }
"""


def linked(wheel, folder, source, target, *link_flags):
    (folder / "a.c").write_text(source)
    flags = ["-target", target, "-Oz", "-ffunction-sections", "-c", "a.c"]
    flags += ["-fno-asynchronous-unwind-tables", *["-mno-outline"] * ("riscv" in target)]
    subprocess.run([*wheel.driver, *flags], cwd=folder, check=True)
    subprocess.run([*wheel.linker, "a.o", "--gc-sections", *link_flags], cwd=folder, check=True)
    functions = functions_of((folder / "a.o").read_bytes())
    return functions, weigh([functions], places_of((folder / "a.out").read_bytes()))


def test_dropped_functions_count_nothing_and_folded_ones_once(wheel, tmp_path):
    functions, weights = linked(wheel, tmp_path, _TWINS, "x86_64-none-elf", "--icf=all")
    assert functions.keys() - weights.keys() == {"unused"}
    assert {name: w.copies for name, w in weights.items() if w.copies > 1} == {
        "left": 2,
        "right": 2,
    }
    assert sum(w.size / w.copies for w in weights.values()) == pytest.approx(
        projects.size(tmp_path / "a.out"), abs=len(weights) * 3
    )
    assert functions["left"].references == {"sink": 3}


def test_calls_count_at_the_length_that_risc_v_relaxes_them_to(wheel, tmp_path):
    functions, weights = linked(wheel, tmp_path, _TWINS, "riscv32-none-elf")
    assert functions["left"].size - weights["left"].size == 3 * (8 - 2)


def test_the_outliners_functions_are_charged_to_their_users(wheel, tmp_path):
    same = "sink(x * 77 + 12345); sink(x ^ 54321); sink(x - 9999);"
    users = "".join(f"void user{n}(int x) {{ sink({n}); {same} sink({n}); }}\n" for n in range(4))
    functions, _ = linked(wheel, tmp_path, _TWINS + users, "aarch64-none-elf")
    data = (tmp_path / "a.o").read_bytes()
    assert b"OUTLINED_FUNCTION" in data and not any("OUTLINED" in name for name in functions)
    assert sum(f.size for f in functions.values()) == projects.size(tmp_path / "a.o")
    assert all(functions[f"user{n}"].size > functions[f"user{n}"].length for n in range(4))


@pytest.mark.parametrize("kind", projects.KINDS)
def test_an_episode_has_the_functions_that_the_link_keeps(built, clang22, tmp_path, kind):
    corpus, policy = built(kind).corpus, projects.network_policy(kind, 5)
    (unit,) = [module for module in corpus.modules if module.name == "lib/unit3.cpp"]
    modules = [unit] if kind == "plain" else None
    with measuring(corpus, clang22, tmp_path) as measure:
        (traced,) = measure(
            [Trial(corpus.path, policy, modules=modules, trace=Exploration(1, 0.9, 0.1))]
        )
    episode = traced.episode
    assert episode.flipped.any() and episode.sites.all()

    names = functions_of((built("plain").folder / "lib/unit3.cpp.o").read_bytes())
    unused = {key_of(name) for name in names if "f3_3" in name}
    assert "f3_3" in programs.source(3) and unused
    assert episode.functions and not unused & episode.functions.keys()


@pytest.mark.parametrize("kind", ["thin", "full"])
def test_a_traced_link_has_the_compile_options_that_validation_applies(
    built, clang22, tmp_path, kind
):
    corpus = built(kind).corpus
    choices = (), ("-inline-threshold=1000",)
    policies = [projects.network_policy(kind, 5, prelink_options=each) for each in choices]
    with measuring(corpus, clang22, tmp_path) as measure:
        traced = measure([Trial(corpus.path, each, trace=Exploration()) for each in policies])
        scored = measure([Trial(corpus.path, each) for each in policies])
    without, with_them = (each.episode.size for each in traced)
    assert without != with_them and [without, with_them] == [each.build.size for each in scored]
