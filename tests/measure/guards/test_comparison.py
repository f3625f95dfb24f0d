"""Each guard on pairs of real binaries, which a macro makes differ as a policy might."""

import pickle
import subprocess

import pytest

from mlcompopt.measure.guards import hardening, linking, recursion
from mlcompopt.measure.guards.facts import BinaryFacts
from mlcompopt.measure.guards.pairing import Pairing
from tests.support import require

_HEAD = """
#define INLINE inline __attribute__((always_inline))
#define CALL __attribute__((noinline))
#define RAM __attribute__((section(".ramfunc")))
volatile int noise;
CALL int use(volatile char *text) { return *text + noise; }
"""
_SCRIPT = """SECTIONS { .text 0x10000 : { *(.text*) *(.rodata*) }
.ramfunc 0x20000000 : { *(.ramfunc) } .data : { *(.data* .sdata*) } .bss : { *(.bss* .sbss*) } }"""
_BARE = ["-nostdlib", "-static", "-ffreestanding", "-Wl,-e,main", "-Tscript"]
COMPILERS = {
    "x86-64": ["clang-22", "-Oz", "-fuse-ld=lld"],
    "gcc": ["gcc", "-Os"],
    "thumb": ["clang-22", "-Oz", "-fuse-ld=lld", "--target=thumbv7em-none-eabi", *_BARE],
    "gcc thumb": ["arm-none-eabi-gcc", "-Os", "-mcpu=cortex-m4", *_BARE],
    "aarch64": ["clang-22", "-Oz", "-fuse-ld=lld", "--target=aarch64-none-elf", *_BARE],
    "riscv32": ["clang-22", "-Oz", "-fuse-ld=lld", "--target=riscv32-none-elf", *_BARE],
}
HOSTED, BARE = list(COMPILERS)[:2], list(COMPILERS)[2:]


def compare(old, new, weak=frozenset()):
    pair = Pairing(old, new)
    found = {
        "placement": linking.placement(pair, set()),
        "interposition": linking.interposition(pair, weak),
        "hardening": hardening.hardening(pair),
        "runtime routines": recursion.self_calls(pair),
        "recursion": recursion.recursion(pair),
        "exports": linking.exports(pair),
        "undefined symbols": linking.definitions(pair),
    }
    return [(guard, breach) for guard, breaches in found.items() for breach in breaches]


@pytest.fixture
def broken(tmp_path):
    """Builds with `X` defined as each of two texts. Gives the guards broken, with the symbols."""

    def facts(compiler, source, x, flags):
        (tmp_path / "script").write_text(_SCRIPT)
        (tmp_path / "a.c").write_text(f"#define X {x}\n{_HEAD}{source}")
        program, *own = COMPILERS[compiler]
        argv = [require(program), *own, "-w", "-ffunction-sections", "-Wl,--gc-sections"]
        subprocess.run([*argv, *flags, "a.c"], cwd=tmp_path, check=True, capture_output=True)
        return pickle.loads(pickle.dumps(BinaryFacts.of((tmp_path / "a.out").read_bytes())))

    def between(compiler, source, before, after, *flags, then=(), **known):
        old = facts(compiler, source, before, flags)
        new = facts(compiler, source, after, [*flags, *then])
        assert not compare(old, old)
        found = {}
        for guard, finding in compare(old, new, **known):
            found[guard] = found.get(guard, set()) | finding.functions
        return found

    return between


@pytest.mark.parametrize("compiler", BARE)
def test_code_stays_in_its_section(broken, compiler):
    source = (
        "static X int erase(int x) { return x * noise; } int main() { return erase(noise) + 1; }"
    )
    assert broken(compiler, source, "RAM CALL", "RAM INLINE") == {"placement": {"erase"}}
    assert broken(compiler, source, "RAM CALL", "CALL") == {"placement": {"erase"}}


@pytest.mark.parametrize("compiler", BARE)
def test_code_in_ram_gains_no_call_into_flash(broken, compiler):
    source = """static X int step(int x) { return x * noise; }
        RAM CALL int erase(int x) { return step(x) + use(0); }
        int main() { return erase(noise); }"""
    assert broken(compiler, source, "INLINE", "CALL") == {"placement": {"erase", "step"}}
    assert broken(compiler, source, "RAM CALL", "RAM INLINE") == {}


