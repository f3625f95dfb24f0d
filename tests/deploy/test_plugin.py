import json
import subprocess

import numpy as np
import pytest

from mlcompopt.base.errors import UserError
from mlcompopt.deploy.exporting import export
from mlcompopt.toolchains.elf import object_size
from mlcompopt.toolchains.llvm.clang import find_toolchain
from tests import programs, support
from tests.deploy.helpers import LAUNCHER, needing, reference, run

# Feeds rows of features to the model class by name, as LLVM does.
_DRIVER = """
#include "InlinerSizeModel.h"
#include <cstdio>
int main(int count, char** names) {
  llvm::InlinerSizeModel model;
  int result = model.LookupResultIndex("fetch_inlining_decision");
  for (;;) {
    for (int i = 1; i < count; ++i) {
      std::int64_t unused;
      int index = model.LookupArgIndex(std::string("feed_") + names[i]);
      if (!std::fread(index < 0 ? &unused : model.arg_data(index), 8, 1, stdin)) {
        std::fputs(model.TrainedWith, stderr);
        return 0;
      }
    }
    model.Run();
    std::printf("%.17g %d\\n", model.logit(), int(*(std::int64_t*)model.result_data(result)));
  }
}
"""


@pytest.fixture(scope="module")
def exported(policy_path, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin") / "it's $a plugin"
    arguments = [f"--policy_path={policy_path}", f"--output_dir={folder}"]
    assert "build.sh" in support.mlcompopt("export", "--format=plugin", *arguments).stdout
    return folder


def _build(folder, clang, plugin):
    support.require(clang.replace("clang", "llvm-config"))
    done = run(folder / "build.sh", support.require(clang), plugin, cwd=plugin.parent)
    assert done.stderr == ""
    assert f"-fpass-plugin={plugin}" in done.stdout
    return f"-fpass-plugin={plugin}"


# One test for each compiler, since a plugin takes seconds to build.
@pytest.mark.parametrize("clang", ["clang-19", "clang-22"])
@pytest.mark.thorough(after=1)
def test_plugin_launcher_and_evaluate_agree(clang, exported, policy, policy_path, tmp_path):
    plugin = _build(exported, clang, tmp_path / "plugin.so")
    toolchain = find_toolchain(clang)
    corpus = programs.make_corpus(tmp_path / "corpus", toolchain, range(4), c_seeds=[4])
    sizes = []
    for source in [*corpus.glob("*.cpp"), "unit4.c"]:
        compile_ = ["-Oz", "-c", source]
        run(clang, plugin, *compile_, "-o", "plugin.o", cwd=corpus)
        run(LAUNCHER, clang, *compile_, "-o", "launcher.o", cwd=corpus, policy=policy_path)
        built = (corpus / "plugin.o").read_bytes()
        assert built == (corpus / "launcher.o").read_bytes()
        sizes.append(object_size(built))
    run(clang, *compile_, "-o", "plain.o", cwd=corpus)  # The policy leaves C alone.
    assert built == (corpus / "plain.o").read_bytes()
    assert built != reference(toolchain, policy, corpus, *compile_)[0]
    support.mlcompopt(
        "evaluate",
        *(f"--data_path={corpus}", f"--policy_path={policy_path}", f"--clang_path={clang}"),
        *(f"--output_path={tmp_path / 'score.json'}", "--num_workers=1"),
    )
    score = json.loads((tmp_path / "score.json").read_text())
    assert score["policy_size"] == sum(sizes) != score["default_size"]

    for flags in (
        ["-O0"],
        ["-Os"],
        ["-Oz", "-flto=thin"],
        ["-Oz", "-mllvm", "-ml-inliner-skip-policy=if-caller-not-cold"],
    ):
        run(clang, plugin, *flags, "-c", "unit0.cpp", cwd=corpus)
        expected, _ = reference(toolchain, policy, corpus, *flags, "-c", "unit0.cpp")
        assert (corpus / "unit0.o").read_bytes() == expected, flags

    if clang == "clang-22":
        _check_thinlto_link(corpus, tmp_path / "plugin.so")


def _check_thinlto_link(corpus, plugin):
    """In the linker, the plugin runs on many threads, and gives what it gives on one."""
    sources = [f"unit{seed}.cpp" for seed in range(4)]
    run("clang-22", "-Oz", "-fPIC", "-flto=thin", "-c", *sources, cwd=corpus)
    objects = [name.replace(".cpp", ".o") for name in sources]
    link = [support.require("ld.lld-22"), "-shared", *objects, "-o", "linked"]
    results = []
    for options in ([], ["--thinlto-jobs=1"], ["--thinlto-jobs=4"]):
        run(*link, *options, *([f"--load-pass-plugin={plugin}"] if options else []), cwd=corpus)
        results.append((corpus / "linked").read_bytes())
    assert results[0] != results[1] == results[2]


@pytest.mark.thorough
def test_a_missing_feature_fails_the_compile(work):
    export(needing("future_feature"), "plugin", work / "plugin")
    plugin = _build(work / "plugin", "clang-22", work / "plugin.so")
    done = run("clang-22", plugin, "-Oz", "-c", "unit.cpp", cwd=work, check=False)
    assert done.returncode == 1
    assert "lacks: future_feature" in done.stderr
    assert "clang version 99" in done.stderr
    assert not (work / "unit.o").exists()


def test_the_model_class_decides_as_numpy_does(exported, policy, wheel, recorded, tmp_path):
    (tmp_path / "driver.cpp").write_text(_DRIVER)
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-I", exported]
    run(support.require("g++"), *flags, "driver.cpp", "-o", "driver", cwd=tmp_path)
    done = subprocess.run(
        [tmp_path / "driver", *wheel.features], input=recorded.tobytes(), capture_output=True
    )
    logits, answers = np.loadtxt(done.stdout.splitlines()).T
    expected = policy.logits(recorded, wheel.features)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-12)
    np.testing.assert_array_equal(answers, expected > 0)
    assert done.stderr.decode() == policy.compiler


