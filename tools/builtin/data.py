"""The Debian packages that the builtin policies are made on, as programs for four targets.

Each is a lean build of a sample of the package's sources, linked by lld with sections collected and
folded. The link keeps the public functions that no other file of the sample calls, as a program
that used all of a library would. Calls that lead out of the sample go to address 0.

Needs libstdc++-12-dev-arm64-cross, libstdc++-12-dev-riscv64-cross, gcc-arm-none-eabi and
libstdc++-arm-none-eabi-dev for their headers, and llvm-nm.
"""

import argparse
import contextlib
import os
import random
import shlex
import shutil
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from mlcompopt import api
from mlcompopt.base.files import file_digest
from mlcompopt.corpus import Corpus, Module, open_corpus
from mlcompopt.corpus.database import Entry
from mlcompopt.corpus.description import DESCRIPTION
from mlcompopt.corpus.extract import extract
from mlcompopt.corpus.modules import Storage
from mlcompopt.corpus.steps import CLANG, CONTENTS, LLD, BuildGraph, Commands, Input, Places, Step
from mlcompopt.corpus.writer import write_description
from mlcompopt.pool import usable_cpu_count
from mlcompopt.toolchains.builtin import Target, target_of
from mlcompopt.toolchains.configuration import Kind
from mlcompopt.toolchains.invocation import Tool
from mlcompopt.toolchains.llvm.clang import Clang, find_toolchain
from tools.programs.debian import source_of
from tools.programs.recipes import CORTEX_M4F, LEAN, SECTIONS, cortex_flags, run

_MAX_FILES, _MAX_SOURCE_BYTES, _MAX_FILE_BYTES = 12, 220_000, 110_000
_NOT_PRODUCT = (
    "*test.*",
    "*_test*",
    "*-test*",
    "test_*",
    "*_benchmark.*",
    "*_main.*",
    "*-all.cc",
    "*win*",
)
_FROM_THE_COMPILER = {"bcmp", "_Unwind_Resume", "__cxa_end_cleanup"}
_TRIPLES = {
    "x86-64": "x86_64-pc-linux-gnu",
    "AArch64": "aarch64-linux-gnu",
    "RISC-V": "riscv64-linux-gnu",
    "Cortex-M": "arm-none-eabi",
    "RV32": "riscv32-unknown-elf",
}
_RV32 = ["-march=rv32imac", "-mabi=ilp32", "-isystem/usr/include/newlib"]


@dataclass(frozen=True)
class Package:
    """Each field but the first is a list of words. Paths lead from the package's folder."""

    target: str
    sources: str
    flags: str = ""
    stubs: str = ""
    """Headers that the package's own build writes, and that may as well be empty."""

    @property
    def family(self) -> Target:
        return target_of(_TRIPLES[self.target])

    @property
    def is_bare(self) -> bool:
        """Whether it is C++ without exceptions, whose lean build has no unwind tables."""
        return _BARE in self.flags


