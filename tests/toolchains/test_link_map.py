import subprocess

import pytest

from mlcompopt.toolchains.functions import places_of
from mlcompopt.toolchains.link_map import own_map, read_map
from tests.support import require


@pytest.mark.parametrize("linker", ["bfd", "gold", "lld"])
def test_each_linkers_map_gives_the_members_that_were_taken(tmp_path, linker):
    name = "a_function_with_a_name_that_takes_a_line_of_its_own"
    (tmp_path / "used.c").write_text(f"int zeros[99]; int {name}(int n) {{ return zeros[n]; }}")
    (tmp_path / "idle.c").write_text("int idle(void) { return 1; }")
    (tmp_path / "main.c").write_text(f"int {name}(int); int main(int n) {{ return {name}(n); }}")
    clang = f"{require('clang-22')} -w -g -Oz -ffunction-sections -fno-asynchronous-unwind-tables"
    steps = (
        f"{clang} -c *.c && mkdir 'my (libs)' && ar rcs 'my (libs)/libx.a' used.o idle.o && "
        f"{clang} -fuse-ld={linker} main.o my*/libx.a -Wl,-Map=map -o app"
    )
    subprocess.run(steps, shell=True, cwd=tmp_path, check=True)
    binary = (tmp_path / "app").read_bytes()
    ((address, length),) = places_of(binary)[name]
    sections = read_map((tmp_path / "map").read_bytes()).sections
    (code,) = (each for each in sections if each.name == f".text.{name}")
    assert (code.member, code.output, code.address) == (("libx.a", "used.o"), ".text", address)
    assert length - 8 <= code.size <= length
    assert not any("idle.o" in each.file for each in sections)


@pytest.mark.parametrize(
    "words", ["-Wl,-Map=a.map", "-Wl,--gc-sections,-Map,a.map", "-Xlinker --Map -Xlinker a.map"]
)
def test_a_builds_own_map_is_found(words):
    assert own_map(["cc", *words.split(), "a.o"]) == "a.map"
