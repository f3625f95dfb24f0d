"""Choices that a compiler finds legal, and that the guards must refuse, on builds by GCC."""

import dataclasses

import pytest

from mlcompopt.measure.guards.builds import BinaryGuards
from mlcompopt.measure.limits import NO_LIMITS
from mlcompopt.toolchains.configuration import Configuration, Kind
from mlcompopt.toolchains.extra_flags import ExtraFlags
from mlcompopt.toolchains.policy import Policy
from tests.measuring import builds_of
from tests.support import require
from tests.watching import kit

_BARE = "-ffunction-sections -ffreestanding -nostdlib -Tscript -Wl,-e,top"
_COMPILERS = {
    "x86-64": "gcc -Os -fPIC -shared -fno-semantic-interposition",
    "cortex-m4f": f"arm-none-eabi-gcc -Os -mcpu=cortex-m4 -mfloat-abi=hard {_BARE}",
    "rv32": f"riscv64-unknown-elf-gcc -Os -march=rv32imac -mabi=ilp32 -msave-restore {_BARE}",
    "xtensa": f"xtensa-lx106-elf-gcc -Os -mtext-section-literals {_BARE}",
    "avr": f"avr-gcc -Os -mmcu=atmega328p {_BARE}",
    "clang-x86-64": "clang-22 -Oz -fPIC -shared -fno-semantic-interposition -fuse-ld=lld",
    "clang": f"clang-22 -Oz --target=thumbv7em-none-eabi -fuse-ld=lld -fdata-sections {_BARE}",
}
_SCRIPT = """SECTIONS { .text 0 : { *(.text.timed) *(.text .text.*) *(.rodata*) }
.steps : { first = .; KEEP(*(.steps.*)) last = .; }
.fast 0x4000 : { *(.fast) } .data 0x800100 : { *(.data* .sdata* .bss* .sbss* COMMON) } }"""
_HEAD = """#define CALL __attribute__((noinline))
volatile int noise;
CALL void use(void *place) { noise = *(char *)place; }
"""


@pytest.fixture
def refusals(tmp_path, monkeypatch):
    """Gives what the guards say of each set of choices on a program whose entry calls `work`."""

    def corpus_of(compiler, source, script=_SCRIPT):
        (folder := tmp_path / "source").mkdir()
        require(_COMPILERS[compiler].split()[0])
        entry = "void work(void); void top(void) { work(); for (;;); }"
        files = {"a.c": _HEAD + source, "top.c": entry, "script": script}
        library = "-lgcc" if compiler == "rv32" else ""
        files["build.sh"] = f"{_COMPILERS[compiler]} -w a.c top.c {library} -o app"
        for name, text in files.items():
            (folder / name).write_text(text)
        return kit.watch(folder, monkeypatch, "app", "sh build.sh", "rm -f app")

    def refusals(compiler, source, *choices, script=_SCRIPT, **verification):
        corpus, policies = corpus_of(compiler, source, script), []
        for each in choices:
            policy = Policy.load(kit.gcc_policy(corpus, **{"options": ()} | each))
            own = policy.config.verification._replace(**verification)
            config = policy.config._replace(verification=own)
            policies.append(dataclasses.replace(policy, config=config))
        objective = NO_LIMITS.objective([corpus])
        with builds_of(corpus, None, *policies) as (baseline, *builds):
            assert all(kit.loaded(b.image.path) != kit.loaded(baseline.image.path) for b in builds)
            return [
                " ".join(each.message for each in objective.violations(baseline, build))
                for build in builds
            ]

    refusals.corpus_of = corpus_of
    return refusals


_HELPED = """static inline void step{0}(int x) {{ noise = x; }}
{1} CALL void {0}(int x) {{ step{0}(x); step{0}(x + 1); }}
"""


@pytest.mark.parametrize("compiler", ["cortex-m4f", "xtensa"])
def test_placed_code_stays_and_the_rest_may_change(refusals, compiler):
    source = _HELPED.format("timed", "") + _HELPED.format("free", "")
    source += _HELPED.format("fast", '__attribute__((section(".fast")))')
    source += "void work(void) { timed(noise); fast(noise); free(noise); noise = 0; }"
    choices = ({"answers": {f"step{name}": False}} for name in ("timed", "fast", "free"))
    by_script, by_attribute, free = refusals(compiler, source, *choices, max_stack_growth=99)
    assert "changes timed, which is placed" in by_script
    assert "changes fast, which is placed in .fast" in by_attribute
    assert free == ""


def test_code_that_a_script_places_is_not_inlined_though_its_own_copy_stays(refusals):
    source = """void timed(int x) { noise = x; noise = x + 1; noise = x * 3; noise = x ^ 77; }
        void work(void) { timed(noise); timed(noise + 1); timed(noise + 2); noise = 0; }"""
    (said,) = refusals("cortex-m4f", source, {"answers": {"timed": True}}, max_stack_growth=99)
    assert said == "it inlines timed, which is placed in .text.timed, into work"


def test_the_rest_of_the_code_may_follow_in_a_section_of_another_name(refusals):
    script = _SCRIPT.replace("*(.text .text.*)", "} .text_rest : { *(.text*)")
    source = _HELPED.format("timed", "") + _HELPED.format("free", "")
    source += "void work(void) { timed(noise); free(noise); noise = 0; }"
    choices = ({"answers": {f"step{name}": False}} for name in ("timed", "free"))
    placed, free = refusals("cortex-m4f", source, *choices, script=script, max_stack_growth=99)
    assert "changes timed, which is placed" in placed and free == ""


