"""Where nothing is compared, `builtin` and a stored policy still keep to what the source says."""

import dataclasses
import json
import subprocess

import pytest

from mlcompopt import api
from mlcompopt.deploy.exporting import export
from mlcompopt.measure.guards.facts import BinaryFacts
from mlcompopt.toolchains.configuration import Configuration, Kind
from mlcompopt.toolchains.elf import object_size
from mlcompopt.toolchains.llvm import remarks
from mlcompopt.toolchains.llvm.scanning import Scanner
from mlcompopt.toolchains.policy import Policy
from tests import programs
from tests.deploy.helpers import LAUNCHER, TRUSTING, compiler_of, run
from tests.projects import KINDS
from tests.support import MLCOMPOPT, require

_BODY = "(int x) { use(x); use(x + 1); use(x * 3); use(x ^ 7); return x * x; }\n"
_ATTRIBUTES = {
    "usual": "",
    "weak": "__attribute__((weak))",
    "kept": "__attribute__((noinline))",
    "placed": '__attribute__((section(".ramfunc")))',
    "wide": '__attribute__((target("avx2")))',
}
_CALLEES = (
    "void use(int);\n"
    + "".join(f"{attribute} int {name}{_BODY}" for name, attribute in _ATTRIBUTES.items())
    + "int top(int x) { return "
    + " + ".join(f"{name}(x) * {name}(~x)" for name in _ATTRIBUTES)
    + "; }\n"
)
_PIPELINES = {"plain": "", "thin": "forceattrs,thinlto<Oz>", "full": "default<Oz>"}


def callees(binary, caller):
    facts = BinaryFacts.of(binary.read_bytes())
    (node,) = facts.by_name[caller]
    return {facts.nodes[each].names[0] for each in facts.nodes[node].uses}


def linked(folder, *argv, policy=None):
    """Builds a.c, and says what `top` calls. Nothing may be printed."""
    flags = "-Oz", "-fuse-ld=lld", "-nostdlib", "-Wl,-e,top,-z,undefs,-E", "-pie", "a.c"
    assert run(*argv, *flags, cwd=folder, policy=policy).stderr == ""
    return callees(folder / "a.out", "top") - {"use"}


def store(folder, kind, network=None, **config):
    config = Configuration(Kind(kind), pipeline=_PIPELINES[kind], **config)
    policy = dataclasses.replace(network or Policy((), ()), config=config)
    policy.save(folder / "policy")
    return policy


@pytest.mark.parametrize(
    ("kind", "clang"), [*((kind, "clang-22") for kind in KINDS), ("plain", "clang-19")]
)
def test_an_answer_overrides_no_attribute(tmp_path, kind, clang):
    (tmp_path / "a.c").write_text(_CALLEES)
    store(tmp_path, kind, answers=dict.fromkeys([*_ATTRIBUTES.keys() - {"placed"}, "absent"], True))
    found = linked(tmp_path, *TRUSTING, require(clang), *KINDS[kind], policy="policy")
    # An LTO link knows that nothing overrides the weak function.
    assert found | {"weak"} == _ATTRIBUTES.keys() - {"usual"}
    assert "weak" in found or kind != "plain"


@pytest.mark.parametrize(
    ("start", "is_placed"),
    [
        ('__attribute__((section(".ram")))', True),
        ('__attribute__((noinline,__section__ (".ram")))', True),
        ('[[gnu::section(".ram")]]', True),
        ('#pragma clang section text=".ram"', True),
        ("#include <algorithm>", False),
    ],
)
def test_cxx_is_parsed_first_only_if_it_may_place_a_function(tmp_path, start, is_placed):
    (source := tmp_path / "a.cpp").write_text(f"{start}\nint f() {{ return 1; }}\n")
    found = Scanner([require("clang-22"), "-Oz", "-c", str(source)]).of_compile()
    assert found.placed == ({"_Z1fv"} if is_placed else set())


