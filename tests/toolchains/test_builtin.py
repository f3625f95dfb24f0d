"""The policies that ship: in builds, in exports, and as the start of a run."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from mlcompopt import api
from mlcompopt.base.errors import UserError
from mlcompopt.deploy.choosing import BuildCommand, Chooser
from mlcompopt.deploy.exporting import FORMATS
from mlcompopt.measure.trial import Trial
from mlcompopt.measure.worker import Exploration
from mlcompopt.toolchains import builtin
from mlcompopt.toolchains.configuration import Kind
from mlcompopt.toolchains.llvm.catalogue import options_for
from mlcompopt.toolchains.llvm.versions import adapted
from mlcompopt.toolchains.policy import Policy, builtin_with_network
from tests.deploy.helpers import LAUNCHER, run
from tests.deploy.test_programs import copy_of, foretold
from tests.measuring import measuring
from tests.optimizers.gradient.runs import lines, train
from tests.optimizers.search.test_shrink import search
from tests.programs import sparse_switches
from tests.projects import KINDS, network_policy, size
from tests.support import mlcompopt, require

_TRIPLES = {"x86-64": "x86_64-pc-linux-gnu", "bare-metal": "thumbv7em-none-eabi", "other": ""}
_VIRTUAL = """
struct A { virtual int f() { return 0; } };
struct B : A { int f() override { return 7; } };
B b;
A *volatile a = &b;
int main() { return a->f(); }
"""


def test_they_are_small_and_hold_only_safe_options_that_clang_19_has():
    assert sum(f.stat().st_size for f in Path(builtin.__file__).parent.glob("*.json")) < 1_000_000
    for kind, target in itertools.product(KINDS, builtin.TARGETS):
        config = Policy.load(f"builtin:{kind}:{target}").config
        assert config == Policy.load("builtin", kind, _TRIPLES[target]).config
        assert config.build == kind and config.options
        assert {*config.options} <= {*options_for(_TRIPLES[target])}
        assert adapted(config, "clang version 22", [require("clang-19")])[0] == config


@pytest.mark.parametrize(
    ("words", "target"),
    [
        (["clang-22", "--target=x86_64-linux-gnu"], "x86-64"),
        (["clang-22", "--target=x86_64-linux-gnu", "-m32"], "other"),
        (["clang-22", "--target=x86_64-elf"], "bare-metal"),
        (["clang-19", "-target", "aarch64-linux-gnu"], "other"),
        (["clang-22", "--target=arm-linux-gnueabihf"], "other"),
        (["clang-22", "--target=x86_64-linux-gnu", "--target=riscv32-unknown-elf"], "bare-metal"),
        (["clang-22", "@flags"], "bare-metal"),
        (["clang-22", "--config=./flags"], "bare-metal"),
        (["clang-22", "--config", "./flags"], "bare-metal"),
        (["./arm-none-eabi-clang"], "bare-metal"),
        (["clang-22", "--target=riscv32-esp-elf"], "bare-metal"),
        (["clang-22", "--target=riscv64-zephyr-elf"], "bare-metal"),
        (["clang-19", "--target=thumbv7em-st-none-eabi"], "bare-metal"),
        (["clang-22", "--target=arm-rtems-eabi"], "bare-metal"),
        (["clang-22", "--target=armv7-unknown-netbsd-eabihf"], "other"),
        (["clang-22", "--target=x86_64-unknown-freebsd14"], "x86-64"),
        (["clang-22", "-cc1", "-triple", "thumbv7em-unknown-none-eabihf"], "bare-metal"),
        (["ld.lld-22"], "other"),
    ],
)
def test_a_commands_target_is_found_however_it_is_named(tmp_path, monkeypatch, words, target):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flags").write_text("--target=armv7m-none-eabi")
    (tmp_path / "arm-none-eabi-clang").symlink_to(shutil.which(require("clang-22")))
    chosen = Chooser("builtin", print).file_for(BuildCommand.of([*words, "-c", "a.c"], "."))
    assert chosen == builtin.file_of(Kind.NO_LTO, target)


def test_ccache_is_looked_past(tmp_path, monkeypatch):
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "cache"))
    # Only the policy for x86-64 makes no jump table of so few cases.
    cases = "".join(
        f"case {n}: g({n * n}); h(); break;" if n % 2 else f"case {n}: h(); g({n}); break;"
        for n in range(8)
    )
    (tmp_path / "a.c").write_text(
        f"void g(int), h(void); void f(int x) {{ switch (x) {{ {cases} }} }}"
    )
    clang = [require("clang-22"), "--target=x86_64-linux-gnu", "-Oz", "-c", "a.c"]
    made = []
    for cache, name in (([require("ccache")], "builtin"), ([], "builtin:x86-64")):
        run(LAUNCHER, *cache, *clang, cwd=tmp_path, policy=name)
        made.append((tmp_path / "a.o").read_bytes())
    run(LAUNCHER, *clang, cwd=tmp_path, policy="builtin:other")
    assert made[0] == made[1] != (tmp_path / "a.o").read_bytes()


@pytest.mark.parametrize(
    ("kind", "firmware", "clang"),
    [
        *((kind, False, "clang-22") for kind in KINDS),
        ("plain", True, "clang-19"),
        ("full", False, "clang-19"),
    ],
)
@pytest.mark.thorough(after=1)
def test_the_launcher_picks_the_one_for_the_build(built, tmp_path, kind, firmware, clang):
    project = built(kind, firmware, clang, sparse_switches())
    again = copy_of(project, tmp_path)
    assert "mlcompopt" not in again.build("builtin")
    shipped = Policy.load("builtin", kind, project.corpus.triple)
    assert (builtin.target_of(project.corpus.triple) == "bare-metal") == firmware
    assert size(again.app) == foretold(project, shipped) < size(project.app)
    assert again.result() == project.result()


def test_evaluate_picks_it_too(built, tmp_path):
    project, output = built("full", False, "clang-22", sparse_switches()), tmp_path / "a.json"
    flags = f"--data_path={project.corpus.path}", f"--output_path={output}"
    done = mlcompopt("evaluate", "--policy_path=builtin", "--strict", "--num_workers=1", *flags)
    assert "warning" not in done.stderr
    expected = foretold(project, Policy.load("builtin:full:x86-64"))
    assert json.loads(output.read_text())["policy_linked_size"] == expected < size(project.app)


@pytest.mark.parametrize("kind", ["plain", "full"])
def test_its_networks_shrink_code_that_they_never_saw(built, kind):
    project = built(kind)
    assert foretold(project, builtin_with_network(kind, "other")) < size(project.app)


@pytest.mark.parametrize("kind", ["thin", "full"])
def test_a_links_network_is_for_training_and_models_and_not_for_builds(clang22, tmp_path, kind):
    options = Policy.load(name := f"builtin:{kind}:x86-64")
    start = clang22.builtin(Kind(kind), _TRIPLES["x86-64"])
    assert start.layers and not options.layers
    assert start.without_network().config == options.config
    assert (api.export(name, tmp_path, format="plugin") / "InlinerSizeModel.h").exists()


@pytest.mark.parametrize(
    ("flags", "in_link"),
    [(["-fwhole-program-vtables"], False), (["-fsanitize=cfi-vcall"], True)],
)
def test_its_network_steps_aside_where_a_link_needs_llds_own_passes(tmp_path, flags, in_link):
    builtin_with_network("full", "other").save(tmp_path / "policy")
    (tmp_path / "a.cpp").write_text(_VIRTUAL)
    clang = [LAUNCHER, require("clang++-22"), "-Oz", "-flto", "-fvisibility=hidden"]
    flags = [*flags, "-fno-sanitize-ignorelist"]
    run(*clang, *flags, "-c", "a.cpp", cwd=tmp_path, policy="policy")
    done = run(*clang, *flags * in_link, "-fuse-ld=lld", "a.o", cwd=tmp_path, policy="policy")
    assert "need lld's own passes" in done.stderr
    assert run("./a.out", cwd=tmp_path, check=False).returncode == 7


def test_a_users_own_policy_of_that_name_comes_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "builtin").mkdir()  # A folder of sources is no policy.
    assert Policy.load("builtin").config.options
    network_policy("thin").save(tmp_path / "builtin")
    assert Policy.load("builtin").config.build == "thin"


@pytest.mark.parametrize("name", ["builtin:", "builtin:fat", "builtin:thin:full", "builtin:arm"])
def test_a_wrong_name_gets_the_right_ones(name):
    with pytest.raises(UserError, match=r"no_lto, thin, full.*x86-64, bare-metal, other"):
        Policy.load(name)


@pytest.mark.parametrize("form", FORMATS)
def test_every_export_takes_it(tmp_path, form):
    flags = "--policy_path=builtin", f"--format={form}", f"--output_dir={tmp_path}"
    assert "builtin policy for a build with no LTO" in mlcompopt("export", *flags).stdout
    name = {"saved_model": "saved_model.pb", "tflite": "model.tflite"}
    name |= {"cmake": "mlcompopt.cmake", "make": "mlcompopt.mk"}
    content = (tmp_path / name.get(form, "compile.flags")).read_bytes()
    assert (b"-disable-machine-licm" in content) == (form not in ("saved_model", "tflite"))


def test_train_starts_from_it_and_resumes_with_its_options(built, clang22, tmp_path):
    corpus = built("plain").corpus
    shipped = Policy.load("builtin", "plain", corpus.triple)
    settings = {"bindings": ["WarmStart.builtin=True", "WarmStart.thresholds=[]"]}
    done = train(tmp_path, corpus.path, "--clang_path=clang-22", rounds=0, **settings)
    assert "Starting from the builtin policy" in done.stderr
    first = Policy.load(tmp_path / "latest_policy")
    with measuring(corpus, clang22, tmp_path) as measure:
        trial = Trial(corpus.path, modules=corpus.modules[:1], trace=Exploration())
        asked = measure([trial])[0].decisions
    logits = (each.logits(asked.observations, asked.features) for each in (first, shipped))
    np.testing.assert_allclose(*logits, rtol=1e-4, atol=1e-3)
    assert lines(tmp_path / "validation.jsonl")[-1]["linked_reduction"] > 0

    train(tmp_path, corpus.path, "--clang_path=clang-22", rounds=1, **settings)
    later = Policy.load(tmp_path / "latest_policy")
    assert later.step == 1 and later.config == first.config == shipped.config


@pytest.mark.thorough
def test_a_start_that_has_no_network_leaves_room_for_one(built, clang22, tmp_path):
    shipped = Policy.load("builtin:full:bare-metal")
    corpus = built("full", True, "clang-22", sparse_switches()).corpus
    assert not shipped.layers and not shipped.config.pipeline
    bindings = ["WarmStart.builtin=True", "WarmStart.thresholds=[]"]
    train(tmp_path, corpus.path, "--clang_path=clang-22", rounds=1, bindings=bindings)
    trained = Policy.load(tmp_path / "latest_policy")
    assert trained.config == shipped.config._replace(pipeline="default<Oz>")
    assert lines(tmp_path / "training.jsonl")[-1]["flips"] > 0


def test_shrink_starts_from_it(built, clang22, tmp_path):
    corpus = built("full", False, "clang-22", sparse_switches()).corpus
    policy, best = search(tmp_path, corpus, clang22, 0, ["options"], builtin=True)
    assert set() < {*policy.config.options} <= {*Policy.load("builtin:full:x86-64").config.options}
    levers = json.loads((tmp_path / "run.json").read_text())["levers"]
    assert levers[0][0] == "the builtin policy"
    assert (
        sum(gain for _, gain, _ in levers)
        == best["default_linked_size"] - best["policy_linked_size"]
        > 0
    )
