"""`mlcompopt train` from end to end, around one shared run."""

import json
import resource
import shutil
import signal
import subprocess
from types import SimpleNamespace

import psutil
import pytest

from mlcompopt.measure.store import digest
from mlcompopt.toolchains.elf import object_size
from mlcompopt.toolchains.llvm.estimate import linked_size
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.process import spawn
from tests import programs
from tests.optimizers.gradient.runs import latest, lines, train, train_arguments
from tests.support import MLCOMPOPT, mlcompopt, wait_until


@pytest.fixture(scope="module")
def run(wheel, train_corpus, held_out_corpus, tmp_path_factory):
    root = tmp_path_factory.mktemp("run") / "a run"
    test = programs.make_corpus(root.parent / "test", wheel, [200, 201])
    flags = f"--validation_data_path={held_out_corpus}", f"--test_data_path={test}"
    output = train(root, train_corpus, *flags, "--num_workers=2", fresh=True)
    return SimpleNamespace(root=root, output=output)


def best_line(root):
    best = [line for line in lines(root / "validation.jsonl") if line["best"]][-1]
    assert best["policy_digest"] == digest((root / "best_policy/policy.json").read_bytes())
    return best


def test_reported_sizes_match_an_independent_compile(run, wheel, held_out_corpus, tmp_path):
    line = best_line(run.root)
    launcher = [MLCOMPOPT[0], "-c", "from mlcompopt.deploy.launcher import main; main()"]
    routes = {
        "default": [*wheel.driver],
        "threshold": [*wheel.driver, "-mllvm", f"-inline-threshold={line['threshold']}"],
        "policy": ["env", f"MLCOMPOPT_POLICY={run.root / 'best_policy'}", *launcher, *wheel.driver],
    }
    for name, start in routes.items():
        (folder := tmp_path / name).mkdir()
        objects = []
        for source in sorted(held_out_corpus.glob("*.cpp")):
            objects.append(folder / f"{source.stem}.o")
            subprocess.run([*start, "-Oz", "-c", source, "-o", objects[-1]], check=True)
        assert line[f"{name}_size"] == sum(object_size(path.read_bytes()) for path in objects)
        assert line[f"{name}_linked_size"] == linked_size(objects, folder)


def test_the_folder_holds_the_whole_run(run):
    rounds, reports = (lines(run.root / f"{name}.jsonl") for name in ("training", "validation"))
    assert [line["step"] for line in rounds] == [0, 1, 2, 3]
    assert reports[-1]["step"] == 3
    assert best_line(run.root)["policy_linked_size"] == min(
        line["policy_linked_size"] for line in reports
    )
    assert json.loads((run.root / "test.json").read_text())["modules"] == 2
    assert json.loads((run.root / "stats.json").read_text())["phases"]["collect"]["entries"] == 3
    assert "Collection.rounds = 3" in (run.root / "operative_config.gin").read_text()
    assert [line["role"] for line in reports[:3]] == ["no policy", "builtin", "start"]
    for line in reports[2:]:
        assert Policy.load(run.root / line["snapshot"]).step == line["step"]
    assert (run.root / "report.html").exists()
    assert list(run.root.glob("tensorboard/*tfevents*"))


def test_the_output_names_the_compiler_and_has_no_tensorflow_noise(run):
    assert "ziglang wheel" in run.output.stderr
    expected = (
        "Compiler: ",
        "Round ",
        "Rival ",
        "Starting from the builtin policy",
        "Training: ",
        "Trying ",
        "Watching ",
        "Validating",
        "Testing",
    )
    assert all(line.startswith(expected) for line in run.output.stderr.splitlines())
    assert "-inline-threshold" in run.output.stdout
    assert f"Policy: '{run.root / 'best_policy'}'\nNext, " in run.output.stdout


def test_the_pools_times_are_those_of_the_reports_and_are_shown(run):
    pools = json.loads((run.root / "stats.json").read_text())["pools"]
    counted, reports = pools["validation"]["total"]["totals"], lines(run.root / "validation.jsonl")
    for ours, its in (("active", "running"), *((n, n) for n in ("paused", "queued", "cpu"))):
        total = sum(line[f"{ours}_seconds"] for line in reports)
        assert total == pytest.approx(counted[f"{its}_seconds"]), ours
    assert counted["cpu_seconds"] > 0 and counted["queued_seconds"] > 0
    row = [f"{counted[f'{name}_seconds']:,.1f}" for name in ("running", "paused", "queued", "cpu")]
    assert f"validation {pools['validation']['total']['calls']} {' '.join(row)} 0 0" in " ".join(
        run.output.stdout.split()
    )
    assert f">{row[2]}<" in (run.root / "report.html").read_text()
    events = b"".join(path.read_bytes() for path in run.root.glob("tensorboard/*"))
    assert b"pools/training/queued_seconds" in events and b"pools/validation/cancelled" in events