_BARE = "-fno-exceptions -fno-rtti"
_ARIA2 = (
    "-Isrc -Isrc/includes -Ilib -includestdint.h -DCXX11_OVERRIDE=override -DHAVE_SYS_SOCKET_H "
    "-DHAVE_A2_STRUCT_TIMESPEC -DHAVE_NETDB_H -DHAVE_GETADDRINFO -DHAVE_GAI_STRERROR "
    "-DHAVE_NETINET_IN_H"
)
_CPPUNIT = "-Iinclude -DCPPUNIT_HAVE_NAMESPACES -DCPPUNIT_HAVE_SSTREAM -DCPPUNIT_HAVE_RTTI"
TRAINING = {
    "abseil": Package("AArch64", "absl/strings/*.cc absl/time/*.cc absl/status/*.cc", _BARE),
    "aria2": Package("x86-64", "src/[DHU]*.cc", _ARIA2),
    "benchmark": Package("x86-64", "src/*.cc", "-Iinclude -DHAVE_POSIX_REGEX"),
    "box2d": Package("Cortex-M", "src/*/*.cpp", f"-Iinclude {_BARE}"),
    "capnproto": Package("AArch64", "src/kj/[a-t]*.c++", "-Isrc"),
    "catch2": Package("x86-64", "include/internal/*.cpp"),
    "cppcheck": Package("x86-64", "lib/*.cpp", "-Ilib -Iexternals/simplecpp"),
    "cpputest": Package(
        "Cortex-M", "src/CppUTest*/*.cpp", f"-Iinclude -DCPPUTEST_STD_CPP_LIB_DISABLED {_BARE}"
    ),
    "draco": Package(
        "Cortex-M",
        "src/draco/mesh/*.cc src/draco/core/*.cc src/draco/metadata/*.cc",
        f"-Isrc {_BARE}",
        "draco/draco_features.h",
    ),
    "flatbuffers": Package("RISC-V", "src/idl_gen_[fgjlt]*.cpp src/reflection.cpp", "-Iinclude"),
    "fmtlib": Package("Cortex-M", "src/format.cc", f"-Iinclude {_BARE}"),
    "googletest": Package(
        "x86-64",
        "google*/src/*.cc",
        "-Igoogletest -Igoogletest/include -Igooglemock -Igooglemock/include",
    ),
    "hunspell": Package("RISC-V", "src/hunspell/*.cxx", "-DBUILDING_LIBHUNSPELL"),
    "jsonnet": Package("x86-64", "core/[dlps]*.cpp", "-Iinclude"),
    "leveldb": Package(
        "x86-64", "db/*.cc table/*.cc", f"-Iinclude -DLEVELDB_PLATFORM_POSIX {_BARE}"
    ),
    "libebml": Package("AArch64", "src/*.cpp", "-DEBML_DLL_API=", "ebml_export.h"),
    "libsquish": Package("Cortex-M", "*.cpp", _BARE),
    "meshoptimizer": Package("RISC-V", "src/*.cpp", _BARE),
    "minisat2": Package("x86-64", "minisat/*/[OS]*.cc minisat/simp/Main.cc", "-std=c++98"),
    "muparser": Package("AArch64", "src/muParser[BCEI.]*pp src/muParserTo*.cpp", "-Iinclude"),
    "patchelf": Package("x86-64", "src/patchelf.cc"),
    "protobuf": Package("RISC-V", "src/google/protobuf/[a-w]*.cc", f"-Isrc {_BARE}"),
    "soundtouch": Package("Cortex-M", "source/SoundTouch/[A-Z]*.cpp", "-Iinclude"),
    "spirv-cross": Package("x86-64", "spirv_cfg.cpp spirv_*parse*.cpp spirv_reflect.cpp"),
    "tinyobjloader": Package("x86-64", "tiny_obj_loader.cc loader_example.cc"),
    "tinyxml": Package("Cortex-M", "tiny*.cpp", f"-DTIXML_USE_STL {_BARE}"),
    "zpaq": Package("AArch64", "zpaq.cpp", "-Dunix -DNOJIT"),
    "brotli": Package("AArch64", "c/dec/*.c c/enc/[b-m]*.c", "-Ic/include"),
    "hiredis": Package("x86-64", "[a-r]*.c sds.c"),
    "jq": Package("x86-64", "src/[ce]*.c src/jv*.c", "-DIEEE_8087 -D_GNU_SOURCE"),
    "libtommath": Package("RISC-V", "bn_mp_[d-p]*.c"),
    "libyaml": Package("RISC-V", "src/[del-w]*.c", "-Iinclude"),
    "mbedtls": Package("Cortex-M", "library/[a-m]*.c", "-Iinclude"),
    "nanopb": Package("Cortex-M", "pb_*.c"),
    "tree": Package("x86-64", "*.c", "-D_GNU_SOURCE"),
    "zlib": Package("Cortex-M", "[acditu]*.c zutil.c"),
}
VALIDATION = {
    "cadical": Package("AArch64", "src/[a-e]*.cpp", "-DNBUILD"),
    "cppunit": Package("RISC-V", "src/cppunit/[PTX]*.cpp", _CPPUNIT, "cppunit/config-auto.h"),
    "fasttext": Package("x86-64", "src/[a-dl-v]*.cc"),
    "gddrescue": Package("x86-64", "[a-cf-r]*.cc", '-DPROGVERSION="1"'),
    "libpolyclipping": Package("Cortex-M", "cpp/clipper.cpp"),
    "re2": Package("x86-64", "re2/*.cc", _BARE),
    "libdeflate": Package("Cortex-M", "lib/*.c"),
    "picosat": Package("x86-64", "app.c main.c picosat.c"),
}
PACKAGES = TRAINING | VALIDATION


