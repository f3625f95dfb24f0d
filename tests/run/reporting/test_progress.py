import contextlib
import itertools
import logging
import os
import pty
import subprocess
import sys

from mlcompopt.run.reporting import Progress

_BARS = """
from mlcompopt.run.reporting import Progress
with Progress() as progress, progress.bar("[/outer]", 10) as update:
    update(5, "half [way]")
    with Progress.counter("inner") as tick:
        tick(1, 4)
    with progress.bar("again", 1):
        print("result")
"""


def test_a_log_gets_occasional_plain_lines(caplog, capsys):
    caplog.set_level(logging.INFO)
    with Progress(itertools.count().__next__) as progress, progress.bar("Work", 40) as update:
        for done in range(1, 41):
            update(done, f"step {done}")
    assert caplog.messages == ["Work: 38%, step 15", "Work: 75%, step 30"]
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_bars_and_its_cursor_back():
    ours, theirs = pty.openpty()
    environment = {"TERM": "xterm", "COLUMNS": "100", "PYTHONPATH": os.pathsep.join(sys.path)}
    argv = [sys.executable, "-c", _BARS]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=theirs, env=environment) as child:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
        assert child.stdout.read() == b"result\n"
    os.close(ours)
    assert child.returncode == 0
    assert all(part in shown for part in (b"[/outer]", b"50%", b"half [way]", b"inner"))
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")