@pytest.mark.thorough
def test_evaluate_repeats_the_validation_figures(run, held_out_corpus, tmp_path):
    flags = f"--policy_path={run.root / 'best_policy'}", f"--data_path={held_out_corpus}"
    mlcompopt("evaluate", *flags, "--clang_path=wheel", f"--output_path={tmp_path / 'a.json'}")
    scored, line = json.loads((tmp_path / "a.json").read_text()), best_line(run.root)
    assert scored.keys() == line.keys()
    assert all(scored[key] == line[key] for key in ("policy_size", "policy_linked_size"))


def test_a_run_that_is_stopped_in_every_way_ends_with_the_same_policy(run, train_corpus, tmp_path):
    """It also has another number of workers than the shared run, and no validation."""
    log = tmp_path / "training.jsonl"
    endless = [*MLCOMPOPT, *train_arguments(tmp_path, train_corpus, "--num_workers=1", rounds=None)]

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    train(tmp_path, train_corpus, rounds=1)
    full = subprocess.run(endless, capture_output=True, text=True, preexec_fn=fill_the_disk)
    assert full.returncode == 1
    assert "Free some space" in full.stderr and "Traceback" not in full.stderr
    assert Policy.load(tmp_path / "best_policy").step == 1

    with log.open("a") as torn:
        torn.write('{"step": 2, "comp')
    assert "Resuming after round 1" in train(tmp_path, train_corpus, "--num_workers=1").stderr
    assert [line["step"] for line in lines(log)] == [0, 1, 2, 3]
    assert latest(tmp_path) == latest(run.root)
    first, _, third = lines(tmp_path / "commands.jsonl")
    assert (first["after_round"], third["after_round"]) == (None, 1)
    assert "Collection.rounds = 1" in first["gin"] and "Collection.rounds = 3" in third["gin"]
    assert "--num_workers=1" in third["argv"] and third["arguments"]["num_workers"] == 1

    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        rounds = len(lines(log))
        with spawn(endless, stderr=subprocess.PIPE, text=True, preexec_fn=hear_ctrl_c) as live:
            wait_until(lambda: len(lines(log)) > rounds + 1)  # noqa: B023
            if number == signal.SIGINT:
                assert "Another run" in train(tmp_path, train_corpus, check=False).stderr
            family = psutil.Process(live.pid).children(recursive=True)
            live.send_signal(number)
            assert "Traceback" not in live.communicate()[1]
        assert live.returncode == status
        wait_until(lambda: not any(map(is_alive, family)))  # noqa: B023
        assert Policy.load(tmp_path / "best_policy").step > 3
    train(tmp_path, train_corpus, "--time_budget=0", rounds=None)
    assert [line["step"] for line in lines(log)] == list(range(len(lines(log))))


def hear_ctrl_c():
    """A shell starts its background jobs, and so maybe these tests, with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("Learning.hidden_layers=[8]", "hidden_layers = [64, 32], not [8]"),
        ("Learning.ignored_features=['num_loops']", "num_loops"),
    ],
)
def test_another_network_is_refused_and_nothing_is_lost(run, train_corpus, binding, message):
    before = {path: path.read_bytes() for path in run.root.rglob("*") if path.is_file()}
    refused = train(run.root, train_corpus, bindings=[binding], check=False)
    assert refused.returncode == 1 and message in refused.stderr
    assert before == {path: path.read_bytes() for path in run.root.rglob("*") if path.is_file()}


def test_a_damaged_checkpoint_is_refused(run, train_corpus, tmp_path):
    content = (run.root / "checkpoint.npz").read_bytes()
    (tmp_path / "checkpoint.npz").write_bytes(content[: len(content) // 2])
    assert "is damaged" in train(tmp_path, train_corpus, check=False).stderr


def test_broken_modules_are_named_and_patience_ends_the_run(
    train_corpus, held_out_corpus, tmp_path
):
    corpus = shutil.copytree(train_corpus, tmp_path / "corpus")
    (corpus / "unit0.bc").write_bytes(b"not bitcode")
    (corpus / "unit1.bc").unlink()
    frozen = ["Learning.learning_rate=0", "ValidationRunner.patience=2"]
    flag = f"--validation_data_path={held_out_corpus}"
    done = train(tmp_path / "run", corpus, flag, rounds=None, bindings=frozen)
    assert "leaves out unit0" in done.stderr and "leaves out unit1" in done.stderr
    assert json.loads((tmp_path / "run" / "run.json").read_text())["stop_reason"] == "patience"
    cause = "2 validated snapshots in a row gained less than 0.1 points."
    assert f"Stopping early: {cause}" in done.stderr
    assert f"Training stopped early, since {cause}" in " ".join(done.stdout.split())


def test_a_corpus_with_nothing_to_learn_is_refused(train_corpus, tmp_path):
    refused = train(tmp_path, train_corpus, bindings=["FlagEdits.add=['-O0']"], check=False)
    assert refused.returncode == 1 and "nothing to learn" in refused.stderr
