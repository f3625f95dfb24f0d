"""What each release exported and wrote must still work."""

import ast
import functools
import importlib
import inspect
import io
import json
import os
import re
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

import gin
import pytest

from mlcompopt.base import config
from mlcompopt.optimizers.gradient.settings import Collection, Learning, WarmStart
from mlcompopt.toolchains.extra_flags import ExtraFlags
from mlcompopt.toolchains.policy import Policy
from tests.cli.test_flags import defaults_of
from tests.optimizers.gradient.runs import latest, lines, train, train_arguments
from tests.projects import network_policy
from tests.support import MLCOMPOPT, mlcompopt

FIRST, SECOND = RELEASES = "4d3d4be", "7de27d1"

# Prints the parameters and members of all that a release exports.
_SURFACE = """
import dataclasses, importlib, inspect, json, sys
def parameters(value):
    try:
        return [(p.name, p.kind.name) for p in inspect.signature(value).parameters.values()]
    except (TypeError, ValueError):
        return []
found = {}
for module, name in json.loads(sys.argv[1]):
    value = getattr(importlib.import_module(module), name)
    found[f"{module}:{name}"] = parameters(value) if type(value).__module__ != "typing" else []
    if inspect.isclass(value) and value.__module__.startswith("mlcompopt"):
        own = (member for member in vars(value) if not member.startswith("_"))
        found |= {f"{module}:{name}.{m}": parameters(getattr(value, m)) for m in own}
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Gives a folder with a release's sources."""

    @functools.cache
    def unpacked(commit):
        archive = ["git", "archive", commit, "mlcompopt", "gin_configs"]
        try:
            content = subprocess.check_output(archive, cwd=Path(__file__).parents[1])
        except (OSError, subprocess.CalledProcessError):
            reason = f"git's history doesn't reach {commit}; try `git fetch --unshallow`"
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
        folder = tmp_path_factory.mktemp("release")
        with tarfile.open(fileobj=io.BytesIO(content)) as sources:
            for member in filter(tarfile.TarInfo.isfile, sources):
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(sources.extractfile(member).read())
        return folder

    return unpacked


