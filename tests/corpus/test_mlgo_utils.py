"""Corpora written by the real mlgo-utils compile to the sizes of the builds they came from."""

import json
import sys

import pytest

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import FlagEdits, open_corpus
from mlcompopt.corpus.check import check
from mlcompopt.corpus.split import split
from mlcompopt.toolchains.elf import object_size
from mlcompopt.toolchains.llvm.bitcode import is_c
from tests import programs
from tests.corpus.support import compiled, extract_entries, run, size_of, snapshot, write_database
from tests.support import require

UNITS = ("a", "b")
EMBED = ("-Xclang", "-fembed-bitcode=all")
LINK = ("-shared", "a.o", "b.o", "-o", "lib.so")


@pytest.fixture
def build(tmp_path):
    folder = tmp_path / "build"
    folder.mkdir()
    (folder / "a.cpp").write_text(programs.source(1) + "int g(int); int f() { return g(2); }")
    (folder / "b.cpp").write_text(programs.source(2) + "int g(int x) { return x + 1; }")
    return folder


def mlgo(tool, *flags, cwd):
    run(sys.executable, "-m", f"mlgo.corpus.{tool}", *flags, cwd=cwd)


def extract_ir(build, *flags):
    objcopy = f"--llvm_objcopy_path={require('llvm-objcopy')}"
    corpus = build.parent / "corpus"
    mlgo("extract_ir", objcopy, f"--output_dir={corpus}", "--num_workers=1", *flags, cwd=build)
    return corpus


def compile_units(build, toolchain, *flags):
    entries = []
    for unit in UNITS:
        argv = [*toolchain.driver, "-Oz", "-fPIC", *flags, "-c", f"{unit}.cpp", "-o", f"{unit}.o"]
        run(*argv, cwd=build)
        entries.append({"file": f"{unit}.cpp", "arguments": argv})
    return entries


def sizes(corpus, toolchain):
    return {module.name: size_of(module, toolchain) for module in corpus.modules}


def built_sizes(build, suffix):
    return {unit + suffix: object_size((build / (unit + suffix)).read_bytes()) for unit in UNITS}


def test_extract_ir(build, toolchain):
    side_outputs = ["-g", "-gsplit-dwarf", "-MD", "-MF", str(build / "deps.d")]
    database = write_database(build, compile_units(build, toolchain, *EMBED, *side_outputs))
    corpus = open_corpus(extract_ir(build, f"--input={database}", "--input_type=json"))
    compile_units(build, toolchain)
    before = snapshot(build.parent)
    assert sizes(corpus, toolchain) == built_sizes(build, ".o")
    assert b".llvmbc" not in compiled(corpus.modules[0], toolchain)
    assert snapshot(build.parent) == before


def test_c_is_known_by_its_embedded_bitcode(build, wheel):
    (build / "c.c").write_text(programs.c_source(1))
    argv = [*wheel.driver, "-Oz", *EMBED, "-c", "c.c", "-o", "c.o"]
    run(*argv, cwd=build)
    entries = [*compile_units(build, wheel, *EMBED), {"file": "c.c", "arguments": argv}]
    database = write_database(build, entries)
    corpus = open_corpus(extract_ir(build, f"--input={database}", "--input_type=json"))
    assert [module.name for module in corpus.modules if is_c(module.bitcode)] == ["c.o"]


def test_distributed_thinlto(build, wheel):
    compile_units(build, wheel, "-flto=thin")
    run(*wheel.linker, "--thinlto-index-only", *LINK, cwd=build)

    def back_end(unit, *flags):
        index = f"-fthinlto-index={unit}.o.thinlto.bc"
        argv = [*wheel.driver, "-Oz", "-fPIC", index, *flags, "-c", "-x", "ir", f"{unit}.o"]
        argv += ["-o", f"{unit}.native.o"]
        run(*argv, cwd=build)
        return {"file": f"{unit}.o", "arguments": argv}

    embed = ["-mllvm", "-lto-embed-bitcode=post-merge-pre-opt"]
    database = write_database(build, [back_end(unit, *embed) for unit in UNITS])
    corpus = open_corpus(extract_ir(build, f"--input={database}", "--thinlto_build=distributed"))
    for unit in UNITS:
        back_end(unit)
    expected = built_sizes(build, ".native.o")
    build.rename(build.with_name("moved"))
    assert sizes(corpus, wheel) == expected
    assert b".llvmbc" not in compiled(corpus.modules[0], wheel)

    split(corpus, build.parent / "parts", validation=0.5, test=0, seed=0)
    parts = [open_corpus(build.parent / "parts" / name) for name in ("train", "validation")]
    assert sizes(parts[0], wheel) | sizes(parts[1], wheel) == expected


def test_local_thinlto_needs_its_override_filled_in(build, wheel):
    compile_units(build, wheel, "-flto=thin")
    run(*wheel.linker, "--save-temps=import", "--thinlto-emit-index-files", *LINK, cwd=build)
    folder = extract_ir(build, "--thinlto_build=local", f"--obj_base_dir={build}")
    with pytest.raises(UserError, match="still a placeholder"):
        open_corpus(folder)
    description = folder / "corpus_description.json"
    description.write_text(description.read_text().replace('"<UNSPECIFIED>"', '"-Oz", "-fPIC"'))
    build.rename(build.with_name("moved"))
    corpus = open_corpus(folder)
    assert sorted(sizes(corpus, wheel)) == ["a.o", "b.o"]
    assert not any(f.flaw.is_fatal for f in check(corpus, wheel, workers=1, timeout=99).findings)


def test_make_corpus_with_flags_from_either_side(build, wheel):
    compile_units(build, wheel)
    front_end = ["-Oz", "-fPIC", "-c", "-emit-llvm", "-Xclang", "-disable-llvm-passes"]
    run(*wheel.driver, *front_end, "a.cpp", "b.cpp", cwd=build)
    expected = {name[0]: size for name, size in built_sizes(build, ".o").items()}
    for own, added in (("-c -Oz -fPIC", []), ("", ["-Oz", "-fPIC"])):
        flags = [f"--input_dir={build}", "--output_dir=../corpus", f"--default_args={own}"]
        mlgo("make_corpus", *flags, cwd=build)
        assert sizes(open_corpus(build.parent / "corpus", FlagEdits(add=added)), wheel) == expected


def test_combine_training_corpus_takes_ours_beside_its_own(build, wheel):
    database = write_database(build, compile_units(build, wheel, *EMBED))
    root = build.parent / "all"
    root.mkdir()
    extract_ir(build, f"--input={database}").rename(root / "theirs")
    extract_entries(build, json.loads(database.read_text()), wheel)
    (build.parent / "corpus").rename(root / "ours")
    mlgo("combine_training_corpus", f"--root_dir={root}", cwd=build)
    found = sizes(open_corpus(root), wheel)
    assert len(found) == 4
    assert [found[f"ours/{u}.cpp"] for u in UNITS] == [found[f"theirs/{u}.o"] for u in UNITS]