def among(packages: Mapping[str, Package], targets: Collection[Target]) -> list[str]:
    return [name for name, package in packages.items() if package.family in targets]


def program_of(name: str, kind: Kind, work: Path, toolchain: Clang, target: str = "") -> Corpus:
    """The package's corpus for this kind of build, and for its own target or that one."""
    label = f"{name}.{target}" if target else name
    folder = work / "corpora" / kind / label
    if not (folder / DESCRIPTION).exists():
        shutil.rmtree(folder, ignore_errors=True)
        modules = _modules(name, target or PACKAGES[name].target, label, work, toolchain).modules
        _write_program(modules, kind, folder, toolchain)
    return open_corpus(folder)


def gcc_program_of(name: str, work: Path) -> Corpus:
    """The package's sample as GCC builds it for a Cortex-M4F, with every function kept."""
    folder, source = work / "corpora" / "gcc" / name, source_of(name, work)
    if not (folder / DESCRIPTION).exists():
        (build := work / "gcc" / name).mkdir(parents=True, exist_ok=True)
        command = ["arm-none-eabi-gcc", *CORTEX_M4F, "-Os", *_own_flags(name, work), "-nostdlib"]
        command += map(str, _sample(source, PACKAGES[name].sources.split()))
        command += ["-Wl,--unresolved-symbols=ignore-all,--entry=0", "-o", str(build / "app")]
        with contextlib.chdir(source):
            api.extract(
                output_dir=folder,
                build_command=shlex.join(command),
                clean_command=shlex.join(["rm", "-f", str(build / "app")]),
                program=build / "app",
            )
    return open_corpus(folder)


def _own_flags(name: str, work: Path) -> list[str]:
    package, stubs = PACKAGES[name], work / "corpora" / "stubs" / name
    for header in package.stubs.split():
        (stubs / header).parent.mkdir(parents=True, exist_ok=True)
        (stubs / header).touch()
    return [*SECTIONS, *LEAN, "-I.", f"-I{stubs}", *package.flags.split()]


def _modules(name: str, target: str, label: str, work: Path, toolchain: Clang) -> Corpus:
    folder, source = work / "corpora" / "modules" / label, source_of(name, work)
    if not (folder / DESCRIPTION).exists():
        flags = cortex_flags() if target == "Cortex-M" else ["-Oz", f"--target={_TRIPLES[target]}"]
        flags += [*(_RV32 if target == "RV32" else ()), *_own_flags(name, work)]
        entries = [
            Entry(str(source), str(path), ("clang", *flags, "-c", str(path)))
            for path in _sample(source, PACKAGES[name].sources.split())
        ]
        for skipped in extract(entries, folder, toolchain).skipped:
            print(f"{name}: left out {Path(skipped.file).name}: {skipped.reason[:300]}")
    return open_corpus(folder)


def _sample(source: Path, patterns: Sequence[str]) -> list[Path]:
    """A seeded choice of files, small enough for an LTO link to take a few seconds."""
    found = {path.resolve() for pattern in patterns for path in source.glob(pattern)}
    files = sorted(path for path in found if not any(map(path.match, _NOT_PRODUCT)))
    if len(files) <= 4:
        return files
    random.Random(0).shuffle(files)
    chosen, room = list[Path](), _MAX_SOURCE_BYTES
    for path in files:
        if len(chosen) < _MAX_FILES and (size := path.stat().st_size) <= min(room, _MAX_FILE_BYTES):
            chosen.append(path)
            room -= size
    return sorted(chosen)


