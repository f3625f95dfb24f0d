import dataclasses
import itertools
import json
import os
import shlex
import sys

import numpy as np
import pytest

from mlcompopt.deploy.inference import bind
from mlcompopt.toolchains import invocation
from mlcompopt.toolchains.llvm.channel import Header
from mlcompopt.toolchains.llvm.inliner import greedy
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.policy_file import read_policy
from tests import programs, support
from tests.deploy.helpers import LAUNCHER, compiler_of, needing, reference, run

COMPILE = ("-Oz", "-c", "unit.cpp")


def test_gives_the_object_that_validation_does(toolchain, policy, policy_path, work):
    expected, _ = reference(toolchain, policy, work, *COMPILE)
    run(*toolchain.driver, *COMPILE, "-o", "plain.o", cwd=work)
    assert expected != (work / "plain.o").read_bytes()
    (work / "args").write_text("-Oz '-c' @more")
    (work / "more").write_text("unit.cpp -Werror")
    for arguments in (COMPILE, ("@args",), ("-fno-integrated-cc1", "-Oz", "-c", "--", "unit.cpp")):
        done = run(LAUNCHER, compiler_of(toolchain), *arguments, cwd=work, policy=policy_path)
        assert (done.stdout, done.stderr) == ("", "")
        assert (work / "unit.o").read_bytes() == expected
        (work / "unit.o").unlink()
    run(LAUNCHER, compiler_of(toolchain), *COMPILE, cwd=work, policy="none")
    assert (work / "unit.o").read_bytes() == (work / "plain.o").read_bytes()


def test_takes_several_sources_and_assembly_at_once(toolchain, policy, policy_path, work):
    (work / "other.cpp").write_text(programs.source(2))
    (work / "empty.s").write_text("")
    arguments = ["-Werror", "-Oz", "-c", "unit.cpp", "empty.s", "other.cpp"]
    run(LAUNCHER, compiler_of(toolchain), *arguments, cwd=work, policy=policy_path)
    for name in ("unit", "other"):
        expected, _ = reference(toolchain, policy, work, "-Oz", "-c", f"{name}.cpp")
        assert (work / f"{name}.o").read_bytes() == expected


@pytest.mark.parametrize("extra", [["-O0"], ["-Oz", "-fembed-bitcode"], ["-Oz", "-flto=thin"]])
def test_compiles_in_other_modes(toolchain, policy_path, work, extra):
    argv = [LAUNCHER, compiler_of(toolchain), "-Werror", "-c", "unit.cpp", *extra]
    said = run(*argv, cwd=work, policy=policy_path).stderr
    assert "format 1 wasn't made for LTO" in said if "-flto=thin" in extra else said == ""
    assert (work / "unit.o").stat().st_size


def test_advises_a_distributed_thinlto_back_end(wheel, policy, policy_path, work):
    run(*wheel.driver, *COMPILE, "-fPIC", "-flto=thin", cwd=work)
    run(*wheel.linker, "-shared", "--thinlto-index-only", "unit.o", cwd=work)
    arguments = ["-Oz", "-c", "-x", "ir", "unit.o", "-fthinlto-index=unit.o.thinlto.bc"]
    expected, asked = reference(wheel, policy, work, *arguments)
    run(LAUNCHER, "wheel", *arguments, "-o", "out.o", cwd=work, policy=policy_path)
    assert len(asked)
    assert (work / "out.o").read_bytes() == expected


