"""What `run` asks of the process that verifies a program, and what that answers."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from mlcompopt.base import records
from mlcompopt.base.files import MAX_TEXT_BYTES
from mlcompopt.tracing.commands import Listed


class Question(msgspec.Struct):
    policy: str
    link: Listed
    commands: list[Listed]
    """All that may lead to it."""
    folder: str
    """Keeps what was compiled for the next question, and takes the policy that comes of this."""
    may_repair: bool


class Verdict(msgspec.Struct):
    policy: str = ""
    """The file of a policy under which the program keeps every guard. Empty if there is none."""
    digest: str = ""
    size: int = 0
    """These two are of the program that it gives."""
    outputs: list[str] = []
    """Of the commands that lead to the program."""
    remarks: list[str] = []


def ask(verifier: str, question: Question, scratch: Path) -> Verdict:
    """`verifier` names a module that reads `question_in` its arguments, and calls `answer`."""
    records.save(question, path := scratch / "question.json", 1)
    (reply := path.with_name("verdict.json")).unlink(missing_ok=True)
    argv = [sys.executable, "-P", "-m", verifier, str(path), str(reply)]
    subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    return records.load(Verdict, reply, 1, "", MAX_TEXT_BYTES) if reply.exists() else Verdict()


def question_in(paths: Sequence[str]) -> Question:
    return records.load(Question, Path(paths[0]), 1, "", MAX_TEXT_BYTES)


def answer(paths: Sequence[str], verdict: Verdict) -> None:
    records.save(verdict, Path(paths[1]), 1)
