"""What users stored with a release, and the flags that they gave it, must still work."""

import functools
import io
import json
import os
import re
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from mlcompopt import api
from mlcompopt.toolchains.configuration import Verification, VerifiedProgram
from mlcompopt.toolchains.extra_flags import ExtraFlags
from mlcompopt.toolchains.policy import Policy
from tests.cli.test_flags import defaults_of
from tests.optimizers.gradient.runs import latest, lines, train, train_arguments
from tests.projects import network_policy
from tests.support import MLCOMPOPT, mlcompopt
from tests.watching import kit

FIRST, SECOND, THIRD = RELEASES = "4d3d4be", "7de27d1", "80c62bb"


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


def test_every_command_keeps_its_flags(release, commit=THIRD):
    listing = run_in(release(commit), *MLCOMPOPT, "--help").stdout
    commands = re.findall(r"(?m)^  (\w+) ", listing)
    assert "train" in commands
    for command in commands:
        said = run_in(release(commit), *MLCOMPOPT, command, "--help").stdout
        assert set() < set(re.findall(r"(?m)^  --(\w+)$", said)) <= defaults_of(command).keys()


@pytest.mark.parametrize(
    ("commit", "choices"),
    [
        (FIRST, {}),
        (SECOND, {"priority": {"": (0.0,) * 7}}),
        (SECOND, {"extra": ExtraFlags(link=("-Wl,-O2",))}),
        (THIRD, {"verification": Verification({"app": VerifiedProgram(("app",))})}),
    ],
)
def test_a_release_refuses_a_newer_policy(release, tmp_path, commit, choices):
    network_policy("plain", **choices).save(tmp_path)
    launcher = "from mlcompopt.deploy.launcher import main; exit(main())"
    argv = [sys.executable, "-c", launcher, "wheel", "-c", "unit.c"]
    done = run_in(release(commit), *argv, check=False, MLCOMPOPT_POLICY=str(tmp_path))
    assert done.returncode == 1 and "has format version" in done.stderr


@pytest.mark.parametrize("commit", [SECOND, THIRD])
def test_a_releases_builtin_policies_open_whole(release, commit):
    paths = list(release(commit).glob("mlcompopt/**/builtin/*.json"))
    assert paths and all(Policy.load(path).to_bytes() == path.read_bytes() for path in paths)


@pytest.mark.parametrize("commit", [FIRST, THIRD])
def test_a_training_run_resumes(release, commit, train_corpus, held_out_corpus, tmp_path):
    flags = f"--validation_data_path={held_out_corpus}", "--num_workers=1"
    run_in(release(commit), *MLCOMPOPT, *train_arguments(tmp_path, train_corpus, *flags, rounds=1))
    assert ("validated" in json.loads((tmp_path / "run.json").read_text())) == (commit != FIRST)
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


def test_a_watched_corpus_and_its_policy_for_gcc_give_their_sizes(release, tmp_path):
    folder = kit.firmware(tmp_path / "source", is_startup_plain=True)
    build = f"--build_command=make -C {folder}", f"--clean_command=make -C {folder} clean"
    flags = f"--root_dir={tmp_path / 'run'}", "--gin_bindings=Search.rounds=3", "--num_workers=1"
    flags += "--gin_bindings=Search.switches=False", "--max_stack_growth=0"
    run_in(release(THIRD), *MLCOMPOPT, "shrink", *build, f"--program={folder}/app.bin", *flags)
    best = [line for line in lines(tmp_path / "run/validation.jsonl") if line["best"]][-1]
    policy = tmp_path / "run/best_policy"
    assert json.loads((policy / "policy.json").read_text())["version"] == 3

    sizes = api.evaluate(tmp_path / "run/corpus", policy, workers=api.Workers(1)).sizes
    kit.run_under(policy, folder, "make")
    assert sizes.policy_linked_size == best["policy_linked_size"] == kit.size(folder / "app.elf")
    assert sizes.default_linked_size == best["default_linked_size"] > sizes.policy_linked_size