def test_a_network_overrides_none_either_and_obeys_answers(tmp_path, toolchain):
    (tmp_path / "a.c").write_text(_CALLEES)
    eager, timid = programs.cost_policy(5000), programs.cost_policy(-5000)
    for network, answers, inlines in (
        (eager, {}, True),
        (timid, {}, False),
        (timid, {"usual": True}, True),
    ):
        store(tmp_path, "plain", network, answers=answers)
        argv = *TRUSTING, compiler_of(toolchain), "-Oz", "-fPIE", "-c", "a.c"
        assert run(*argv, cwd=tmp_path, policy="policy").stderr == ""
        run(require("ld.lld-22"), "-shared", "-Bsymbolic", "a.o", cwd=tmp_path)
        called = callees(tmp_path / "a.out", "top") - {"use"}
        assert called == _ATTRIBUTES.keys() - ({"usual"} if inlines else set())


@pytest.mark.thorough
def test_nor_does_the_plugin_whose_flags_change_with_its_network(tmp_path):
    (tmp_path / "a.c").write_text(_CALLEES)
    export(store(tmp_path, "plain", programs.cost_policy(5000)), "plugin", tmp_path)
    require("llvm-config-22")
    run(tmp_path / "build.sh", "clang-22", cwd=tmp_path)
    found = linked(tmp_path, "clang-22", "-fpass-plugin=./plugin.so", "@compile.flags")
    assert found == _ATTRIBUTES.keys() - {"usual"}

    # ThinLTO's cache goes by the link's flags, and knows nothing of a plugin.
    seen = set()
    for limit in (10, 20):
        export(store(tmp_path, "thin", programs.cost_policy(limit)), "plugin", tmp_path)
        seen.add((tmp_path / "link.flags").read_text())
    assert len(seen) == 2 and not (tmp_path / "plugin.so").exists()


def test_thinltos_cache_notices_other_answers(tmp_path):
    (tmp_path / "a.c").write_text(_CALLEES)
    argv = *TRUSTING, require("clang-22"), "-flto=thin", "-Wl,--thinlto-cache-dir=cache"
    for inline in (True, False):
        store(tmp_path, "thin", answers={"usual": inline})
        assert ("usual" not in linked(tmp_path, *argv, policy="policy")) == inline


@pytest.mark.parametrize("kind", ["plain", "full"])
def test_a_call_answer_yields_to_always_inline(tmp_path, kind):
    (tmp_path / "a.c").write_text(
        _CALLEES.replace(" int usual", "__attribute__((always_inline)) int usual")
    )
    store(tmp_path, kind, answers={"usual": False})
    found = linked(tmp_path, *TRUSTING, require("clang-22"), *KINDS[kind], policy="policy")
    assert "usual" not in found


@pytest.mark.parametrize(
    ("kind", "policy"), [("full", "policy"), *((kind, "builtin") for kind in KINDS)]
)
def test_a_librarys_hook_can_still_be_overridden(tmp_path, kind, policy):
    (tmp_path / "a.cpp").write_text(
        'extern "C" { void use(int); int hook(int x) { use(x); use(2); use(3); return 1; }\n'
        "int top(int x) { return hook(x) + 1; } }"
    )
    store(tmp_path, kind, answers={"hook": True})
    argv = require("clang++-22"), "-Oz", "-fPIC", "-shared", "-fuse-ld=lld", *KINDS[kind], "a.cpp"
    start = [LAUNCHER] if policy == "builtin" else [*MLCOMPOPT, "run", "--policy_path=policy", "--"]
    run(*start, *argv, cwd=tmp_path, policy=policy)
    assert callees(tmp_path / "a.out", "top") == {"hook"}


