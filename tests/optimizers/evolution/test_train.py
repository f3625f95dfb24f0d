"""`train --advisor`, with validation beside it, on real compiles."""

import json

import pytest

from mlcompopt.run.reporting.record import RunRecord
from mlcompopt.toolchains.elf import object_size
from mlcompopt.toolchains.policy import Policy
from tests import programs
from tests.deploy.helpers import LAUNCHER, run
from tests.optimizers.gradient.runs import lines
from tests.projects import size
from tests.support import mlcompopt, require


def test_an_allocator_is_trained_validated_resumed_and_deployed(wheel, tmp_path, monkeypatch):
    parts = programs.crowded(4).splitlines()
    monkeypatch.setattr(programs, "c_source", lambda seed: f"{parts[0]}\n{parts[1 + seed]}\n")
    data = programs.make_corpus(tmp_path / "data", wheel, [], [0, 1])
    held = programs.make_corpus(tmp_path / "held", wheel, [], [2, 3])
    root = tmp_path / "run"
    flags = ["train", f"--data_path={data}", f"--root_dir={root}", "--clang_path=wheel"]
    flags += [f"--validation_data_path={held}", "--num_workers=1", "--advisor=eviction"]
    for rounds in (1, 3):
        mlcompopt(*flags, f"--gin_bindings=Evolution.rounds={rounds}")
    assert [line["step"] for line in lines(root / "training.jsonl")] == [1, 2, 3]
    reports = lines(root / "validation.jsonl")
    assert [line for line in reports if line["best"]][-1]["linked_reduction"] >= 0
    assert json.loads((root / "run.json").read_text())["advisor"] == "eviction"

    latest = root / "latest_policy"
    assert any(Policy.load(latest).config.eviction[""]) and reports[-1]["step"] == 3
    run(LAUNCHER, "wheel", "-Oz", "-c", "unit2.c", "unit3.c", cwd=held, policy=latest)
    size = sum(object_size(path.read_bytes()) for path in held.glob("*.o"))
    assert size == reports[-1]["policy_size"] != reports[-1]["default_size"]
    refused = mlcompopt(*flags, "--optimizer=gradient", check=False)
    assert "Give --optimizer=evolution" in refused.stderr


@pytest.mark.thorough
def test_for_speed_it_is_ranked_by_the_instructions_of_a_workload(built, tmp_path):
    require("valgrind")
    project = built("plain")
    flags = [f"--data_path={project.corpus.path}", f"--root_dir={tmp_path}", "--advisor=priority"]
    flags += ["--objective=speed", f"--workload_command={project.check_command()}"]
    flags += ["--gin_bindings=Evolution.rounds=1", "--gin_bindings=Evolution.pairs=1"]
    mlcompopt("train", *flags, "--num_workers=1")
    run = RunRecord.read(tmp_path)
    instructions = run.best.costs[0]
    assert run.best.for_speed and run.best.gain >= 0 and instructions != size(project.app)
    (only,) = lines(tmp_path / "training.jsonl")
    assert only["cost"] == pytest.approx(instructions, rel=0.05)
