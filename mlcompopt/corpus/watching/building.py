"""Runs the user's own commands in their own tree."""

import os
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from mlcompopt.base import records, secrets
from mlcompopt.base.errors import UserError
from mlcompopt.base.files import MAX_TEXT_BYTES
from mlcompopt.base.words import split_words
from mlcompopt.corpus.steps import Commands, describe
from mlcompopt.toolchains import relaxation
from mlcompopt.toolchains.relaxation import Relaxation
from mlcompopt.tracing import following, recorder
from mlcompopt.tracing.recorder import Order, Process, Trace

EPOCH = "SOURCE_DATE_EPOCH"
_SHOWN_LINES, _SHOWN_BYTES = 12, 3000
_OPERATORS = {"&&", "||", "|", ";", "<", ">", ">>"}


def commands_of(build_command: str, clean_command: str | None) -> Commands:
    """They will run in the current folder, without a shell, and all at the same `__TIME__`."""
    clean = () if clean_command is None else _words(clean_command, "--clean_command")
    epoch = os.environ.get(EPOCH) or str(int(time.time()))
    environment = {EPOCH: epoch, "PATH": os.pathsep.join(os.get_exec_path())}
    return Commands(_words(build_command, "--build_command"), clean, os.getcwd(), environment)


def with_secrets(words: Sequence[str]) -> list[str]:
    try:
        return [*secrets.restored(words)]
    except KeyError as error:
        raise UserError(
            f"The corpus doesn't keep the value of {error.args[0]}, which its build takes. Set it "
            "in the environment."
        ) from None


def options_for(commands: Commands, log: Any, held: Sequence[int] = ()) -> dict[str, Any]:
    """`Popen`'s, for a process that follows a build. It keeps the descriptors `held` open."""
    # The linker's messages are read in English.
    environment = {
        **os.environ,
        **commands.environment,
        "LANGUAGE": "C",
        "MLCOMPOPT_POLICY": os.environ.get("MLCOMPOPT_POLICY", "none"),
        "CCACHE_DISABLE": "1",
    }
    streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
    return {"cwd": commands.directory, "env": environment, "pass_fds": held, **streams}


def watch(commands: Commands, order: Order, log: Path, held: Sequence[int] = ()) -> Trace:
    """Runs a command under the recorder. Its output goes to `log`, which is in a scratch folder."""
    paths = [log.with_suffix(suffix) for suffix in (".order", ".trace")]
    records.save(order, paths[0], recorder.VERSION)
    with log.open("wb") as file:
        options = options_for(commands, file, held)
        if following.follow(recorder.__name__, [*map(str, paths)], **options):
            raise UserError(f"The build couldn't be watched.{ending_of(log)}")
    trace = records.load(Trace, paths[1], recorder.VERSION, "", MAX_TEXT_BYTES)
    if not trace.processes:
        raise UserError(f"{describe(order.argv)} can't be run.{ending_of(log)}")
    return trace


def check_cleaned(commands: Commands, status: int, log: Path) -> None:
    if status:
        raise UserError(
            f"The clean command, {describe([*commands.clean])}, exited with {status}. Make it "
            f"pass on a tree that is already clean too.{ending_of(log)}"
        )


def appended(earlier: Sequence[Process], later: Iterable[Process]) -> list[Process]:
    """The processes of two traces as those of one."""
    parents = (
        (each, None if each.parent is None else each.parent + len(earlier)) for each in later
    )
    return [*earlier, *(msgspec.structs.replace(each, parent=parent) for each, parent in parents)]


def clock_of(processes: Iterable[Process]) -> int:
    return max((max(each.start, each.end) for each in processes), default=0)


def scripts_among(inputs: Mapping[str, Path]) -> dict[str, str]:
    """The text of the linker scripts among a link's inputs, which are given with their copies."""
    texts = ((path, relaxation.script_text(path, copy)) for path, copy in inputs.items())
    return {path: text for path, text in texts if text}


def write_relaxed(scripts: Mapping[str, str], room: Relaxation, folder: Path) -> dict[str, str]:
    """Takes the text of linker scripts by their paths, and returns the paths of relaxed copies."""
    copies = {}
    for number, (path, text) in enumerate(scripts.items() if room.lengths else ()):
        (copy := folder / f"relaxed-{number}.ld").write_bytes(relaxation.relaxed(text, room))
        copies[path] = str(copy)
    return copies


def failed_step(processes: Sequence[Process]) -> Process:
    """Follows the failure down from the build's own command."""
    number = 0
    while failed := [
        n for n, each in enumerate(processes) if each.parent == number and each.status
    ]:
        number = max(failed, key=lambda n: processes[n].end)
    return processes[number]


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