def test_an_image_that_relocates_itself_exports_no_section(broken):
    source = """static X int step(int x) { return x * noise; }
        int (*volatile hook)(volatile char *) = use;
        int main() { return step(noise) + hook(0); }"""
    assert broken("gcc thumb", source, "INLINE", "CALL", "-Wl,-pie,--no-dynamic-linker") == {}


def test_a_long_call_counts_as_a_call(broken):
    source = """static X int step(int x) { return x * noise; }
        RAM CALL int erase(int x) { return step(x) + 1; } int main() { return erase(noise); }"""
    for compiler in ("thumb", "gcc thumb"):
        assert "placement" in broken(compiler, source, "INLINE", "CALL", "-mlong-calls")


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_weak_function_is_reached_through_its_symbol(broken, compiler):
    source = """__attribute__((weak, used, retain)) int hook(void) { return noise; }
        static X int run(void) { return 1 + CHOICE; } int main() { return run() * noise; }"""
    kept = source.replace("CHOICE", "hook()")
    assert (
        broken(compiler, kept, "CALL", "INLINE") == broken(compiler, kept, "INLINE", "CALL") == {}
    )
    lost = source.replace("X int", "CALL int").replace("CHOICE", "X")
    assert broken(compiler, lost, "hook()", "noise") == {"interposition": {"hook"}}


def test_so_is_one_that_the_link_overrode(broken):
    source = "CALL int hook(void) { return noise; } int main() { return X + 1; }"
    assert broken("x86-64", source, "hook()", "4") == {}
    assert broken("x86-64", source, "hook()", "4", weak={"hook"}) == {"interposition": {"hook"}}


@pytest.mark.parametrize("compiler", HOSTED)
def test_a_library_keeps_its_interposition_its_exports_and_its_definitions(broken, compiler):
    shared = "-fPIC", "-shared"
    source = "CALL int hook(void) { return noise; } int run(void) { return X + 1; }"
    for pair in (("hook()", "noise"), ("noise", "hook()")):
        assert broken(compiler, source, *pair, *shared) == {"interposition": {"hook"}}
    source = "X int lone(void) { return 1; }"
    assert broken(compiler, source, "", "static", *shared) == {"exports": {"lone"}}
    source = "X int helper(int x) { return x * noise; } int run(int x) { return helper(x); }"
    assert broken(compiler, source, "INLINE", "inline CALL", *shared) == {
        "undefined symbols": {"helper"}
    }


def test_a_lenient_link_leaves_no_symbol_undefined(broken):
    source = "X int helper(int x) { return x * noise; } int main() { return helper(noise); }"
    found = broken("thumb", source, "INLINE", "inline CALL", "-Wl,--noinhibit-exec")
    assert found == {"undefined symbols": {"helper"}}


@pytest.mark.parametrize("compiler", HOSTED)
@pytest.mark.parametrize("copy", ["memcpy(to, from, n)", 'snprintf(to, n, "%s!", from)'])
def test_fortifys_checks_stay(broken, compiler, copy):
    source = f"""#include <stdio.h>
        #include <string.h>
        static X void put(char *to, char *from, int n) {{ {copy}; }}
        int main(int n, char **words) {{ char b[16]; put(b, *words, n); return use(b); }}"""
    found = broken(compiler, source, "INLINE", "CALL", "-D_FORTIFY_SOURCE=2")
    assert found.keys() == {"hardening"} and any("put" in name for name in found["hardening"])


@pytest.mark.parametrize("compiler", HOSTED)
def test_a_check_may_be_copied_moved_or_proved_unnecessary(broken, compiler):
    source = """#include <string.h>
        char b[400];
        static X void put(char *from, int n) { memcpy(b, from, n); use(b); }
        int main(int n, char **words) { put(*words, A); put(words[1], B); }"""
    varying = source.replace("A)", "n)").replace("B)", "noise)")
    fixed = source.replace("A)", "300)").replace("B)", "301)")
    for text, *pair in (
        (varying, "CALL", "INLINE"),
        (varying, "INLINE", "CALL"),
        (fixed, "CALL", "INLINE"),
    ):
        assert broken(compiler, text, *pair, "-D_FORTIFY_SOURCE=2") == {}


