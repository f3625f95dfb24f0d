"""Counts the instructions that a program executes under the user's workload.

Times on a shared machine are too noisy to compare, and counts repeat. A program for this machine
runs under Valgrind. Any other is taken to run under qemu, which is given a plugin that counts.
"""

import dataclasses
import functools
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.measure.worker.checking import Check, CheckFailedError, run_check
from mlcompopt.toolchains.llvm.wheel import wheel_dir, wheel_driver
from mlcompopt.toolchains.process import run_tool

_QEMU = re.compile(r"qemu-(?!img|io|nbd|ga|pr-helper|storage)[\w-]+")
_WITH_OTHER_CALLBACKS = (11, 1)
"""The first qemu with version 7 of the interface for plugins."""

Counts = Mapping[str | int, int]
"""Instructions by the symbol of a function from Valgrind, and by their address from qemu."""


def count_instructions(
    workload: Check, image: Path, name: str, folder: Path, limit: float | None
) -> Counts:
    """Runs the workload on a copy of `image` with that name, in the scratch `folder`."""
    for part in ("counts", "path", "real", "run"):
        (folder / part).mkdir()
    names_qemu = any(_QEMU.fullmatch(os.path.basename(word)) for word in workload.argv)
    if _machine(image) == _machine(Path(sys.executable)) and not names_qemu:
        image = _under_valgrind(image, name, folder)
    else:
        workload = _with_plugin(workload, folder)
    run_check(workload, image, folder / "run" / name, limit)
    counts = sum(map(_read_counts, (folder / "counts").iterdir()), Counter[str | int]())
    if not counts:
        raise CheckFailedError(
            f"the workload never ran {name} to its end, neither directly nor under a qemu from PATH"
        )
    return counts


def _read_counts(file: Path) -> Counter[str | int]:
    """Valgrind writes `fn=SYMBOL` and then `LINE COUNT`s, and the plugin `ADDRESS COUNT`s."""
    counts, function = Counter[str | int](), ""
    for line in re.sub(r"(?m)^calls=.*\n.*", "", os.fsdecode(file.read_bytes())).splitlines():
        if line.startswith("fn="):
            function = line[3:]
        elif line[:1].isdigit():
            place, count, *_ = *line.split(), "0"
            counts[function or int(place)] += int(count)
    return counts


def _machine(path: Path) -> bytes:
    """An ELF file's magic, word size, byte order and machine."""
    with path.open("rb") as file:
        header = file.read(20)
    return header[:6] + header[18:]


def _under_valgrind(image: Path, name: str, folder: Path) -> Path:
    """A script that the workload can run in place of the program."""
    if not (valgrind := shutil.which("valgrind")):
        raise UserError("--workload_command counts instructions with Valgrind. Install valgrind.")
    shutil.copyfile(image, real := folder / "real" / name)
    real.chmod(0o755)
    output = str(folder / "counts").replace("%", "%%") + "/%p"
    tool = ["--tool=cachegrind", "--cache-sim=no", f"--cachegrind-out-file={output}"]
    if b"fork" in real.read_bytes():  # A child would count all that its parent has run, again.
        tool = ["--tool=callgrind", "--dump-before=*fork", f"--callgrind-out-file={output}"]
        tool += ["--compress-strings=no", "--compress-pos=no", "--separate-recs=1"]
    tool += ["--demangle=no", "--show-below-main=yes", "--vgdb=no", f"--log-file={os.devnull}"]
    return _script(folder / "wrapper", [valgrind, *tool, str(real)])


def _with_plugin(workload: Check, folder: Path) -> Check:
    """The same command, in which each qemu that is named or found on PATH loads the plugin."""
    places = (Path(place) for place in reversed(os.get_exec_path()))
    found = {p.name: p for place in places for p in place.glob("qemu-*") if _QEMU.fullmatch(p.name)}
    argv = list(workload.argv)
    for number, word in enumerate(argv):
        if os.sep in word and _QEMU.fullmatch(name := os.path.basename(word)):
            found[name], argv[number] = Path(workload.directory, word), name
    # Qemu's options take a comma in a value as two.
    out = str(folder / "counts" / "qemu").replace(",", ",,")
    # The plugin is made for the qemu that the command names, if it names one.
    for name, qemu in sorted(found.items(), key=lambda each: each[0] not in argv):
        if not (plugin := folder / "count.so").exists():
            plugin.write_bytes(_plugin_for(str(qemu)))
        option = f"{str(plugin).replace(',', ',,')},out={out}"
        _script(folder / "path" / name, [str(qemu), "-plugin", option])
    path = os.pathsep.join([str(folder / "path"), *os.get_exec_path()])
    return dataclasses.replace(workload, argv=("env", f"PATH={path}", *argv))


@functools.cache
def _plugin_for(qemu: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="mlcompopt-") as name:
        folder = Path(name)
        found = re.search(rb"version (\d+)\.(\d+)", run_tool([qemu, "--version"], folder))
        release = (int(found[1]), int(found[2])) if found else (0, 0)
        if release >= _WITH_OTHER_CALLBACKS:
            raise CheckFailedError(
                f"{qemu} is qemu {release[0]}.{release[1]}, whose interface for plugins can't be "
                "used to count instructions. Use a qemu from 7.2 to 11.0"
            )
        version = 2 if release >= (9, 0) else 1
        source = resources.files(__package__).joinpath("count_plugin.c").read_bytes()
        (folder / "count.c").write_bytes(source)
        flags = ["-O2", "-fPIC", "-fno-builtin", f"-DAPI_VERSION={version}"]
        run_tool([*wheel_driver(), *flags, "-c", "count.c"], folder)
        run_tool(
            [str(wheel_dir() / "zig"), "ld.lld", "-shared", "count.o", "-o", "count.so"], folder
        )
        return (folder / "count.so").read_bytes()


def _script(path: Path, start: Sequence[str]) -> Path:
    path.write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.join(start)} "$@"\n'))
    path.chmod(0o755)
    return path
