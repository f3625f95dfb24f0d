"""The `mlcompopt` program: picks the command to run.

A command is the function of its name in `api`. The module of that name here defines its flags, and
its docstring is the help. `api` is slow to import, so that waits until the flags have been parsed.
"""

# Until `main` starts, Ctrl-C shows a traceback. So the other imports wait until then.
import os
import signal
import sys

_COMMANDS = {
    "train": "train a policy, with validation running beside it",
    "shrink": "search for the smallest binary of one program that passes its test",
    "run": "run any build with a policy applied, and verify what it makes",
    "demo": "train on bundled sources and show the result, in a few minutes",
    "extract": "make a corpus by watching a build, or from its compile_commands.json",
    "check": "look for what would spoil training on a corpus",
    "split": "divide a corpus into training, validation and test corpora",
    "report": "write a run's report.html, also while it trains",
    "evaluate": "score a stored policy on a corpus",
    "export": (
        "turn a policy into a file for Make or CMake, flag files, a patch, a plugin or a model"
    ),
}


def main() -> None:
    """Ends the process, with the command's exit status."""
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, _leave_at_once)
    import difflib

    from mlcompopt.cli.running import HELP, fail, run_command

    name, *arguments = sys.argv[1:] or ["--help"]
    if name in HELP or name == "help":
        print("Usage: mlcompopt COMMAND [FLAGS]\n")
        print("\n".join(f"  {command:9} {summary}" for command, summary in _COMMANDS.items()))
        print("\n`mlcompopt COMMAND --help` lists a command's flags.")
        sys.exit(0)
    if name == "--version":
        from importlib.metadata import version

        print(f"mlcompopt {version('mlcompopt')}")
        sys.exit(0)
    if name not in _COMMANDS:
        hint = "".join(f" Did you mean {n}?" for n in difflib.get_close_matches(name, _COMMANDS, 1))
        fail(f"There is no command {name!r}.{hint} `mlcompopt --help` lists them.", 2)
    if sys.platform != "linux":
        fail("mlcompopt runs on Linux only. Use a Linux container, a virtual machine or WSL 2.")
    run_command(name, arguments)


def _leave_at_once(number: int, _: object) -> None:
    """Before a command runs there is nothing to clean up, and an import could wrap an exception."""
    os.write(2, b"mlcompopt: Interrupted.\n")
    os._exit(128 + number)
