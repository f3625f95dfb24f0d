"""Runs the user's own commands in their own tree."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlcompopt.base import records
from mlcompopt.base.errors import UserError
from mlcompopt.base.files import MAX_TEXT_BYTES
from mlcompopt.base.words import split_words
from mlcompopt.corpus.watching.steps import Commands, describe
from mlcompopt.toolchains import linker_script
from mlcompopt.toolchains.linker_script import Relaxation
from mlcompopt.toolchains.tracing import recorder
from mlcompopt.toolchains.tracing.recorder import Order, Process, Trace

EPOCH = "SOURCE_DATE_EPOCH"
_SHOWN_LINES, _SHOWN_BYTES = 12, 3000
_OPERATORS = {"&&", "||", "|", ";", "<", ">", ">>"}


def commands_of(build_command: str, clean_command: str | None) -> Commands:
    """They will run in the current folder, without a shell, and all at the same `__TIME__`."""
    clean = () if clean_command is None else _words(clean_command, "--clean_command")
    epoch = os.environ.get(EPOCH) or str(int(time.time()))
    environment = {EPOCH: epoch, "PATH": os.pathsep.join(os.get_exec_path())}
    return Commands(_words(build_command, "--build_command"), clean, os.getcwd(), environment)


def run(commands: Commands, argv: Sequence[str], log: Path) -> int:
    """Returns the exit status. Nothing that the command started outlives this call."""
    # The build may use the launcher already, and the linker's messages are read in English.
    environment = {**commands.environment, "MLCOMPOPT_POLICY": "none", "LANGUAGE": "C"}
    with log.open("wb") as file:
        try:
            process = subprocess.Popen(
                argv,
                cwd=commands.directory,
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                process_group=0,
            )
        except OSError as error:
            where = error.filename or argv[0]
            raise UserError(
                f"{describe([*argv])} can't be run: {where}: {error.strerror}."
            ) from error
    try:
        return process.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def remove_products(commands: Commands) -> None:
    for path in commands.products:
        Path(path).unlink(missing_ok=True)


def clean(commands: Commands, log: Path) -> None:
    """Without a clean command, it deletes what the compilers and linkers made."""
    if not commands.clean:
        remove_products(commands)
    elif status := run(commands, commands.clean, log):
        raise UserError(
            f"The clean command, {describe([*commands.clean])}, exited with {status}. Make it "
            f"pass on a tree that is already clean too.{ending_of(log)}"
        )


def watch(commands: Commands, store: Path, scripts: dict[str, str], clock: int, log: Path) -> Trace:
    order, trace = log.with_name("order.json"), log.with_name("trace.json")
    records.save(Order([*commands.build], str(store), scripts, clock), order, recorder.VERSION)
    if run(commands, [sys.executable, "-P", "-m", recorder.__name__, str(order), str(trace)], log):
        raise UserError(f"The build couldn't be watched.{ending_of(log)}")
    return records.load(Trace, trace, recorder.VERSION, "", MAX_TEXT_BYTES)


def scripts_among(inputs: Mapping[str, str], store: Path) -> dict[str, str]:
    """The text of the linker scripts among a link's inputs, which are given with their digests."""
    texts = (
        (path, linker_script.script_text(path, store / digest))
        for path, digest in inputs.items()
        if digest
    )
    return {path: text for path, text in texts if text}


def write_relaxed(
    scripts: Mapping[str, str], relaxation: Relaxation, folder: Path
) -> dict[str, str]:
    """Takes the text of linker scripts by their paths, and returns the paths of relaxed copies."""
    copies = {}
    for number, (path, text) in enumerate(scripts.items() if relaxation else ()):
        (copy := folder / f"relaxed-{number}.ld").write_bytes(
            linker_script.relaxed(text, relaxation)
        )
        copies[path] = str(copy)
    return copies


def failed_step(processes: Sequence[Process]) -> str:
    """Follows the failure down from the build's own command."""
    number = 0
    while failed := [
        n for n, each in enumerate(processes) if each.parent == number and each.status
    ]:
        number = max(failed, key=lambda n: processes[n].end)
    return describe(processes[number].argv) if processes else "its start"


def ending_of(log: Path) -> str:
    lines = log.read_bytes()[-_SHOWN_BYTES:].decode(errors="replace").splitlines()[-_SHOWN_LINES:]
    return "".join(f"\n  {line}" for line in lines)


def _words(command: str, flag: str) -> tuple[str, ...]:
    try:
        words = split_words(command)
    except UserError as error:
        raise UserError(f"{flag} has an unclosed quote. Close it.") from error
    if not words:
        raise UserError(f"{flag} is empty. Give a command, as in {flag}='make'.")
    if operators := _OPERATORS.intersection(words):
        raise UserError(
            f"{flag} has {min(operators)}, and runs without a shell. Put it in a script, or write "
            f"it as in {flag}='sh -c \"...\"'."
        )
    return tuple(words)
