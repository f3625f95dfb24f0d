"""Measures opening large corpora, and how faithfully extraction keeps real projects' sizes.

tools/bench_corpus.py [--modules N...] [--cache_dir=DIR --projects NAME...]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mlcompopt.corpus import open_corpus
from mlcompopt.corpus.database import invocation_of
from mlcompopt.corpus.extract import extract
from mlcompopt.toolchains.elf import object_size
from mlcompopt.toolchains.llvm.clang import Clang, find_toolchain
from tools.programs import debian

# A process of its own, so that the peak is that of opening alone, with Python's start included.
_OPEN = """
import pathlib, sys
from mlcompopt.corpus import open_corpus
assert len(open_corpus(pathlib.Path(sys.argv[1])).modules) == int(sys.argv[2])
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def opening(count: int, folder: Path) -> str:
    """Opening reads only the description, so the modules' files need not exist."""
    names = [f"obj/third_party/part{n // 200}/src/core/source_file_{n}.cc.o" for n in range(count)]
    description = {"modules": names, "has_thinlto": False}
    (folder / "corpus_description.json").write_text(json.dumps(description, indent=2))
    start = time.perf_counter()
    kibibytes = int(subprocess.check_output([sys.executable, "-c", _OPEN, folder, str(count)]))
    return f"| {count:,} | {time.perf_counter() - start:.2f} | {kibibytes * 1024 / 1e6:.0f} |"


def extraction(name: str, cache_dir: Path, toolchain: Clang, folder: Path) -> str:
    entries = debian.entries_of(name, cache_dir)
    start = time.perf_counter()
    extract(entries, folder / name, toolchain, level="-Oz")
    seconds = time.perf_counter() - start
    output = folder / "out.o"

    def size(argv: list[str], directory: str | Path) -> int:
        subprocess.run(argv, cwd=directory, check=True)
        return object_size(output.read_bytes())

    own, ours = [], []
    for entry, module in zip(entries, open_corpus(folder / name).modules, strict=True):
        flags = [*invocation_of(entry).flags, "-Oz", "-w", "-o", str(output)]
        own.append(size([*toolchain.driver, *flags], entry.directory))
        argv = module.command().argv(module.bitcode, None, output)
        ours.append(size([*toolchain.clang, *argv], folder))
    same = sum(a == b for a, b in zip(own, ours, strict=True))
    return f"| {name} | {seconds:.1f} | {same} of {len(own)} | {sum(own):,} | {sum(ours):,} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--modules", type=int, nargs="*", default=[30_000, 100_000, 300_000])
    parser.add_argument("--projects", nargs="*", default=[], choices=debian.PROJECTS)
    parser.add_argument("--cache_dir", type=Path, help="keeps the projects' sources")
    parser.add_argument("--clang_path", default="wheel")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if flags.modules:
            print("| modules | seconds to start and open | peak MB |\n| ---: | ---: | ---: |")
        for count in flags.modules:
            print(opening(count, folder), flush=True)
        if flags.projects:
            print("\n| project | seconds to extract | same size | from source | from the corpus |")
            print("| --- | ---: | ---: | ---: | ---: |")
        for name in flags.projects:
            toolchain = find_toolchain(flags.clang_path)
            print(extraction(name, flags.cache_dir or folder / "cache", toolchain, folder))


if __name__ == "__main__":
    main()