def test_a_number_that_equals_a_wipers_address_is_no_call_of_it(refusals):
    """The wiper lies at the start of `.text`, until a new function takes that place."""
    script = _SCRIPT.replace("0 : { *(.text.timed)", "0x12344 : { *(SORT(.text.*))")
    source = """static inline void a_step(int x) { noise = x; }
        CALL void b_wipe(long *k) { k[0] = k[1] = k[2] = k[3] = k[4] = k[5] = 0; }
        CALL void count(void) { a_step(1); a_step(noise); noise = 0x12345; }
        void work(void) { count(); b_wipe((long *)noise); noise = 0; }"""
    choice = {"answers": {"a_step": False}}
    assert refusals("cortex-m4f", source, choice, script=script, max_stack_growth=99) == [""]


def test_so_it_does_on_avr(refusals):
    loop = "(char *p) { for (int i = 0; i < noise; ++i) p[i] = noise * 77 + 300; use(p); }\n"
    source = f"CALL void timed{loop} void work(void) {{ timed(0); noise = 0; }}"
    (said,) = refusals("avr", source, {"options": ("-fno-omit-frame-pointer",)})
    assert "changes timed, which is placed" in said


def test_start_up_code_stays(tmp_path, monkeypatch):
    corpus = kit.watch(kit.firmware(tmp_path / "source"), monkeypatch, "app.bin")
    policies = [
        Policy.load(kit.gcc_policy(corpus, exempt_files=files)) for files in ((), ("startup.c",))
    ]
    with builds_of(corpus, None, *policies) as (baseline, everywhere, elsewhere):
        (breach,) = BinaryGuards().violations(baseline, everywhere)
        assert breach.message == "it changes start, which is start-up code"
        assert not BinaryGuards().violations(baseline, elsewhere)
        assert elsewhere.size < baseline.size


@pytest.mark.parametrize("compiler", ["x86-64", "cortex-m4f"])
def test_a_key_is_still_wiped(refusals, compiler):
    source = """struct key { long words[6]; };
        void drop(struct key *k) { noise = 1; noise = 2; noise = 3; noise = 4;
          k->words[0] = k->words[1] = k->words[2] = k->words[3] = k->words[4] = k->words[5] = 0; }
        CALL void sign(void) { struct key k; use(&k); drop(&k); }
        void work(void) { struct key k; use(&k); drop(&k); sign(); }"""
    (said,) = refusals(compiler, source, {"answers": {"drop": True}}, max_stack_growth=99)
    assert "inlines drop into" in said and "may lose memory that it wipes" in said


def test_so_is_one_that_clang_wipes_with_and(refusals):
    source = """struct key { long words[6]; };
        void drop(struct key *k) { use(0); use(0); use(0); noise = 1; noise = 2; noise = 3;
          k->words[0] = k->words[2] = k->words[4] = 0; }
        void work(void) { struct key k; use(&k); drop(&k); }"""
    corpus = refusals.corpus_of("clang-x86-64", source)
    policy = Policy((), (), config=Configuration(Kind.NO_LTO, answers={"drop": True}))
    with builds_of(corpus, None, policy) as (baseline, build):
        (breach,) = NO_LIMITS.objective([corpus]).violations(baseline, build)
    assert breach.message == "it inlines drop into work, and may lose memory that it wipes"


def test_a_fused_product_stays_fused(refusals):
    source = """volatile float gain, error;
        CALL void steer(float x) { error = x * gain - error; }
        void work(void) { steer(gain); noise = 0; }"""
    (said,) = refusals("cortex-m4f", source, {"options": ("-fno-expensive-optimizations",)})
    assert "round floating-point results otherwise in steer" in said


def test_a_tail_call_through_a_pointer_stays_one(refusals):
    source = """void (*volatile next)(int);
        static inline void go(int a, int b, int c, int d, int e) { next(a + b + c + d + e); }
        CALL void state(int x) { go(x, noise, noise, noise, noise); }
        void work(void) { next = state; }"""
    choices = {"answers": {"go": False}}
    (said,) = refusals("cortex-m4f", source, choices, max_stack_growth=99)
    assert "turns a tail call through a pointer into a call in state" in said


def test_an_exemption_covers_the_functions_that_took_the_code_in(refusals):
    source = """int same(char *a, char *b) { return *a ^ *b; }
        static inline void tick(int x) { noise = x; }
        CALL void verify(char *a) { tick(same(a, a + noise)); tick(2); }
        void work(void) { verify(0); noise = 0; }"""
    (said,) = refusals("x86-64", source, {"answers": {"tick": False}}, exempt_functions=("same",))
    assert "changes verify, which is exempt" in said


@pytest.mark.parametrize("compiler", ["cortex-m4f", "rv32"])
def test_on_bare_metal_no_stack_grows_by_default(refusals, compiler):
    source = _HELPED.format("leaf", "") + "void work(void) { leaf(noise); noise = 0; }"
    (said,) = refusals(compiler, source, {"answers": {"stepleaf": False}})
    assert "takes more stack under top" in said


def test_equal_entries_of_a_kept_table_are_not_folded(refusals):
    entry = '__attribute__((used, section(".steps.{0}"))) static void (*const s{0})(void) = wait;\n'
    source = "CALL void wait(void) { noise = 1; }\n" + entry.format(1) + entry.format(2)
    corpus = refusals.corpus_of("clang", source + "void work(void) { noise = 0; }")
    folding = ExtraFlags(link=("-Wl,--icf=all,--ignore-data-address-equality",))
    policy = Policy((), (), config=Configuration("plain", extra=folding))
    with builds_of(corpus, None, policy) as (baseline, folded):
        said = [each.message for each in BinaryGuards().compare(baseline, folded)]
    assert said == ["it drops or merges entries of .steps.2"]
