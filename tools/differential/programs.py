"""Random programs whose output shows whether a build has kept to what their source says."""

import random
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

_CSMITH = ["--concise", "--no-argc", "--max-funcs", "4", "--max-block-depth", "3"]
_CSMITH += ["--max-array-dim", "2", "--max-array-len-per-dim", "4", "--no-packed-struct"]
_HEAD = """#ifdef __cplusplus
extern "C"
#endif
int printf(const char *, ...);
extern volatile unsigned noise;
unsigned fill(volatile char *text, unsigned size, unsigned x);
"""


@dataclass
class Program:
    """It is linked with runtime/other.c, and with `library`, built as a shared library."""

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


def generated(seed: int, bare_metal: bool) -> Program:
    """Each has weak symbols, a section and recursions. A hosted one has FORTIFY or a library."""
    writer = _Writer(random.Random(seed))
    suffix = writer.rng.choice(["c", "cpp"])
    writer.helpers()
    writer.weak()
    writer.placed(".data.ramfunc" if bare_metal else "fastcode", bare_metal)
    # A frame that grows by a callee's buffer overflows the stack: 1 MB on the board, else 8 MB.
    writer.recursions(4_000 if bare_metal else 30_000, "inline" if suffix == "cpp" else "static")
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
            inside = "(unsigned long)__builtin_return_address(0) >= 0x20000000"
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