@pytest.mark.parametrize(
    ("target", "size", "config"),
    [
        ("x86_64-linux-gnu", 256, None),
        ("x86_64-linux-gnu", 256, {"levels": {"memset": "Os"}}),
        ("x86_64-linux-gnu", 256, {"options": ("-force-remove-attribute=minsize",)}),
        ("aarch64-linux-gnu", 128, {"options": ("-max-store-memset=2", "-max-store-memset-Os=2")}),
    ],
)
def test_memset_doesnt_come_to_call_itself(tmp_path, target, size, config):
    (tmp_path / "a.c").write_text(
        f"typedef struct {{ char b[{size}]; }} B;\n"
        "void *memset(void *p, int v, unsigned long n) { if (n == sizeof(B)) *(B *)p = (B){0};\n"
        "else while (n--) ((volatile char *)p)[n] = v; return p; }"
    )
    store(tmp_path, "plain", **config or {})
    argv = require("clang-22"), f"--target={target}", "-Oz", "-ffreestanding", "-nostdlib"
    policy = "policy" if config else "builtin"
    run(*TRUSTING, *argv, "-static", "-fuse-ld=lld", "a.c", cwd=tmp_path, policy=policy)
    assert callees(tmp_path / "a.out", "memset") == set()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("callee", ["walk", "other"])
def test_builtin_puts_no_buffer_into_a_recursion(tmp_path, kind, callee):
    (tmp_path / "a.cpp").write_text(f"""int format(char *, int), other(int);
        inline int label(int v) {{ char t[512]; return format(t, v); }}
        int walk(int n) {{ return n ? (label(n) + {callee}(n - 1)) % 97 + label(1) : 0; }}
        int main() {{ return walk(50000) < 0; }}""")
    (tmp_path / "b.cpp").write_text("""int walk(int);
        __attribute__((noinline)) int format(char *t, int v) { return *(volatile char *)t = v & 7; }
        __attribute__((noinline)) int other(int n) { return walk(n) ^ 1; }""")
    argv = require("clang++-22"), "-Oz", "-fuse-ld=lld", *KINDS[kind], "a.cpp", "b.cpp"
    run(*TRUSTING, *argv, cwd=tmp_path, policy="builtin")
    run("./a.out", cwd=tmp_path)


@pytest.mark.thorough
def test_a_cautious_network_steps_aside_without_unwind_tables_by_every_route(tmp_path):
    source = f"void use(int); int usual{_BODY} int top(int x) {{ return usual(x) * usual(~x); }}"
    (tmp_path / "a.cpp").write_text(source)
    eager = dataclasses.replace(programs.cost_policy(5000), cautious=True)
    export(store(tmp_path, "plain", eager), "plugin", tmp_path)
    require("llvm-config-22")
    run(tmp_path / "build.sh", "clang-22", cwd=tmp_path)

    def size(*argv, policy=None):
        run(*argv, cwd=tmp_path, policy=policy)
        return object_size((tmp_path / "a.o").read_bytes())

    bare = ["-fno-exceptions", "-fno-asynchronous-unwind-tables"]
    for number, flags in enumerate((bare, bare[:1], bare[1:])):
        argv = ["clang++-22", "-Oz", *flags, "-c", "a.cpp"]
        entry = {"directory": str(tmp_path), "file": "a.cpp", "arguments": argv}
        (tmp_path / "compile_commands.json").write_text(json.dumps([entry]))
        corpus = api.extract(tmp_path, tmp_path / f"corpus{number}")
        (scored,) = api.evaluate(corpus, tmp_path / "policy").corpora.values()
        launched = size(*TRUSTING, *argv, policy="policy")
        assert launched == size(*argv, "-fpass-plugin=./plugin.so") == scored.policy_size
        assert (launched == size(*argv)) == (flags is bare)


_RESTRAINED = f"""extern "C" {{ void use(int), fill(int *);
    inline int shared{_BODY} int open{_BODY} int tiny(int x) {{ return x + 1; }}
    inline int buffered(int x) {{ int t[4]; fill(t); use(x); use(x + 1); use(~x); return *t; }}
    int top(int x) {{
      return x ? shared(x) * open(x) * tiny(x) + buffered(x) + top(x - 1) % 9 + top(x / 2) : 0; }}
}}"""


