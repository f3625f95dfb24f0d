"""Makes corpora of real projects from Debian's source packages.

    tools/debian.py --cache_dir=DIR [--clang_path=CLANG] [NAME...]

Needs apt, dpkg-dev, cmake and g++. It needs no root and changes nothing outside DIR.
"""

import argparse
import fcntl
import shutil
import subprocess
import sys
from pathlib import Path

from mlcompopt.base.errors import UserError
from mlcompopt.corpus.database import Entry, read_database
from mlcompopt.corpus.extract import extract
from mlcompopt.corpus.reader import DESCRIPTION
from mlcompopt.toolchains.llvm.clang import find_toolchain

# Per project: its CMake settings, and the targets that are the product. Each source is in one of
# these targets only, so a corpus links like the real library or program.
PROJECTS = {
    "googletest": ([], ["gtest", "gmock"]),
    "libjsoncpp": (["JSONCPP_WITH_TESTS=OFF", "BUILD_OBJECT_LIBS=OFF"], ["jsoncpp_static"]),
    "leveldb": (["LEVELDB_BUILD_TESTS=OFF", "LEVELDB_BUILD_BENCHMARKS=OFF"], ["leveldb"]),
    "double-conversion": ([], ["double-conversion"]),
    "libyaml": ([], ["yaml"]),
    "json-c": (["DISABLE_WERROR=ON"], ["json-c"]),
    "c-ares": (["CARES_BUILD_TOOLS=OFF"], ["c-ares"]),
    "benchmark": (["BENCHMARK_ENABLE_TESTING=OFF", "GIT_VERSION=0.0.0"], ["benchmark"]),
    "re2": (["RE2_BUILD_TESTING=OFF"], ["re2"]),
    "ninja-build": ([], ["libninja", "libninja-re2c", "ninja"]),
    "yaml-cpp": (["YAML_CPP_BUILD_TESTS=OFF", "YAML_CPP_BUILD_TOOLS=OFF"], ["yaml-cpp"]),
    "zlib": ([], ["zlibstatic"]),
}
# Left out of the corpora: data that Debian strips or the build generates, and code that needs it.
_GENERATED = {
    "re2": ["re2/perl_groups.cc", "re2/unicode_casefold.cc", "re2/unicode_groups.cc"],
    "ninja-build": ["src/browse.cc"],
    "zlib": ["win32/zlib1.rc"],
}
_FOR_ALL = [
    "CMAKE_BUILD_TYPE=MinSizeRel",
    "CMAKE_C_FLAGS_MINSIZEREL=-Os -DNDEBUG",
    "CMAKE_CXX_FLAGS_MINSIZEREL=-Os -DNDEBUG",
    "CMAKE_EXPORT_COMPILE_COMMANDS=ON",
    "CMAKE_POLICY_VERSION_MINIMUM=3.5",
    "BUILD_SHARED_LIBS=OFF",
    "BUILD_TESTING=OFF",
]


def corpus_of(name: str, cache_dir: Path, clang_path: str | None = None) -> Path:
    """Returns `cache_dir/name`, a corpus at `-Oz`, which is made once per compiler."""
    if name not in PROJECTS:
        raise UserError(f"There is no project {name!r}. Choose from {', '.join(PROJECTS)}.")
    toolchain = find_toolchain(clang_path)
    cache_dir = cache_dir.absolute()
    corpus, work = cache_dir / name, cache_dir / ".work" / name
    work.mkdir(parents=True, exist_ok=True)
    with (work.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        stamp = work / "compiler"
        if (corpus / DESCRIPTION).exists() and _text(stamp) == toolchain.identity:
            return corpus
        stamp.unlink(missing_ok=True)
        # GCC, which configured the build, took -Oz only from version 12.
        result = extract(entries_of(name, cache_dir), corpus, toolchain, level="-Oz")
        if result.skipped:
            raise UserError(f"{name}: {result.skipped[0].file}: {result.skipped[0].reason}")
        stamp.write_text(toolchain.identity)
    return corpus


def entries_of(name: str, cache_dir: Path) -> list[Entry]:
    """Configures a project, and returns the compiles of its product code."""
    work = cache_dir.absolute() / ".work" / name
    settings, targets = PROJECTS[name]
    source, build = source_of(name, cache_dir), work / "build"
    left_out = [(source / file).resolve() for file in _GENERATED.get(name, [])]
    for path in left_out:  # CMake wants them to exist.
        path.parent.mkdir(exist_ok=True)
        path.touch()
    defines = [f"-D{setting}" for setting in _FOR_ALL + settings]
    _run(["cmake", "-S", str(source), "-B", str(build), *defines], work)
    return [
        entry
        for entry in read_database(build / "compile_commands.json")
        if any(f"CMakeFiles/{t}.dir/" in word for word in entry.words() for t in targets)
        and Path(entry.file) not in left_out
    ]


def source_of(name: str, cache_dir: Path) -> Path:
    """Fetches and unpacks a source package, with Debian's patches applied."""
    work = cache_dir.absolute() / ".work" / name
    source = work / "source"
    if not source.exists():
        work.mkdir(parents=True, exist_ok=True)
        download = work / "download"
        shutil.rmtree(download, ignore_errors=True)
        download.mkdir()
        apt = _private_apt(work.parent / "apt")
        _run([*apt, "source", "--only-source", "--download-only", name], download)
        (control,) = download.glob("*.dsc")
        _run(["dpkg-source", "--extract", control.name, "source"], download)
        (download / "source").rename(source)
    return source


def _private_apt(state: Path) -> list[str]:
    """An apt-get that sees the source packages of this machine's own Debian archives."""
    settings = {
        "Dir::Etc::SourceList": state / "sources.list",
        "Dir::Etc::SourceParts": state / "none",
        "Dir::State::Lists": state / "lists",
        "Dir::Cache": state / "cache",
    }
    # Hooks in the machine's settings would refresh system-wide caches after our update.
    no_hooks = state / "apt.conf"
    apt = ["apt-get", "-c", str(no_hooks), *(f"-o{key}={path}" for key, path in settings.items())]
    if not (state / "updated").exists():
        for folder in ("none", "lists/partial", "cache"):
            (state / folder).mkdir(parents=True, exist_ok=True)
        no_hooks.write_text("#clear APT::Update;\n")
        line = "deb-src $(REPO_URI) $(RELEASE) main"
        listing = _run(["apt-get", "indextargets", "--format", line, "Label: Debian"], state)
        if not listing.strip():
            raise UserError("apt knows no Debian archive. Use Debian, and run apt-get update.")
        (state / "sources.list").write_text("\n".join(sorted(set(listing.splitlines()))) + "\n")
        _run([*apt, "update", "--error-on=any"], state)
        (state / "updated").touch()
    return apt


def _text(path: Path) -> str:
    return path.read_text() if path.exists() else ""


def _run(argv: list[str], folder: Path) -> str:
    if shutil.which(argv[0]) is None:
        raise UserError(f"{argv[0]} is missing. On Debian: apt install dpkg-dev cmake g++ make")
    done = subprocess.run(argv, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise UserError(f"{' '.join(argv)} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(PROJECTS)}")
    parser.add_argument("--cache_dir", type=Path, required=True)
    parser.add_argument("--clang_path")
    flags = parser.parse_args()
    try:
        for name in flags.names or PROJECTS:
            print(corpus_of(name, flags.cache_dir, flags.clang_path), flush=True)
    except UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
