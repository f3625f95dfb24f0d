"""Under a policy, GCC keeps its refusals, and reads and reports what it does without one."""

import pytest

from mlcompopt import api
from tests.watching import kit

_WORK = """#include <stdio.h>
#include "limit.h"
volatile int noise = 1;
#define BODY noise += x; noise *= x; noise ^= x; noise /= x | 1; return noise
int usual(int x) { BODY; }
int on_stack(int x) { volatile char *p = __builtin_alloca(x); *p = 1; BODY; }
__attribute__((optimize("fast-math"))) float loose(int x) { BODY * 0.3f; }
__attribute__((optimize("O0"))) int plain(int x) { BODY; }
int main(void) {
  printf("%s %d %d\\n", __BASE_FILE__, __INCLUDE_LEVEL__, LIMIT);
  for (int i = 0; i < 2; i++) noise = usual(noise) + on_stack(9) + plain(noise) + loose(noise);
  return !(usual(3) + on_stack(noise & 7) + plain(1) + loose(2));
}
"""
_MAKEFILE = """CFLAGS = -Os -g -MMD -Wall $(MORE)
app: work.o
\t$(CC) $^ -o $@
clean:
\trm -f work.[odis] app
-include work.d
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It has `size/`, the export of a policy that would inline every function."""
    (folder := tmp_path / "source").mkdir()
    for name, text in (("work.c", _WORK), ("Makefile", _MAKEFILE), ("limit.h", "#define LIMIT 1")):
        (folder / name).write_text(text)
    answers = dict.fromkeys(("usual", "on_stack", "loose", "plain"), True)
    policy = kit.gcc_policy(kit.watch(folder, monkeypatch), answers=answers)
    api.export(policy, folder / "size", format="flags")
    return folder


def made(folder, is_under_policy, more=""):
    compiler = "gcc @size/compile.flags" if is_under_policy else "gcc"
    return kit.shell(folder, f"make -s clean; make -s CC='{compiler}' MORE='{more}'", check=False)


def calls(folder):
    code = kit.shell(folder, "objdump -d --disassemble=main app").stdout
    return {name for name in ("usual", "on_stack", "loose", "plain") if f"<{name}>" in code}


def test_only_limits_are_lifted_and_names_and_dependencies_are_the_builds_own(folder):
    def observed(is_under_policy):
        assert made(folder, is_under_policy).stderr == ""
        names = kit.shell(folder, "readelf --debug-dump=info work.o | grep -m1 DW_AT_name").stdout
        printed, dependencies = kit.shell(folder, "./app").stdout, (folder / "work.d").read_text()
        return printed, dependencies, names.split()[-1]

    own = observed(False)
    assert own == ("work.c 0 1\n", "work.o: work.c limit.h\n", "work.c")
    assert len(calls(folder)) == 4
    assert observed(True) == own and calls(folder) == {"on_stack", "loose", "plain"}

    image = kit.loaded(folder / "app")
    assert made(folder, True, "-save-temps").stderr == "" and kit.loaded(folder / "app") == image
    made(folder, True, "-fno-inline")
    assert len(calls(folder)) == 4


def test_warnings_and_errors_are_the_builds_own(folder):
    with (folder / "work.c").open("a") as source:
        source.write('__attribute__((secton(".ram"))) int misspelt(void) { int idle; return 0; }\n')
    for more in ("", "-Werror"):
        own, ours = (made(folder, each, more) for each in (False, True))
        said = [line for line in ours.stderr.splitlines() if not line.startswith("mlcompopt: ")]
        assert (ours.returncode, said) == (own.returncode, own.stderr.splitlines())
        assert "secton" in own.stderr and bool(own.returncode) == bool(more)