def run_in(folder, *argv, check=True, **variables):
    """Runs a command with the release in `folder` in place of this one, in its workers too."""
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path} | variables
    done = subprocess.run(list(map(str, argv)), cwd=folder, env=env, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stderr
    return done


def exports(folder):
    yield "mlcompopt.policy", "Policy"
    yield "mlcompopt.errors", "UserError"
    for path in sorted(folder.rglob("*.py")):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                module = ".".join(path.relative_to(folder).with_suffix("").parts)
                yield from (
                    (module.removesuffix(".__init__"), n) for n in ast.literal_eval(node.value)
                )


@pytest.mark.parametrize("commit", RELEASES)
def test_every_exported_name_imports_and_takes_its_arguments(release, commit):
    names = list(exports(release(commit)))
    assert {"train", "LocalWorkerPool", "find_toolchain"} < {name for _, name in names}
    surface = json.loads(
        run_in(release(commit), sys.executable, "-c", _SURFACE, json.dumps(names)).stdout
    )
    for place, taken in surface.items():
        module, path = place.split(":")
        value = functools.reduce(getattr, path.split("."), importlib.import_module(module))
        positional = [name for name, kind in taken if kind.startswith("POSITIONAL")]
        keywords = [name for name, kind in taken if kind == "KEYWORD_ONLY"]
        if positional or keywords:
            signature = inspect.signature(value)
            assert list(signature.parameters)[: len(positional)] == positional, place
            signature.bind(*positional, **dict.fromkeys(keywords))


def test_a_moved_module_works_however_it_is_imported():
    code = """
import mlcompopt.policy, pickle
from mlcompopt import validation
from mlcompopt.training import *
from mlcompopt.compilation import *
assert pickle.loads(b"cmlcompopt.policy\\nPolicy\\n.") is mlcompopt.policy.Policy
print(train.__name__, Run.__name__, Job.__name__, validation.evaluate.__name__)
"""
    assert subprocess.check_output([sys.executable, "-c", code]) == b"train Run Job evaluate\n"


@pytest.mark.parametrize("commit", RELEASES)
def test_every_command_keeps_its_flags(release, commit):
    listing = run_in(release(commit), *MLCOMPOPT, "--help").stdout
    commands = re.findall(r"(?m)^  (\w+) ", listing)
    assert "train" in commands
    for command in commands:
        said = run_in(release(commit), *MLCOMPOPT, command, "--help").stdout
        assert set() < set(re.findall(r"(?m)^  --(\w+)$", said)) <= defaults_of(command).keys()


@pytest.mark.parametrize(("commit", "max_advantage"), [(FIRST, 60), (SECOND, 200)])
def test_the_releases_bindings_still_parse(release, commit, max_advantage):
    try:
        config.load([release(commit) / "gin_configs/defaults.gin"])
        assert (Learning().max_advantage, Collection().samples_per_module) == (max_advantage, 5)
        assert WarmStart().builtin
    finally:
        gin.clear_config()


@pytest.mark.parametrize(
    ("commit", "choices"),
    [
        (FIRST, {}),
        (SECOND, {"priority": {"": (0.0,) * 7}}),
        (SECOND, {"function_options": {"main": ("cold",)}}),
        (SECOND, {"extra": ExtraFlags(link=("-Wl,-O2",))}),
    ],
)
def test_a_release_refuses_a_newer_policy(release, tmp_path, commit, choices):
    network_policy("plain", **choices).save(tmp_path)
    launcher = "from mlcompopt.deploy.launcher import main; exit(main())"
    argv = [sys.executable, "-c", launcher, "wheel", "-c", "unit.c"]
    done = run_in(release(commit), *argv, check=False, MLCOMPOPT_POLICY=str(tmp_path))
    assert done.returncode == 1 and "has format version" in done.stderr


def test_the_second_releases_builtin_policies_open_whole(release):
    for path in (release(SECOND) / "mlcompopt/builtin").glob("*.json"):
        assert Policy.load(path).to_bytes() == path.read_bytes()


@pytest.mark.parametrize("commit", RELEASES)
def test_a_training_run_resumes(release, commit, train_corpus, held_out_corpus, tmp_path):
    flags = f"--validation_data_path={held_out_corpus}", "--num_workers=1"
    run_in(release(commit), *MLCOMPOPT, *train_arguments(tmp_path, train_corpus, *flags, rounds=1))
    assert ("validated" in json.loads((tmp_path / "run.json").read_text())) == (commit == SECOND)
    rounds, reports = lines(tmp_path / "training.jsonl"), lines(tmp_path / "validation.jsonl")
    best = [line for line in reports if line["best"]][-1]
    assert Policy.load(tmp_path / "best_policy").step == best["step"]
    assert Policy.load(tmp_path / "latest_policy").to_bytes() == latest(tmp_path) or commit == FIRST

    said = train(tmp_path, train_corpus, *flags, rounds=2).stderr
    assert "Resuming after round 1" in said and "warning" not in said, said
    *kept, added = lines(tmp_path / "training.jsonl")
    assert kept == rounds and added["step"] == 2
    now = lines(tmp_path / "validation.jsonl")
    assert now[: len(reports)] == reports and now[-1]["step"] == 2
    new_best = [line for line in now if line["best"]][-1]
    assert new_best["policy_linked_size"] <= best["policy_linked_size"]
    assert Policy.load(tmp_path / "best_policy").step == new_best["step"]


def test_a_search_resumes_on_the_corpus_that_its_release_extracted(release, built, tmp_path):
    project = built("plain")
    flags = f"--root_dir={tmp_path}", "--nonetwork", "--gin_bindings=Search.rounds=3"
    flags += (f"--check_command={project.check_command()}", "--num_workers=1")
    build = f"--compile_commands={project.folder}", f"--link_command={shlex.join(project.link)}"
    run_in(release(SECOND), *MLCOMPOPT, "shrink", *build, *flags)
    before, rounds = (
        json.loads((tmp_path / "search.json").read_text()),
        lines(tmp_path / "training.jsonl"),
    )
    best = [line for line in lines(tmp_path / "validation.jsonl") if line["best"]][-1]
    assert f"{best['policy_linked_size']:,}" in mlcompopt("report", f"--root_dir={tmp_path}").stdout

    done = mlcompopt("shrink", f"--data_path={tmp_path / 'corpus'}", *flags)
    after = json.loads((tmp_path / "search.json").read_text())
    assert "warning" not in done.stderr
    assert [row[:3] for row in after["switches"]] == before["switches"]
    assert after["round"] > before["round"] and after["levers"].keys() >= before["levers"].keys()
    assert lines(tmp_path / "training.jsonl")[: len(rounds)] == rounds
    new_best = [line for line in lines(tmp_path / "validation.jsonl") if line["best"]][-1]
    assert (
        new_best["policy_linked_size"] <= best["policy_linked_size"] < best["default_linked_size"]
    )