@pytest.mark.parametrize("clang", ["clang++-19", "clang++-22"])
def test_a_restrained_network_spares_public_functions_and_recursions(tmp_path, clang):
    (tmp_path / "a.c").write_text(_RESTRAINED)
    called = []
    for restrained in (False, True):
        store(
            tmp_path, "plain", dataclasses.replace(programs.cost_policy(500), restrained=restrained)
        )
        found = linked(tmp_path, *TRUSTING, require(clang), "-x", "c++", policy="policy")
        called.append(found - {"top", "fill"})
    assert called == [set(), {"open", "buffered"}]
    assert json.loads((tmp_path / "policy" / "policy.json").read_text())["version"] == 4


def test_so_it_does_by_every_route(tmp_path):
    (tmp_path / "a.cpp").write_text(_RESTRAINED)
    eager = dataclasses.replace(programs.cost_policy(500), restrained=True)
    export(store(tmp_path, "plain", eager), "plugin", tmp_path)
    require("llvm-config-22")
    run(tmp_path / "build.sh", "clang-22", cwd=tmp_path)
    argv = ["clang++-22", "-Oz", "-c", "a.cpp"]
    run(*TRUSTING, *argv, "-o", "launched.o", cwd=tmp_path, policy="policy")
    run(*argv, "-fpass-plugin=./plugin.so", cwd=tmp_path)
    launched = (tmp_path / "launched.o").read_bytes()
    assert launched == (tmp_path / "a.o").read_bytes()

    entry = {"directory": str(tmp_path), "file": "a.cpp", "arguments": argv}
    (tmp_path / "compile_commands.json").write_text(json.dumps([entry]))
    corpus = api.extract(tmp_path, tmp_path / "corpus")
    (scored,) = api.evaluate(corpus, tmp_path / "policy").corpora.values()
    assert scored.policy_size == object_size(launched)


@pytest.mark.parametrize("policy", ["policy", "builtin"])
def test_fortifys_checks_stay(tmp_path, policy):
    (tmp_path / "a.cpp").write_text("""#include <string.h>
        char from[99], to[8], rest[99];
        static void put(char *p, int n) { memcpy(p, from, n); }
        int main(int n, char **) { put(to, 50 * n); return *(volatile char *)to; }""")
    store(tmp_path, "full", prelink_options=("-inline-threshold=-20000",))
    argv = require("clang++-22"), "-Oz", "-fuse-ld=lld", "-flto", "-D_FORTIFY_SOURCE=2", "a.cpp"
    run(*TRUSTING, *argv, cwd=tmp_path, policy=policy)
    assert "buffer overflow" in run("./a.out", cwd=tmp_path, check=False).stderr


def test_a_compilers_own_messages_and_status_pass_the_filter(tmp_path):
    (tmp_path / "a.c").write_text("int f(void) { return missing; }")
    store(tmp_path, "plain", answers={"absent": True})
    argv = require("clang-22"), "-Oz", "-c", "a.c"
    own = run(*argv, cwd=tmp_path, check=False)
    done = run(*TRUSTING, *argv, cwd=tmp_path, policy="policy", check=False)
    assert (done.returncode, done.stderr) == (1, own.stderr)


@pytest.mark.parametrize("symbol", ["a'b", "a:b", "a b#c", 'a"é\\', "true"])
def test_an_odd_symbol_is_read_from_remarks_and_gets_its_answer(tmp_path, symbol):
    label = symbol.replace("\\", "\\\\").replace('"', '\\"')
    (tmp_path / "a.c").write_text(f'int usual(int) __asm__("{label}");\n{_CALLEES}')
    flags = remarks.compiler_flags(tmp_path / "remarks", "inline", is_cc1=False)
    subprocess.run([require("clang-22"), "-Oz", "-c", "a.c", *flags], cwd=tmp_path, check=True)
    assert symbol in {each.callee for each in remarks.calls((tmp_path / "remarks").read_bytes())}
    store(tmp_path, "plain", answers={symbol: True})
    assert len(linked(tmp_path, *TRUSTING, "clang-22", policy="policy")) == len(_ATTRIBUTES) - 1
