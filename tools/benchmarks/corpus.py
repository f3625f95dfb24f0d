"""Measures the time and the memory that it takes to open a large corpus."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--modules", type=int, nargs="*", default=[30_000, 100_000, 300_000])
    counts = parser.parse_args().modules
    print("| modules | seconds to start and open | peak MB |\n| ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as scratch:
        for count in counts:
            print(opening(count, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
