"""Making corpora by hand, and compiling their modules as a worker does."""

import json
import subprocess
import tempfile
from pathlib import Path

from mlcompopt.corpus.database import read_database
from mlcompopt.corpus.extract import extract
from mlcompopt.toolchains.configuration import Kind
from mlcompopt.toolchains.elf import object_size


def describe(folder, modules, **rest):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "corpus_description.json").write_text(json.dumps({"modules": modules, **rest}))
    return folder


def run(*argv, cwd):
    done = subprocess.run([*map(str, argv)], cwd=cwd, capture_output=True, errors="replace")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compiled(module, toolchain):
    """The module's object under plain clang, which must be all that the compile writes."""
    command = module.command()
    start = toolchain.clang if command.is_cc1 else toolchain.driver
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "out.o")
        paths = str(module.bitcode), str(module.thinlto_index or ""), str(output)
        run(*start, *command.argv(*paths, Kind.NO_LTO), cwd=scratch)
        assert list(Path(scratch).iterdir()) == [output]
        return output.read_bytes()


def size_of(module, toolchain):
    return object_size(compiled(module, toolchain))


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def write_database(build, entries):
    path = build / "compile_commands.json"
    path.write_text(json.dumps([{"directory": str(build), **entry} for entry in entries]))
    return path


def extract_entries(build, entries, toolchain, **options):
    """Extracts into `corpus`, beside `build`."""
    database = read_database(write_database(build, entries))
    return extract(database, build.parent / "corpus", toolchain, **options)
