"""What the first release exported and wrote must still work."""

import ast
import importlib
import inspect
import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import gin
import pytest

from mlcompopt.base import config
from mlcompopt.optimizers.gradient.settings import Collection, Learning, WarmStart
from mlcompopt.toolchains.policy import Policy
from tests.optimizers.gradient.runs import lines, train, train_arguments
from tests.projects import network_policy
from tests.support import MLCOMPOPT

RELEASE = "4d3d4be"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A folder with the release's sources."""
    archive = ["git", "archive", RELEASE, "mlcompopt", "gin_configs"]
    try:
        content = subprocess.check_output(archive, cwd=Path(__file__).parents[1])
    except (OSError, subprocess.CalledProcessError):
        reason = f"git's history doesn't reach {RELEASE}; try `git fetch --unshallow`"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(content)) as sources:
        for member in filter(tarfile.TarInfo.isfile, sources):
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(sources.extractfile(member).read())
    return folder


def exports(release):
    """Each exported name, with its module and the syntax trees of that module's part."""
    yield "mlcompopt.policy", "Policy", [ast.parse((release / "mlcompopt/policy.py").read_text())]
    for path in sorted(release.rglob("*.py")):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                module = ".".join(path.relative_to(release).with_suffix("").parts)
                files = path.parent.rglob("*.py") if path.stem == "__init__" else [path]
                trees = [ast.parse(file.read_text()) for file in files]
                for name in ast.literal_eval(node.value):
                    yield module.removesuffix(".__init__"), name, trees


def parameters(name, trees):
    """The positional and keyword parameters of the one function or `__init__` of that name."""
    found = [node for tree in trees for node in tree.body if getattr(node, "name", "") == name]
    if len(found) == 1 and isinstance(found[0], ast.ClassDef):
        found = [node for node in found[0].body if getattr(node, "name", "") == "__init__"]
    if len(found) != 1:
        return None
    arguments = found[0].args
    positional = [each.arg for each in arguments.args if each.arg != "self"]
    return positional, [each.arg for each in arguments.kwonlyargs]


def test_every_exported_name_imports_and_takes_its_arguments(release):
    names = list(exports(release))
    assert {"train", "LocalWorkerPool", "find_toolchain"} < {name for _, name, _ in names}
    for module, name, trees in names:
        exported = getattr(importlib.import_module(module), name)
        if taken := parameters(name, trees):
            positional, keywords = taken
            signature = inspect.signature(exported)
            assert list(signature.parameters)[: len(positional)] == positional, name
            signature.bind(*positional, **dict.fromkeys(keywords))


def test_the_release_refuses_a_newer_policy(release, tmp_path):
    network_policy("plain").save(tmp_path)
    launcher = "from mlcompopt.deploy.launcher import main; exit(main())"
    argv = [sys.executable, "-c", launcher, "wheel", "-c", "unit.c"]
    env = os.environ | {"MLCOMPOPT_POLICY": str(tmp_path)}
    done = subprocess.run(argv, cwd=release, env=env, capture_output=True, text=True)
    assert done.returncode == 1 and "has format version 2" in done.stderr


def test_a_run_folder_of_the_release_resumes(release, train_corpus, held_out_corpus, tmp_path):
    flags = f"--validation_data_path={held_out_corpus}", "--num_workers=1"
    path = os.pathsep.join(filter(None, [str(release), os.environ.get("PYTHONPATH")]))
    old = [*MLCOMPOPT, *train_arguments(tmp_path, train_corpus, *flags, rounds=1)]
    subprocess.run(old, cwd=release, env=os.environ | {"PYTHONPATH": path}, check=True)
    assert "validated" not in json.loads((tmp_path / "run.json").read_text()), "not the release"
    rounds, reports = lines(tmp_path / "training.jsonl"), lines(tmp_path / "validation.jsonl")
    best = [line for line in reports if line["best"]][-1]
    assert Policy.load(tmp_path / "best_policy").step == best["step"]

    said = train(tmp_path, train_corpus, *flags, rounds=2).stderr
    assert "Resuming after round 1" in said and "warning" not in said, said
    *kept, added = lines(tmp_path / "training.jsonl")
    assert kept == rounds and added["step"] == 2
    now = lines(tmp_path / "validation.jsonl")
    assert now[: len(reports)] == reports and now[-1]["step"] == 2
    new_best = [line for line in now if line["best"]][-1]
    assert new_best["policy_linked_size"] <= best["policy_linked_size"]
    assert Policy.load(tmp_path / "best_policy").step == new_best["step"]


def test_the_releases_bindings_still_parse(release):
    importlib.import_module("mlcompopt.api")  # Gin knows only the settings that are imported.
    try:
        config.load([release / "gin_configs/defaults.gin"])
        assert (Learning().max_advantage, Collection().samples_per_module) == (60, 5)
        assert WarmStart().builtin
    finally:
        gin.clear_config()
