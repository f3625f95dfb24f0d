"""Whatever happens to the program that owns the pool."""

import contextlib
import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.pool.watching import PATIENCE, dead, state, stopped
from tests.support import wait_until

ROOT = Path(__file__).parents[3]


def _command(scenario, folder, address):
    return [sys.executable, "-m", "tests.pool.owning", scenario, *filter(None, [folder, address])]


def _facts(folder, process):
    wait_until(lambda: (folder / "facts").exists() or process.poll() is not None)
    return json.loads((folder / "facts").read_text())


@contextlib.contextmanager
def owner(scenario, folder, address=None):
    command = _command(scenario, folder, address)
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True) as process:
        try:
            yield process, _facts(folder, process)
        finally:
            (folder / "end").touch()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(PATIENCE)
            process.kill()


@pytest.mark.parametrize(
    ("send", "name"),
    [(os.kill, "SIGKILL"), *((os.killpg, f"SIG{name}") for name in ("KILL", "INT", "TERM", "HUP"))],
)
def test_nothing_outlives_the_owner(tmp_path, address, send, name):
    with owner("busy", tmp_path, address) as (process, facts):
        keepers = [psutil.Process(pid).parent() for pid in facts["pids"]]
        everyone = keepers + [each for one in keepers for each in one.children(recursive=True)]
        assert len(everyone) >= 8
        send(process.pid, signal.Signals[name])
        assert process.wait(PATIENCE) != 0
        if address:
            (tmp_path / "end").touch()  # Ray takes the forked copy's socket for the driver.
        wait_until(lambda: dead(everyone), PATIENCE)
        assert not any(map(os.path.exists, facts["scratch"]))


def test_ctrl_z_stops_everything_and_fg_restores_it(tmp_path, address):
    terminal, device = pty.openpty()
    job = shlex.join(map(str, _command("suspended", tmp_path, address)))
    # Opening the device in a new session makes it the controlling terminal.
    script = (
        f"exec <>{os.ttyname(device)} >&0 2>&0; exec bash -mc {shlex.quote(job + '; read; fg')}"
    )
    with subprocess.Popen(["bash", "-c", script], cwd=ROOT, start_new_session=True) as shell:
        try:
            running, paused = map(psutil.Process, _facts(tmp_path, shell)["pids"])
            (program,) = psutil.Process(shell.pid).children()
            os.write(terminal, b"\x1a")
            wait_until(lambda: state(program) == "stopped", PATIENCE)
            assert stopped([running, paused])
            time.sleep(2.2)  # Longer than the timeout.
            os.write(terminal, b"\n")
            wait_until(lambda: state(running) != "stopped", PATIENCE)
            (tmp_path / "gate").touch()
            outcome = tmp_path / "outcome"
            assert wait_until(lambda: outcome.exists() and outcome.read_text()) == "None"
            assert state(paused) == "stopped"
            (tmp_path / "end").touch()
            assert shell.wait(PATIENCE) == 0
        finally:
            os.close(terminal)  # A hang-up ends whatever a failure left.
            os.close(device)


def test_the_owners_signal_settings_and_threads_do_not_matter(tmp_path, address):
    with owner("hostile", tmp_path, address) as (process, facts):
        assert process.wait(PATIENCE) == 0
    assert (facts["failed_child"], facts["killed_child"]) == (3, -signal.SIGTERM)
    assert facts["totals"] == [1, 2] and facts["afterwards"] == 1
    assert "SIGSEGV" in facts["crash"]
    assert address or facts["homes"] == [max(os.sched_getaffinity(0))]


def test_the_profiler_sees_the_children_of_workers(tmp_path, address):
    with owner("profiled", tmp_path, address) as (_, facts):
        assert 1.4 <= facts["cpu"] < 2.8  # Counted, and only once.
        assert facts["processes"] >= 3
