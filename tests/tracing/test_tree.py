"""A build that is followed keeps its files, its secrets, its terminal and its jobs."""

import contextlib
import os
import pty
import signal
import stat
import subprocess

import psutil
import pytest

from tests.support import MLCOMPOPT, mlcompopt, require, wait_until
from tests.watching import kit

_EXTRACT = ("extract", "--output_dir=../corpus", "--clean_command=make clean")


def with_last_step(folder, step, program="app"):
    with (folder / "Makefile").open("a") as file:
        file.write(f".DEFAULT_GOAL = all\nall: {program}\n\t{step}\n")
    return folder


@contextlib.contextmanager
def started(folder, *arguments, **options):
    """In a process group of its own, as a shell starts a job."""
    with subprocess.Popen(
        [*MLCOMPOPT, *arguments], cwd=folder, text=True, process_group=0, **options
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def waiting_step(folder):
    """The process of a step that has written its id to the file `waiting`."""
    noted = wait_until(lambda: (folder / "waiting").exists() and (folder / "waiting").read_text())
    return psutil.Process(int(noted))


def has_ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def test_a_corpus_has_no_token_and_no_readable_key(tmp_path):
    folder = kit.hosted(tmp_path / "source")
    (folder / "key").write_text("made-up key")
    (folder / "key").chmod(0o600)
    with (folder / "Makefile").open("a") as file:
        file.write("signed: app\n\tsh -c 'cat app key > signed'\n")
    build = "--build_command=make signed API_TOKEN=made-up-argument"
    env = os.environ | {"DEPLOY_PASSWORD": "made-up-variable", "HARMLESS": "made-up-other"}
    mlcompopt(*_EXTRACT, build, "--program=signed", cwd=folder, env=env)
    files = {p: p.read_bytes() for p in (tmp_path / "corpus").rglob("*") if p.is_file()}
    assert not [path for path, content in files.items() if b"made-up-" in content]
    copies = [path for path, content in files.items() if b"made-up key" in content]
    assert copies and not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in copies)


def test_an_image_that_overflows_neither_stays_nor_replaces_the_last_good_one(tmp_path):
    folder = with_last_step(kit.firmware(tmp_path / "p"), "cp app.bin release", "app.bin")
    kit.shell(folder, "make")
    good = (folder / "release").read_bytes()
    kit.write_script(folder, len(good) - 40)
    said = mlcompopt(*_EXTRACT, "--build_command=make", "--program=app.bin", cwd=folder)
    assert "overflows FLASH by 40 bytes" in said.stdout + said.stderr
    assert (folder / "release").read_bytes() == good and not list(folder.glob("app.*"))


def test_without_a_clean_command_nothing_is_deleted_and_all_is_compiled(tmp_path):
    folder = kit.hosted(tmp_path / "source")
    kit.shell(folder, "make")
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}
    said = mlcompopt(*_EXTRACT[:2], "--build_command=make", "--program=app", cwd=folder).stdout
    assert "Watched 3 compiles" in said
    assert before == {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.iterdir()}


def test_a_background_job_outlives_run(tmp_path):
    os.mkfifo(tmp_path / "go")
    job = "(read word < go; echo $word > late) >/dev/null 2>&1 &"
    mlcompopt("run", "--policy_path=builtin", "--", "sh", "-c", job, cwd=tmp_path, fresh=True)
    (tmp_path / "go").write_text("finished\n")
    wait_until(lambda: (tmp_path / "late").exists() and (tmp_path / "late").read_text())


def test_a_build_may_ask_on_the_terminal(tmp_path):
    folder = kit.hosted(tmp_path / "source")
    with_last_step(folder, "touch asking; head -n 1 /dev/tty > answer")
    ours, theirs = pty.openpty()
    argv = [require("setsid"), "--ctty", "--wait", *MLCOMPOPT, *_EXTRACT, "--build_command=make"]
    streams = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen([*argv, "--program=app"], cwd=folder, stdin=theirs, **streams) as process:
        wait_until((folder / "asking").exists)
        os.write(ours, b"open sesame\n")
    os.close(ours)
    os.close(theirs)
    assert process.returncode == 0 and (folder / "answer").read_text() == "open sesame\n"


def test_ctrl_z_stops_the_build_and_a_kill_ends_it(tmp_path):
    folder = with_last_step(kit.hosted(tmp_path / "source"), "echo $$$$ > waiting; exec sleep 600")
    with started(folder, *_EXTRACT, "--build_command=make", "--program=app") as process:
        step = waiting_step(folder)
        os.killpg(process.pid, signal.SIGTSTP)
        wait_until(lambda: step.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP))
        os.killpg(process.pid, signal.SIGCONT)
        wait_until(lambda: step.status() == psutil.STATUS_SLEEPING)
        process.kill()
        wait_until(lambda: has_ended(step))


def test_two_runs_take_turns_in_a_tree(tmp_path):
    os.mkfifo(tmp_path / "go")
    run = "run", "--policy_path=builtin", "--", "sh", "-c"
    with started(tmp_path, *run, "echo $$ > waiting; read word < go; echo 1 >> order") as first:
        waiting_step(tmp_path)
        with started(tmp_path, *run, "echo 2 >> order", stderr=subprocess.PIPE) as second:
            assert "another" in second.stderr.readline().lower()
            (tmp_path / "go").write_text("\n")
            assert (first.wait(), second.wait()) == (0, 0)
    assert (tmp_path / "order").read_text() == "1\n2\n"


@pytest.mark.parametrize("command", ["extract", "run"])
def test_a_build_tool_with_a_small_stack_for_its_children(tmp_path, command):
    folder = kit.hosted(tmp_path / "source")
    (folder / "tool.c").write_text("""#include <spawn.h>\n#include <sys/wait.h>
        int main(int n, char **argv, char **env) { int child, status;
          return posix_spawnp(&child, argv[1], 0, 0, argv + 1, env) || wait(&status) < 0 || status;
        }""")
    kit.shell(folder, f"{require('musl-gcc')} -static tool.c -o tool")
    build = [
        "./tool",
        "gcc",
        "-Os",
        *(f"-DNAME{n}" for n in range(900)),
        "main.c",
        "one.c",
        "two.c",
    ]
    if command == "run":
        kit.run_under("builtin", folder, *build)
    else:
        mlcompopt(
            *_EXTRACT[:2], f"--build_command={' '.join(build)}", "--program=a.out", cwd=folder
        )
    assert kit.shell(folder, "./a.out", check=False).returncode in range(64)