@pytest.mark.parametrize(
    ("inputs", "is_c"),
    [
        (["unit1.c"], True),
        (["-x", "ir", "unit1.bc"], True),
        (["-x", "c", "unit1.cpp"], True),
        (["-x", "c++", "unit1.c"], False),
        (["--driver-mode=g++", "unit1.c"], False),
    ],
)
@pytest.mark.parametrize("skips_c", [False, True])
def test_leaves_c_to_clang_if_the_policy_says_so(wheel, tmp_path, inputs, is_c, skips_c):
    folder = programs.make_corpus(tmp_path / "corpus", wheel, [], c_seeds=[1])
    (folder / "unit1.cpp").write_text(programs.c_source(1))
    eager = dataclasses.replace(programs.cost_policy(500), skips_c=skips_c)
    eager.save(tmp_path / "policy")
    arguments = ["-Oz", "-c", *inputs]
    steered, _ = reference(wheel, eager, folder, *arguments)
    run(*wheel.driver, *arguments, "-o", "plain.o", cwd=folder)
    run(LAUNCHER, "wheel", *arguments, "-o", "ours.o", cwd=folder, policy=tmp_path / "policy")
    plain = (folder / "plain.o").read_bytes()
    assert plain != steered
    assert (folder / "ours.o").read_bytes() == (plain if skips_c and is_c else steered)


def test_passes_on_input_output_descriptors_and_status(wheel, policy_path, work):
    piped = ["-Oz", "-S", "-x", "c", "-", "-o", "-"]
    for source, status in (("int f(void) { 1; return 2; }", 0), ("int f( {", 1)):
        plain = run(*wheel.driver, *piped, cwd=work, input=source, check=False)
        ours = run(
            LAUNCHER, "wheel", *piped, cwd=work, policy=policy_path, input=source, check=False
        )
        assert (ours.returncode, ours.stdout, ours.stderr) == (status, plain.stdout, plain.stderr)
        assert ours.stderr
    with (work / "unit.cpp").open() as file:
        argv = [LAUNCHER, "wheel", "-Oz", "-c", "-xc++", f"/dev/fd/{file.fileno()}", "-o", "fd.o"]
        run(*argv, cwd=work, policy=policy_path, pass_fds=[file.fileno()])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("-c a.c", "a.c"),
        ("-O2 a.CPP b.o -o app", "a.CPP"),
        ("-MD -MF a.d -S -x c++ a.inc", "a.inc"),
        ("-c -Xclang -E -Xlinker -M a.c", "a.c"),
        ("-c a.o -fthinlto-index=a.thinlto.bc", "a.o"),
        ("@unreadable", "@unreadable"),
        ("-x c -target arm-none-eabi -c a.c b.c", "a.c b.c"),
        ("a.o b.a -o app.c", ""),
        ("-flto=thin a.o -Wl,--gc-sections", ""),
        ("-E a.c", ""),
        ("a.c -MM", ""),
        ("-fsyntax-only a.c", ""),
        ("-### -c a.c", ""),
        ("-c a.S", ""),
        ("-x assembler-with-cpp -c a.c", ""),
        ("--version", ""),
        ("-print-search-dirs", ""),
        ("", ""),
    ],
)
def test_knows_a_compile(arguments, expected):
    assert invocation.read(["clang", *shlex.split(arguments)]).sources == tuple(expected.split())


def test_reads_response_files_that_name_themselves(tmp_path):
    loop = tmp_path / "loop"
    loop.write_text(f"@{loop} " * 10)
    assert invocation.read(["clang", f"@{loop}"]).sources


def test_leaves_links_and_preprocessing_alone(work):
    (work / "objects").write_text("a.o 'b c.o'")
    for arguments in (["@objects", "-o", "app"], ["-E", "a.c"]):
        done = run(LAUNCHER, "echo", "cc", *arguments, cwd=work)
        assert done.stdout == f"cc {' '.join(arguments)}\n"


def test_imports_nothing_heavy(policy_path, work):
    env = {"PYTHONPROFILEIMPORTTIME": "1"}
    done = run(LAUNCHER, "wheel", *COMPILE, cwd=work, policy=policy_path, env=env)
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "mlcompopt.toolchains.llvm.channel" in modules
    assert not modules & {"tensorflow", "gin", "absl", "numpy", "psutil", "dataclasses"}


def test_answers_as_numpy_does(wheel, policy, policy_path, recorded):
    header = Header({name: 8 * at for at, name in enumerate(wheel.features)}, 8 * len(recorded.T))
    decide = greedy(lambda offsets: bind(read_policy(policy_path / "policy.json")[0], offsets))(
        header
    )
    expected = (policy.logits(recorded, wheel.features) > 0).tolist()
    assert 0.3 < sum(expected) / len(expected) < 0.7
    assert [decide(row.tobytes()) for row in recorded] == expected