def _write_program(modules: Sequence[Module], kind: Kind, folder: Path, toolchain: Clang) -> None:
    """Shares the bitcode between the kinds, where `extract` would parse the sources for each."""
    storage = Storage(folder)
    (folder / CONTENTS).mkdir(parents=True)

    def compile_step(number: int, module: Module) -> Step:
        copy, output = Module(module.name, storage), folder / f"{number}.o"
        assert module.bitcode and module.command_file and copy.bitcode and copy.command_file
        copy.bitcode.parent.mkdir(parents=True, exist_ok=True)
        os.link(module.bitcode, copy.bitcode)
        lto = f"-flto={kind}\0" if kind.has_lto else ""
        copy.command_file.write_bytes(module.command_file.read_bytes() + lto.encode())
        run([*toolchain.clang, *copy.command().argv(str(copy.bitcode), "", str(output), kind)])
        digest = file_digest(output).hex()[:32]
        output.rename(storage.file(digest))
        step = Step([CLANG], "/", {}, [], {f"/{output.name}": digest}, tool=Tool.CLANG)
        step.sources, step.module, step.is_split = [f"/{module.name}"], module.name, True
        return step

    with ThreadPoolExecutor(usable_cpu_count()) as threads:
        steps = list(threads.map(compile_step, range(len(modules)), modules))
    objects = [Input(*each, n) for n, step in enumerate(steps) for each in step.outputs.items()]
    arguments = ["--gc-sections", "--icf=all", "--eh-frame-hdr", "--entry=0"]
    arguments += [
        "--unresolved-symbols=ignore-all",
        "--noinhibit-exec",
        "--allow-multiple-definition",
    ]
    roots, missing = _symbols(modules, toolchain)
    arguments += [f"--undefined={symbol}" for symbol in sorted(roots)]
    # Lld would send a call of one to the next instruction, which can look like a recursion.
    arguments += [f"--defsym={symbol}=0" for symbol in sorted(missing)]
    argv = [LLD, "--error-limit=0", *arguments, *(each.path[1:] for each in objects), "-o", "app"]
    link = Step(argv, "/", {}, objects, {"/app": ""}, tool=Tool.LINKER, links=True)
    BuildGraph(
        commands=Commands((), (), "/", {}),
        program=f"/{folder.name}",
        steps=[*steps, link],
        image=(len(steps), "/app"),
        linked=(len(steps), "/app"),
        places=Places(),
        kind=kind,
        compiler=[toolchain.request],
        banner="",
        compiler_version=toolchain.version,
        target="",
        links=["app"],
    ).save(folder)
    write_description(storage, [module.name for module in modules])


def _symbols(modules: Sequence[Module], toolchain: Clang) -> tuple[set[str], set[str]]:
    """The strong functions that no other module calls, and the symbols that none defines."""
    nm = run([*toolchain.driver, "-print-prog-name=llvm-nm"]).strip()
    listing = run([nm, "--format=posix", "--quiet", *(module.bitcode for module in modules)])
    rows = [words for line in listing.splitlines() if len(words := line.split()) > 1]
    wanted = {row[0] for row in rows if row[1] == "U"}
    defined = {row[0] for row in rows if row[1] != "U"}
    roots = {row[0] for row in rows if row[1] == "T"} - wanted
    return roots, (wanted | _FROM_THE_COMPILER) - defined


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=PACKAGES)
    parser.add_argument("--work_dir", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--kind", type=Kind, default=Kind.NO_LTO)
    flags = parser.parse_args()
    for name in flags.names:
        print(program_of(name, flags.kind, flags.work_dir, find_toolchain("clang-22")).path)


if __name__ == "__main__":
    main()
