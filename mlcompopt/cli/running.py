"""Parses a command's flags, runs it, and turns the way it ends into an exit status."""

import difflib
import errno
import importlib
import logging
import os
import signal
import sys
import textwrap
from types import ModuleType
from typing import NoReturn

from absl import app, flags
from absl import logging as absl_logging

from mlcompopt.base.errors import UserError
from mlcompopt.cli.options import arguments_of

HELP = {"-h", "-help", "--help", "--helpshort", "--helpfull"}
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_command(name: str, arguments: list[str]) -> NoReturn:
    command = importlib.import_module(f"mlcompopt.cli.{name}")
    inherited = set(flags.FLAGS)
    command.define_flags()
    own = [flag for flag in flags.FLAGS if flag not in inherited]
    words = None
    if getattr(command, "TAKES_COMMAND", False):
        end = [*arguments, "--"].index("--")
        arguments, words = arguments[:end], arguments[end + 1 :]
    if HELP.intersection(arguments):
        print(_describe(name, command, own))
        sys.exit(0)
    app.run(
        lambda _: _run(name, command, own, words),
        argv=["mlcompopt", *arguments],
        flags_parser=lambda argv: _parse(name, argv, own),
    )
    sys.exit(0)


def _describe(name: str, command: ModuleType, own: list[str]) -> str:
    lines = [f"Usage: mlcompopt {name} [FLAGS]", "", (command.__doc__ or "").strip(), ""]
    for flag in (flags.FLAGS[flag_name] for flag_name in own):
        text = flag.help.partition(";\n    repeat this option")[0]
        if flag.default not in (None, [], "", False):
            text += f" Default: {flag.default}."
        lines += [f"  --{flag.name}", textwrap.indent(textwrap.fill(text, 72), " " * 6)]
    return "\n".join(lines)


def _parse(name: str, argv: list[str], own: list[str]) -> list[str]:
    see = f"`mlcompopt {name} --help` lists the flags."
    try:
        rest: list[str] = flags.FLAGS(argv)
    except flags.UnrecognizedFlagError as error:
        near = difflib.get_close_matches(error.flagname, own, 1)
        hint = "".join(f" Did you mean --{flag}?" for flag in near)
        fail(f"{name} has no flag --{error.flagname}.{hint} {see}", 2)
    except flags.Error as error:
        fail(f"{str(error).rstrip('.')}. {see}", 2)
    if rest[1:]:
        fix = "Put -- before the command" if name == "run" else "Write it as --flag=value"
        fail(f"{rest[1]!r} belongs to no flag. {fix}. {see}", 2)
    return rest


def _run(name: str, command: ModuleType, own: list[str], words: list[str] | None) -> None:
    logging.root.removeHandler(absl_logging.get_absl_handler())
    logging.root.addHandler(_PlainLines())
    logging.root.setLevel(logging.WARNING)
    logging.getLogger("absl").setLevel(logging.ERROR)  # TensorFlow narrates its saves there.
    logging.getLogger("mlcompopt").setLevel(
        logging.DEBUG if flags.FLAGS.verbosity > 0 else logging.INFO
    )
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # File names need not be valid text.
            stream.reconfigure(errors="backslashreplace")
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    try:
        try:
            for number in _SIGNALS:
                if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                    signal.signal(number, interrupt)
            arguments = arguments_of(own, command.REQUIRED) | getattr(command, "FIXED", {})
            function = getattr(importlib.import_module("mlcompopt.api"), name)
            if words is not None:
                sys.exit(function(words, **arguments))
            function(**arguments, quiet=False)
        except Exception:
            if received:  # Native code, TensorFlow's import for one, wraps what interrupts it.
                raise KeyboardInterrupt from None
            raise
    except _foreseen() as error:
        fail(str(error).partition("\n  In call to configurable")[0])  # Gin appends that.
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "Free some space" if full else "Check the path and its permissions"
        place = f"{error.filename}: " if error.filename else ""
        fail(f"{place}{error.strerror or error}. {fix}, then run the command again.")
    except KeyboardInterrupt:
        fail("Interrupted.", 128 + (received[0] if received else signal.SIGINT))


def _foreseen() -> tuple[type[Exception], ...]:
    """`run` needs no pool. Importing one here would leave a Ctrl-C without its handler."""
    return UserError, getattr(sys.modules.get("mlcompopt.pool.errors"), "PoolError", UserError)


class _PlainLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        try:
            # Looked up each time, since a progress bar replaces the stream while it shows.
            print(label + self.format(record), file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)


def fail(message: str, status: int = 1) -> NoReturn:
    print(f"mlcompopt: {message}", file=sys.stderr)
    sys.exit(status)