@pytest.mark.parametrize("hidden", [[], [1], [64, 32], [300, 2, 9]])
@pytest.mark.parametrize("scale", [0, 1e-3, 1, 1e6, 1e20])
def test_logits_match_for_any_shape_and_scale(tmp_path, hidden, scale):
    rng = np.random.default_rng(len(hidden))
    names = list("abcdefg")
    layers = [
        (rng.normal(0, scale, (inputs, outputs)), rng.normal(0, scale, outputs))
        for inputs, outputs in itertools.pairwise([4, *hidden, 1])
    ]
    policy = Policy(("f", "b", "c", "e"), tuple(layers))
    policy.save(tmp_path)
    rows = rng.choice([-(2**63), -15000, -1, 0, 0, 0, 1, 10, 2**63 - 1], (50, len(names)))
    offsets = {name: 4 + 8 * at for at, name in enumerate(names)}  # As if after a float.
    logit = bind(read_policy(tmp_path / "policy.json")[0], offsets)
    expected = policy.logits(rows, names)
    logits = [logit(bytes(4) + row.tobytes()) for row in rows]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-11 * abs(expected).max())


def test_names_the_key_of_a_wrong_edit(work):
    stored = json.loads(programs.cost_policy(9).to_bytes()) | {"step": None}
    (work / "policy.json").write_text(json.dumps(stored))
    done = run(LAUNCHER, "wheel", *COMPILE, cwd=work, policy=work, check=False)
    assert done.returncode == 1 and '"step" is None: expected `int`' in done.stderr


def test_names_a_missing_feature_and_leaves_nothing(toolchain, work):
    needing("future_feature").save(work / "policy")
    (work / "tmp").mkdir()
    argv = [LAUNCHER, compiler_of(toolchain), *COMPILE]
    done = run(*argv, cwd=work, policy="policy", check=False, env={"TMPDIR": work / "tmp"})
    assert done.returncode == 1
    assert "lacks: future_feature" in done.stderr
    assert "clang version 99" in done.stderr
    assert sorted(path.name for path in work.iterdir()) == ["policy", "tmp", "unit.cpp"]
    assert not os.listdir(work / "tmp")


@pytest.mark.parametrize(
    ("argv", "setting", "status", "message"),
    [
        ([], None, 2, "Usage:"),
        (["wheel", *COMPILE], None, 1, "MLCOMPOPT_POLICY is not set"),
        (["wheel", *COMPILE], "nowhere", 1, "absolute path"),
        (["wheel", *COMPILE], "unit.cpp", 1, "not valid JSON"),
        (["no-such-clang", *COMPILE], "good", 127, "no program 'no-such-clang'"),
        (["no-such-clang", "a.o"], "good", 127, "no program 'no-such-clang'"),
        (["./unit.cpp", *COMPILE], "good", 126, "Permission denied"),
        (["/bin/rustc", "-vV"], "good", 1, "rustc isn't supported"),
        (["./clang-14", *COMPILE], "good", 0, "needs clang 19 or later"),
        (["./sccache", "clang", *COMPILE], "good", 1, "Use ccache"),
    ],
)
def test_says_what_is_wrong(work, argv, setting, status, message):
    programs.cost_policy(30).save(work / "good")
    for name in ("sccache", "clang-14"):
        (work / name).write_text(f"#!{sys.executable}\nimport sys\nexit('-mllvm' in sys.argv)\n")
        (work / name).chmod(0o755)
    done = run(LAUNCHER, *argv, cwd=work, policy=setting, check=False)
    assert done.returncode == status
    assert message in done.stderr
    assert not (work / "unit.o").exists()


def test_refuses_gcc(policy_path, work):
    argv = [LAUNCHER, support.require("g++"), *COMPILE]
    assert "is GCC" in run(*argv, cwd=work, policy=policy_path, check=False).stderr