@pytest.mark.parametrize(
    ("clang", "env", "message"),
    [
        ("no-such-clang", {}, "no program 'no-such-clang'"),
        ("g++", {}, "is not clang"),
        ("clang-22", {"LLVM_CONFIG": "llvm-config-19"}, "apt install llvm-22-dev"),
    ],
)
def test_the_build_script_says_what_is_missing(exported, tmp_path, clang, env, message):
    if not clang.startswith("no-"):
        support.require(clang)
    done = run(exported / "build.sh", clang, "out.so", cwd=tmp_path, env=env, check=False)
    assert done.returncode == 1
    assert message in done.stderr


def test_an_export_replaces_only_its_own_files(tmp_path):
    (tmp_path / "notes").write_text("mine")
    export(needing("first_name"), "plugin", tmp_path)
    export(needing("second_name"), "plugin", tmp_path)
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["InlinerSizeModel.h", "build.sh", "notes", "plugin.cpp"]
    assert "second_name" in (tmp_path / "InlinerSizeModel.h").read_text()


def test_an_odd_feature_name_is_refused(tmp_path):
    with pytest.raises(UserError, match="no name of an LLVM feature"):
        export(needing('x"); evil("'), "plugin", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--output_dir=out"], "--policy_path is required"),
        (["--policy_path=policy"], "--output_dir is required"),
        (["--policy_path=nowhere", "--output_dir=out"], "no policy at nowhere"),
        (["--policy_path=policy", "--output_dir=out", "--format=onnx"], "plugin|saved_model"),
        (["--policy_path=policy", "--output_dir=policy/policy.json"], "File exists"),
    ],
)
def test_export_says_what_is_wrong(tmp_path, arguments, message):
    programs.cost_policy(30).save(tmp_path / "policy")
    done = support.mlcompopt("export", *arguments, cwd=tmp_path, check=False)
    assert done.returncode
    assert message in done.stderr
