"""Random programs whose output shows whether a build has kept to what their source says."""

import random
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

_CSMITH = ["--concise", "--no-argc", "--max-funcs", "4", "--max-block-depth", "3"]
_CSMITH += ["--max-array-dim", "2", "--max-array-len-per-dim", "4", "--no-packed-struct"]
LEAK = 0xBAD0BAD0
"""A program prints this if a key that it has wiped is still on its stack."""
_HEAD = """#ifdef __cplusplus
extern "C"
#endif
int printf(const char *, ...);
extern volatile unsigned noise;
unsigned fill(volatile char *text, unsigned size, unsigned x);
"""


@dataclass
class Program:
    """It is linked with runtime/other.c. If it has a shared `library`, the policy is for that."""

    name: str
    source: str
    functions: list[str]
    """Symbols that a policy may have answers and levels for."""
    flags: list[str] = field(default_factory=list)
    library: str = ""
    runs: list[list[str]] = field(default_factory=lambda: [[]])
    """The arguments of each run."""


def from_csmith(seed: int, folder: Path) -> Program:
    # It writes a file about the platform where it runs.
    text = subprocess.check_output(["csmith", "--seed", str(seed), *_CSMITH], cwd=folder, text=True)
    names = sorted({w for w in text.replace("(", " ").split() if w.startswith(("func_", "safe_"))})
    return Program("main.c", text, [*names, "transparent_crc"], ["-I/usr/include/csmith"])


def generated(seed: int, bare_metal: bool, is_gcc: bool) -> Program:
    """Each has weak symbols, placed code and recursions, and most of the other constructs.

    A hosted one may also have FORTIFY or a library.
    """
    writer = _Writer(random.Random(seed))
    suffix = writer.rng.choice(["c", "cpp"])
    writer.helpers()
    writer.weak()
    writer.placed(".data.ramfunc" if bare_metal else "fastcode", bare_metal)
    # A frame that grows by a callee's buffer overflows the stack: 1 MB on the board, else 8 MB.
    writer.recursions(4_000 if bare_metal else 30_000, "inline" if suffix == "cpp" else "static")
    constructs = [writer.scripted] if bare_metal else []
    constructs += writer.allocas, writer.wipes, writer.floats, writer.interpreter, writer.table
    for construct in (*constructs, *([writer.own_options] if is_gcc else [])):
        if writer.rng.random() < 0.7:
            construct()
    program = Program(f"main.{suffix}", "", writer.names, ["-fno-exceptions"])
    if not bare_metal and seed % 3 == 0:
        writer.fortified()
        program.flags += ["-D_FORTIFY_SOURCE=2", "-fstack-protector-strong", "-fcf-protection"]
        program.runs += [["overflow"] * count for count in (1, 2, 3)]
    elif not bare_metal and seed % 3 == 1:
        program.library = writer.library()
    calls = "".join(f'  printf("%x\\n", {call});\n' for call in writer.calls)
    main = "int main(void) {" if bare_metal else "int main(int argc, char **argv) {"
    start, end = ('extern "C" {\n', "}\n") if suffix == "cpp" else ("", "")
    main += f"\n{calls}  return 0;\n}}\n"
    program.source = start + _HEAD + writer.main + main + end
    return program


