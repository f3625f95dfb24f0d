"""Runs the command line in a fork of a process that has imported it, and TensorFlow, already.

Those imports take longer than most of the tests' commands do.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "mlcompopt.api.runs",
        "mlcompopt.api.policies",
        "mlcompopt.run.reporting.charts",
        "mlcompopt.optimizers.gradient.network",
    ]
)


def run(arguments, cwd="."):
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("out", "err")]
        setting = arguments, os.path.abspath(cwd), dict(os.environ), streams
        process = _CONTEXT.Process(target=_main, args=setting)
        process.start()
        try:
            process.join()
        finally:
            process.kill()
        said = (stream.read_text() for stream in streams)
        return subprocess.CompletedProcess(arguments, process.exitcode, *said)


def _main(arguments, cwd, environment, streams):
    from mlcompopt.cli.main import main

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for number, stream in enumerate(streams, 1):
        os.dup2(os.open(stream, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    sys.argv, tempfile.tempdir = ["mlcompopt", *arguments], None
    main()
