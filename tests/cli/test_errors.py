import subprocess
import sys

import pytest

from tests.support import mlcompopt

COMMANDS = ["demo", "train", "evaluate", "extract", "split", "check", "export", "report"]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_loads_nothing_heavy(command):
    argv = [sys.executable, "-X", "importtime", "-m", "mlcompopt", command, "--help"]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert done.stdout.startswith(f"Usage: mlcompopt {command}")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"tensorflow", "matplotlib", "numpy", "ray"}


def test_help_lists_every_command():
    assert set(COMMANDS) <= set(mlcompopt("--help").stdout.split())


def test_a_mistyped_command_gets_a_hint():
    assert "Did you mean train?" in mlcompopt("trian", check=False).stderr


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--time_budgt=1", "Did you mean --time_budget?"),
        ("--num_workers=0", "num_workers"),
        ("--time_budget=nan", "time_budget"),
        ("stray", "belongs to no flag"),
        ("--root_dir=", "--root_dir is required"),
        ("--data_path=nowhere", "is not a folder"),
        ("--clang_path=nowhere", "no program 'nowhere'"),
        ("--gin_files=nowhere.gin", "Can't read nowhere.gin"),
        ("--gin_bindings=Learning.clp=1", "Did you mean Learning.clip?"),
        ("--gin_bindings=Learning.clip=big", "strings in quotes"),
        ("--gin_bindings=Learning.clip=[1", "not valid gin"),
        ("--gin_bindings=Learning.clip=%unset", "unset"),
        ("--gin_bindings=Learning.clip='1'", "Bind it to a number"),
        ("--gin_bindings=CpuLayout.order=[9999]", "outside the affinity mask"),
        ("--gin_bindings=ValidationRunner.cpu_share=2", "cpu_share is 2"),
        ("--gin_bindings=FlagEdits.add='-g'", "list of strings"),
    ],
)
def test_a_mistake_gets_one_clear_message(train_corpus, held_out_corpus, tmp_path, flag, message):
    corpora = f"--data_path={train_corpus}", f"--validation_data_path={held_out_corpus}"
    done = mlcompopt("train", "--root_dir=run", *corpora, flag, check=False, cwd=tmp_path)
    assert done.returncode != 0
    [complaint] = [line for line in done.stderr.splitlines() if not line.startswith("Compiler: ")]
    assert complaint.startswith("mlcompopt: ") and message in complaint


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_gin_file_is_read_whatever_its_spelling(train_corpus, tmp_path, encoding):
    text = "# Größe\r\nLearning.window = -7\r\nLearning.batch_size = -8\r\n"
    (tmp_path / "a.gin").write_bytes(text.encode(encoding))
    flags = "--root_dir=run", f"--data_path={train_corpus}", "--gin_files=a.gin"
    done = mlcompopt("train", *flags, "--gin_bindings=Learning.window=9", check=False, cwd=tmp_path)
    assert "Learning.batch_size is -8" in done.stderr


@pytest.mark.parametrize("module", ["difflib", "absl.app", "mlcompopt.cli.check", "psutil", "gin"])
def test_ctrl_c_during_any_import_shows_no_traceback(module):
    code = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
class Interrupter:
    def find_spec(self, name, *_):
        if name == {module!r}:
            signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, Interrupter())
import mlcompopt.__main__
"""
    argv = [sys.executable, "-c", code, "check", "--data_path=nowhere"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "mlcompopt: Interrupted.\n")