@pytest.mark.parametrize("compiler", HOSTED)
def test_a_stack_protector_may_move_but_not_go(broken, compiler):
    source = """static X int parse(void) { char b[32]; return use(b); }
        Y int main() { return parse() + noise; }"""
    flag = "-fstack-protector-strong"
    for pair in (("CALL", "INLINE"), ("INLINE", "CALL")):
        assert broken(compiler, source, *pair, flag, "-DY=") == {}
    exposed = "-DY=__attribute__((no_stack_protector))"
    assert broken(compiler, source, "CALL", "INLINE", flag, exposed).keys() == {"hardening"}


@pytest.mark.parametrize(
    ("compiler", "flag", "attribute"),
    [
        ("x86-64", "-fcf-protection", "nocf_check"),
        ("aarch64", "-mbranch-protection=bti", 'target("branch-protection=none")'),
        ("aarch64", "-mbranch-protection=pac-ret", 'target("branch-protection=none")'),
    ],
)
def test_landing_pads_and_signed_returns_stay(broken, compiler, flag, attribute):
    source = """X int handler(void) { return use(0) + 1; }
        void *volatile pointer = handler; int main() { return pointer != 0; }"""
    found = broken(compiler, source, "", f"__attribute__(({attribute}))", flag)
    assert found == {"hardening": {"handler"}}


def test_the_declared_hardening_stays(broken):
    flags = "-mbranch-protection=standard", "-DY"
    found = broken("aarch64", "int main() {}", "", "", *flags, then=["-mbranch-protection=none"])
    assert found.keys() == {"hardening"}


@pytest.mark.parametrize("compiler", BARE)
@pytest.mark.parametrize("call", ["memset(to, 0, n - 1); noise = 1", "return clear(to, n)"])
def test_memset_never_comes_to_call_itself(broken, compiler, call):
    source = """void *memset(void *, int, __SIZE_TYPE__);
        CALL void *clear(void *to, int n) { return memset(to, noise, n); }
        CALL void *memset(void *to, int v, __SIZE_TYPE__ n) { if (n > noise) { X; } return to; }
        int main() { return use(clear(0, noise)); }"""
    assert "memset" in broken(compiler, source, "use(to)", call)["runtime routines"]


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("callee", ["walk", "other", "pointer"])
def test_a_recursive_frame_keeps_its_size(broken, compiler, callee):
    source = f"""static X int label(int v) {{ char t[512]; t[v] = 1; return use(t); }}
        int other(int), (*volatile pointer)(int);
        CALL int walk(int n) {{ return n ? label(n) + {callee}(n - 1) / 2 * noise : 0; }}
        CALL int other(int n) {{ return walk(n + 1) ^ noise; }}
        int main() {{ pointer = walk; return walk(noise); }}"""
    assert broken(compiler, source, "CALL", "INLINE") == {"recursion": {"walk"}}


@pytest.mark.parametrize("compiler", ["x86-64", "gcc thumb"])
def test_frames_may_grow_outside_a_cycle_and_merge_within_one(broken, compiler):
    source = """int walk(int);
        static X int setup(int v) { char t[512]; t[v] = 1; return use(t); }
        static X int step(int v) { char t[300]; t[v] = walk(v - 1); return use(t); }
        CALL int walk(int n) { return n ? step(n) ^ noise : 0; }
        int main() { return setup(noise) + walk(noise); }"""
    assert broken(compiler, source, "CALL", "INLINE") == {}
    assert broken(compiler, source, "INLINE", "CALL") == {}


@pytest.mark.parametrize("compiler", ["x86-64", "thumb"])
def test_a_chain_of_tail_calls_comes_to_take_no_stack(broken, compiler):
    source = """int odd(int); CALL int even(int n) { return n ? odd(n - noise) : 1; }
        CALL int odd(int n) { return n ? even(n - noise) X : 0; }
        int main() { return odd(noise); }"""
    assert broken(compiler, source, "", "+ noise").keys() == {"recursion"}
