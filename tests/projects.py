"""A small real program, built as a user would: C and C++, assembly, and a static library."""

import dataclasses
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

from mlcompopt.corpus import open_corpus
from mlcompopt.corpus.builds import DatabaseCapture
from mlcompopt.toolchains.configuration import Configuration, Kind
from tests import programs
from tests.deploy.helpers import LAUNCHER, run
from tests.support import require

KINDS = {"plain": [], "thin": ["-flto=thin"], "full": ["-flto"]}
SECTIONS = ["-ffunction-sections", "-fdata-sections"]
COLLECTED = ["-fuse-ld=lld", "-Wl,--gc-sections", "-Wl,--icf=all"]
COMMON = ["-Oz", "-fwrapv", "-fno-exceptions"]
CORTEX_M = ["--target=thumbv7em-none-eabi", "-ffreestanding"]
BOARD = Path(__file__).parents[1] / "tools" / "programs" / "firmware"
MODULES = {"main.cpp", "support.c", "unit1.cpp", "lib/unit2.cpp", "lib/unit3.cpp"}

_SUPPORT = """
static long pool[4096], used;
long total;
void* take(unsigned long size) { long* start = pool + used; used += size / 4 + 1; return start; }
void note(long value) { total = total * 31 + value; }
"""


def write_sources(folder):
    """The program exits with a checksum. It leaves some functions unused, and all of unit4."""
    (folder / "lib").mkdir(parents=True)
    declarations, calls = [], []
    for seed in range(1, 5):
        text = programs.source(seed)
        (folder / ("unit1.cpp" if seed == 1 else f"lib/unit{seed}.cpp")).write_text(text)
        for name, kind in re.findall(r"long (f\w+)\(Vec<(\w+)>", text)[: 3 * (seed < 4)]:
            declarations.append(f"long {name}(Vec<{kind}>&, long, long);")
            calls.append(f"{{ Vec<{kind}> v; note({name}(v, seven, total & 15)); }}")
    (folder / "support.c").write_text(_SUPPORT)
    (folder / "seven.s").write_text(
        '.section .note.GNU-stack,"",%progbits\n.data\n.balign 4\n.globl seven\nseven: .long 7\n'
    )
    (folder / "main.cpp").write_text(
        programs.source(0).partition("inline long")[0]
        + 'extern "C" { extern long total; extern int seven; void note(long);\n'
        + "void* take(unsigned long); int main(); }\n"
        + "void sink(long value) { note(value); }\n"
        + "void* grab(unsigned long size) { return take(size); }\n"
        + "\n".join([*declarations, "int main() {", *calls, "return total & 63; }", ""])
    )


@dataclasses.dataclass
class Project:
    """Its commands run in `folder`, and write `app` there."""

    folder: Path
    kind: str = "plain"
    clang: str = "clang-22"
    flags: list = dataclasses.field(default_factory=lambda: SECTIONS)
    link_flags: list = dataclasses.field(default_factory=lambda: COLLECTED)
    firmware: bool = False
    more_c: str = ""

    def __post_init__(self):
        require(self.clang)
        if not (self.folder / "lib").exists():
            write_sources(self.folder)
            (self.folder / "support.c").write_text(_SUPPORT + self.more_c)
        self.common = [self.clang, *COMMON, *KINDS[self.kind], *self.flags]
        self.sources = ["main.cpp", "support.c", "unit1.cpp", "seven.s"]
        if self.firmware:
            for name in ("startup.c", "board.ld"):
                (self.folder / name).write_bytes((BOARD / name).read_bytes())
            self.common += CORTEX_M
            self.sources.append("startup.c")
            self.link_flags = [*self.link_flags, "-nostdlib", "-Tboard.ld"]
        objects = [f"{source}.o" for source in self.sources]
        self.link = [*self.common, *objects, "-L.", "-lunits", *self.link_flags, "-o", "app"]
        self.app = self.folder / "app"

    def build(self, policy=None, compile_flags=(), link_flags=(), check=True, script=None):
        """Builds from clean, through the launcher if there is a policy. Returns what was said."""
        start, said, entries = [LAUNCHER] if policy else [script] if script else [], "", []
        members = [f"lib/unit{seed}.cpp" for seed in (2, 3, 4)]
        for source in (*self.sources, *members):
            argv = [*self.common, "-c", source, "-o", f"{source}.o"]
            entries.append({"directory": str(self.folder), "file": source, "arguments": argv})
            extra = compile_flags(source) if callable(compile_flags) else compile_flags
            said += run(*start, *argv, *extra, cwd=self.folder, policy=policy).stderr
        (self.folder / "compile_commands.json").write_text(json.dumps(entries))
        for old in (self.folder / "libunits.a", self.app):
            old.unlink(missing_ok=True)
        run(
            *(["gcc-ar", "rcs"] if "clang" not in self.clang else ["llvm-ar", "rcS"]),
            "libunits.a",
            *(f"{m}.o" for m in members),
            cwd=self.folder,
        )
        link = [*start, *self.link, *link_flags]
        return said + run(*link, cwd=self.folder, policy=policy, check=check).stderr

    def extract(self, corpus, **options):
        link = shlex.join(self.link)
        capture = DatabaseCapture(self.folder, link_command=link, **options)
        self.extraction = capture.extract(corpus, workers=1)
        return open_corpus(corpus)

    def runner(self):
        """The start of a command that runs a binary of this program."""
        board = ["-M", "mps2-an386", "-display", "none", "-nic", "none", "-semihosting", "-kernel"]
        return [require("qemu-system-arm"), *board] if self.firmware else []

    def result(self):
        return subprocess.run([*self.runner(), self.app], capture_output=True).returncode

    def check_command(self):
        """Passes for a binary that gives the same result as the one that is built now."""
        code = f"import subprocess, sys; exit(subprocess.call(sys.argv[1:]) != {self.result()})"
        return shlex.join(
            [
                sys.executable,
                "-S",
                "-c",
                f"from sys import exit; {code}",
                *self.runner(),
                "{program}",
            ]
        )


def size(binary):
    """Text plus data, by llvm-size. A firmware's is the length of its image, padding included."""
    if b"elf32-littlearm" in subprocess.check_output([require("llvm-objdump"), "-f", binary]):
        return len(subprocess.check_output([require("llvm-objcopy"), "-Obinary", binary, "-"]))
    text, data = subprocess.check_output([require("llvm-size"), binary]).split()[6:8]
    return int(text) + int(data)


def network_policy(kind, limit=60, **config):
    config = Configuration(kind, pipeline=Kind(kind).network_pipeline, **config)
    return dataclasses.replace(programs.cost_policy(limit), config=config)