def edited(source: str, rng: random.Random) -> str:
    """After one ordinary edit: other constants, a path that ends the program, or more calls."""
    start = "unsigned {}(unsigned x) {{"
    names = re.findall(r"unsigned (\w+)\(unsigned x\) \{", source)
    if not names:  # One of csmith's.
        return source.replace("func_1();", "func_1(); func_1();") + "int added(void) { return 1; }"
    if (sort := rng.randrange(3)) == 0:
        return re.sub(r"x \* (\d+)", lambda found: f"x * {int(found[1]) + 2}", source)
    added = " if (noise == 12345) __builtin_trap();" if sort == 1 else " x += fill(spare, 8, x);"
    for name in rng.sample(names, (len(names) + 1) // 2):
        source = source.replace(start.format(name), start.format(name) + added)
    return f"static char spare[8];\n{source}"


class _Writer:
    def __init__(self, rng: random.Random) -> None:
        self.rng, self.main = rng, ""
        self.names: list[str] = []
        self.calls: list[str] = []
        self._plain: list[str] = []

    def body(self, steps: int, callees: list[str] | None = None) -> str:
        """Statements that scramble `x`, which no compiler can fold."""
        forms = ["x = x * {n} + noise;", "x ^= x >> {s};", "if (x & {n}) x += noise << {s};"]
        forms += ["for (unsigned i = 0; i < noise; ++i) x += i * {n};", "x -= x % {n} + noise;"]
        forms += [f"x += {name}(x & {{n}});" for name in callees or ()]
        values = (
            {"n": self.rng.randrange(3, 999), "s": self.rng.randrange(1, 9)} for _ in "x" * steps
        )
        return " ".join(self.rng.choice(forms).format(**each) for each in values)

    def define(self, name: str, body: str, attributes: str = "") -> str:
        self.names.append(name)
        return f"{attributes} unsigned {name}(unsigned x) {{ {body} return x; }}\n"

    def helpers(self) -> None:
        for number in range(self.rng.randrange(3, 8)):
            body = self.body(self.rng.randrange(1, 6), self._plain[-2:])
            attributes = self.rng.choice(["", "static", "static", "__attribute__((noinline))"])
            self.main += self.define(f"helper{number}", body, attributes)
            self._plain.append(f"helper{number}")
            self.calls.append(f"helper{number}(noise)")

    def weak(self) -> None:
        for name in ("overridden", "left_weak"):
            self.main += self.define(name, self.body(2), "__attribute__((weak))")
            self.main += self.define(f"use_{name}", f"x += {name}(x); {self.body(1)}")
            self.calls.append(f"use_{name}(7)")

    def placed(self, section: str, bare_metal: bool) -> None:
        """The functions add a bit to the result if they run where they were placed."""
        if bare_metal:
            self.main += "extern char data[];\n"
            inside = "(char *)__builtin_return_address(0) >= data"
        else:
            self.main += f"extern char __start_{section}[], __stop_{section}[];\n"
            here = "(char *)__builtin_return_address(0)"
            inside = f"{here} > __start_{section} && {here} <= __stop_{section}"
        attribute = f'__attribute__((section("{section}")))'
        probe = f"x = noise * 0 + ({inside});"
        self.main += self.define("is_inside", probe, f"{attribute} __attribute__((noinline))")
        self.main += self.define("sole_step", "x = x * 2 + is_inside(x);", "static")
        body = f"{self.body(12)} x = sole_step(x) * 2 + is_inside(x);"
        self.main += self.define("in_ram", body, self.rng.choice(["", "static "]) + attribute)
        self.calls += ["in_ram(noise)", "in_ram(noise + 1)"]

    def scripted(self) -> None:
        """The linker script places these by their names. Each tells whether it runs there."""
        self.main += "extern char scripted_code[], scripted_code_end[];\n"
        here = "(char *)__builtin_return_address(0)"
        probe = f"x = noise * 0 + ({here} > scripted_code && {here} <= scripted_code_end);"
        self.main += self.define("scripted_probe", probe, "__attribute__((noinline))")
        self.main += self.define("sole_part", "x = x * 2 + scripted_probe(x);", "static inline")
        body = f"{self.body(14)} x = sole_part(x) * 2 + scripted_probe(x);"
        self.main += self.define("scripted_work", body)
        self.calls += ["scripted_work(noise)", "scripted_work(noise + 2)"]

    def allocas(self) -> None:
        """Inlined into its loop, the helper would overflow any of the stacks."""
        body = "x = fill((char *)__builtin_alloca(noise * 300), 200, x);"
        self.main += self.define("on_stack", body, "static")
        self.main += self.define("often", "for (int i = 0; i < 20000; ++i) x += on_stack(x);")
        self.calls.append("often(noise)")

    def wipes(self) -> None:
        """`leak` searches the stack that `sign` has left."""
        words = self.rng.choice([8, 12, 16])
        stores = " ".join(f"key[{n}] = 0;" for n in range(words))
        wipe = self.rng.choice([stores, f"__builtin_memset(key, 0, {4 * words});"])
        self.names.append("forget")
        self.main += (
            "void make_key(unsigned *, unsigned); unsigned leak(void);\n"
            f"void forget(unsigned *key) {{ unsigned x = noise; {self.body(8)} "
            f"noise += x & 0; fill((char *)key, 4, x); {wipe} }}\n"
        )
        for name in ("sign", "sign_again"):
            body = f"unsigned key[{words}]; make_key(key, {words}); x += key[1] & 7; forget(key);"
            self.main += self.define(name, body, "__attribute__((noinline))")
            self.calls.append(f"({name}(noise), leak())")

    def floats(self) -> None:
        """Whether a product is rounded before its sum shows in the last bits."""
        room = self.rng.choice([4, 600])
        self.names += ["product", "scaled"]
        self.main += (
            f"volatile float gain = {self.rng.uniform(1, 2):.7f}f;\n"
            "static unsigned bits(float f) {\n"
            "  union { float f; unsigned n; } u = {f}; return u.n; }\n"
            f"static float product(float a) {{ char t[{room}]; fill(t, 4, 1); return a * gain; }}\n"
            "static inline float scaled(float a) { return a * gain; }\n"
        )
        for name, term in (("apart", "product(f)"), ("together", "scaled(f)")):
            body = f"float f = gain + x; volatile float near = f * gain; x = bits({term} - near);"
            self.main += self.define(name, body)
            self.calls += [f"{name}(noise)", f"{name}(noise + 7)"]

    def interpreter(self) -> None:
        """Its steps take no stack for as long as each ends in a jump."""
        self.names.append("dispatch")
        self.main += (
            "extern unsigned (*volatile states[2])(unsigned); unsigned fuel;\n"
            "static inline unsigned dispatch(unsigned a, unsigned b, unsigned c, unsigned d, "
            "unsigned e, unsigned f, unsigned g, unsigned h, unsigned i) "
            "{ return states[a & 1](a + b + c + d + e + f + g + h + i); }\n"
        )
        for name in ("even", "odd"):
            arguments = "x, noise, noise, 1, 2, 3, 4, 5, 6"
            self.main += self.define(name, f"{self.body(1)} if (--fuel) x = dispatch({arguments});")
        self.main += "unsigned (*volatile states[2])(unsigned) = {even, odd};\n"
        self.calls.append("(fuel = 300000, even(noise))")

    def table(self) -> None:
        """The linker collects its entries, of which some are equal."""
        self.main += "extern const unsigned __start_steps[], __stop_steps[];\n"
        for number, value in enumerate(self.rng.choices([5, 9], k=3)):
            attributes = '__attribute__((used, section("steps")))'
            self.main += f"{attributes} static const unsigned step{number} = {value};\n"
        loop = "for (const volatile unsigned *p = __start_steps; p != __stop_steps; ++p) x += *p;"
        self.main += self.define("all_steps", loop)
        self.calls.append("all_steps(noise)")

    def own_options(self) -> None:
        """GCC inlines neither of these, and a source can tell how it came to be compiled."""
        self.names += ["loose", "unoptimised"]
        self.main += (
            "volatile float large = 1e9f;\n"
            '__attribute__((optimize("fast-math"))) static float loose(float a, float b) '
            "{ return a + b - b; }\n"
        )
        self.main += self.define("unoptimised", self.body(1), '__attribute__((optimize("O0")))')
        body = "x = loose(x, large) + unoptimised(x) + sizeof __BASE_FILE__ + __INCLUDE_LEVEL__;"
        self.main += self.define("mixed", body)
        self.calls.append("mixed(noise)")

    def recursions(self, depth: int, linkage: str) -> None:
        size = self.rng.choice([320, 512, 900])
        body = (
            f"char text[{size}]; x = fill(text, {size}, x); {self.body(self.rng.randrange(4, 7))}"
        )
        self.main += self.define("label", body + " x += fill(text, 9, x) * noise;", linkage)
        self.main += "unsigned pong(unsigned); unsigned (*volatile next)(unsigned);\n"
        for name, callee in (("walk", "walk"), ("ping", "pong"), ("visit", "next")):
            body = f"if (x) {{ unsigned y = label(x); x = {callee}(x - 1) % 977 + y; noise += 0; }}"
            self.main += self.define(name, body)
        self.main += self.define("pong", f"x = ping(x); {self.body(5)}")
        self.calls += [f"walk({depth})", f"ping({depth})", f"(next = visit)({depth})"]

    def fortified(self) -> None:
        """Run with N arguments, the program overflows its Nth buffer within a struct."""
        self.main = "#include <string.h>\n" + self.main
        self.main += 'static const char source[256] = "text";\n'
        for number, copy in enumerate(self.rng.choices(["memcpy", "memmove", "strncpy"], k=3), 2):
            self.names.append(f"put{number}")
            self.main += (
                f"static void put{number}(char *to, unsigned n) {{ {copy}(to, source, n); }}\n"
                f"char buffer{number}[{self.rng.randrange(8, 40)}], padding{number}[256];\n"
            )
            body = f"put{number}(buffer{number}, x); x = fill(buffer{number}, 8, x);"
            self.main += self.define(f"store{number}", body)
            self.calls.append(f"store{number}(argc == {number} ? 44 : noise)")

    def library(self) -> str:
        """Its `hook` is overridden by the program."""
        self.main += "unsigned run(unsigned);\n"
        self.calls.append("run(11)")
        hook = self.define("hook", self.body(self.rng.choice([1, 3, 8])))
        return _HEAD + hook + self.define("run", f"x = hook(x) + 1; {self.body(2)}")
