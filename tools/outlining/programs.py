"""Random programs that repeat themselves, so that the outliner has much to do."""

import random
import subprocess
from pathlib import Path

_CSMITH = ["--concise", "--no-argc", "--max-funcs", "4", "--max-block-depth", "3"]
_CSMITH += ["--max-array-dim", "2", "--max-array-len-per-dim", "4", "--no-packed-struct"]
_SHORTEST_CSMITH = 8000
"""GCC folds most shorter sources to nearly nothing."""
CSMITH_FLAGS = ["-I/usr/include/csmith", "-Dprintf=print_checksum"]
_PARAMETERS = "(struct state *s, unsigned x, unsigned y)"

_STATEMENTS = (
    "x = x * {big} + s->words[{i}];",
    "s->words[{i}] ^= x >> {shift}; y += s->words[{j}];",
    "s->bytes[y & 15] += x; x ^= s->bytes[{i}] << {shift};",
    "s->halves[{i} & 3] = x; y -= s->halves[y & 3];",
    "if (x & {small}) s->words[{i}] += y; else y ^= {big};",
    "x += x < y ? s->words[{i}] : {small};",
    "y += (x > {small} && (int)y < {big}) + (x == y);",
    "if ((x ^ s->words[{i}]) % 23 == {i}) goto fail;",
    "if (s->bytes[{i}] == (y & 63)) {{ s->trace += {small}; return {j}; }}",
    "for (unsigned i = 0; i < (y & 3); ++i) x += s->words[i] * {small};",
    "x -= x % (s->words[{i}] | 1) / {small};",
    "s->wide += (unsigned long long)x * y + {big}{big}ULL; y ^= s->wide >> {shift};",
    "if (s->wide > ((unsigned long long)x << 32 | y)) s->wide -= s->wide >> {shift};",
    "s->single = s->single * 0.{small}f + (x & 255); if (s->single > {small}) y += s->single;",
    "s->precise = s->precise * 0.{big} + (y & 63); x += (unsigned)s->precise;",
    "{{ float f = s->single; y += {callee}(s, y, {small}); s->single = f / 3 + (y & 7); }}",
    "x += {callee}(s, y, {small});",
    "if ({callee}(s, x, s->words[{i}]) % 8 == 1) goto fail;",
    "if (x % 13 == {i}) return {callee}(s, y, x);",
    "y ^= hash({text}, x);",
    "if (y % 11 == {i}) {{ s->trace += hash({text}, {small}); return 0; }}",
    "x += sum(3, y, {small}u, s->words[{i}]);",
    "y += pointers[x & 3](s, y, x);",
    "if (y % 17 == {i}) return pointers[{j} & 3](s, x, y);",
    "{{ struct four t = *(struct four *)s->words; *(struct four *)(s->words + 4) = t; }}",
    "{{ char text[{small}] = {{0}}; text[0] = x; y += hash(text, y); }}",
    "if (s->may_throw && x % 29 == {i}) THROW(y);",
    "{{ GUARD(guard, {small}) x ^= {callee}(s, x, y); }}",
    "if (s->may_throw) y += catching({callee}, s, x);",
    "if (missing) missing(x, {small}); y += overridden(x);",
    "y += inlined(s, x + {i});",
)
_RARE = (
    "{{ char text[(x & 15) + 2]; text[0] = y; text[1] = 0; x += hash(text, {small}); }}",
    '__asm__ volatile("" : "+r"(x)); __asm__ volatile("nop");',
    "x += __builtin_return_address(0) != 0;",
    "if (x == {big} && y == {big}) finish(3);",
    "if (y == {big} && x == {small}) __builtin_trap();",
    "{{ static void *const to[] = {{&&a{u}, &&b{u}}}; goto *to[x & 1]; a{u}: x ^= y; b{u}:; }}",
)
_NESTED = (
    "{{ __attribute__((noinline)) unsigned inner(unsigned z) {{ {statement} return x + z; }}"
    " y += inner({small}); x ^= inner(y); }}"
)
_HEADER = """#include "board.h"
typedef unsigned function(struct state *, unsigned, unsigned);
struct four { unsigned words[4]; };
extern function *volatile pointers[4];
unsigned hash(const char *text, unsigned x), sum(int count, ...), overridden(unsigned x);
unsigned catching(function *callee, struct state *s, unsigned x);
__attribute__((weak)) void missing(unsigned, unsigned);
#ifndef __cplusplus
static
#endif
inline __attribute__((noinline)) unsigned inlined(struct state *s, unsigned x) {
  s->words[1] += x * 77; return hash("inlined", s->words[2] ^ x) + 1;
}
"""
_LIBRARY = """
__attribute__((noinline)) unsigned hash(const char *text, unsigned x) {
  while (*text) x = x * 33 + *text++;
  return x;
}
unsigned sum(int count, ...) {
  va_list arguments; va_start(arguments, count);
  unsigned total = 0;
  while (count--) total = total * 3 + va_arg(arguments, unsigned);
  va_end(arguments);
  return total;
}
__attribute__((noinline)) unsigned catching(function *callee, struct state *s, unsigned x) {
  volatile unsigned result = 5;
  TRY(result = callee(s, x, 9);)
  return result;
}
unsigned overridden(unsigned x) { return x * 5 + 2; }
"""
_MAIN = """
static unsigned exercise(function *callee, unsigned x, unsigned fuel, unsigned may_throw) {
  struct state s = {{x, 1, 2, x * 7, 4}, 0, fuel, may_throw};
  unsigned result = may_throw ? catching(callee, &s, x) : callee(&s, x, 3);
  for (int i = 0; i < 8; ++i) result = result * 31 + s.words[i] + s.bytes[i] + s.halves[i & 3];
  return result + s.trace + s.wide + (unsigned)s.single;
}
static unsigned expected[COUNT];
static volatile unsigned ticks;
static void tick(void) {
  unsigned which = ticks % COUNT;
  if (exercise(all[which], which, 1, 0) != expected[which]) finish(4);
  ticks = ticks + 1;
}
int main(void) {
  for (unsigned i = 0; INTERRUPTS && i < COUNT; ++i) expected[i] = exercise(all[i], i, 1, 0);
  if (INTERRUPTS) start_timer(tick);
  for (unsigned i = 0; i < COUNT; ++i) {
    unsigned total = 0;
    for (unsigned j = 0; j < 24; ++j)
      total = total * 7 + exercise(all[i], j * 2654435761u, 6, j & 1);
    for (unsigned j = 0; j < i; ++j) total += all[i] == all[j];
    print(total);
  }
  stop_timer();
  return INTERRUPTS && !ticks;
}
"""


def from_csmith(seed: int, folder: Path) -> dict[str, str]:
    """Two of csmith's programs, so that there is code to share between files."""
    sources = {"main.c": "int one(void), two(void);\nint main(void) { return one() + two(); }\n"}
    rng = random.Random(seed)
    for name in ("one", "two"):
        text = ""
        while len(text) < _SHORTEST_CSMITH:
            command = ["csmith", "--seed", str(rng.randrange(2**31)), *_CSMITH]
            # It writes a file about the platform where it runs.
            text = subprocess.check_output(command, cwd=folder, text=True)
        sources[f"{name}.c"] = f"#define main {name}\n{text}"
    return sources


def generated(seed: int, suffix: str, interrupts: bool, count: int = 12) -> dict[str, str]:
    """A program of `count` functions in two files, as C or as C++. It prints a line for each."""
    writer = _Writer(random.Random(seed), suffix == "c")
    files = ["", "__attribute__((weak)) unsigned overridden(unsigned x) { return x; }\n"]
    public: list[str] = []
    for number, file in enumerate(files):
        writer.callees, writer.bodies = list(public), []
        for _ in range(count // 2):
            name, is_public, text = writer.function()
            file += text
            public += [name] if is_public else []
        files[number] = file
    declarations = "".join(f"unsigned {name}{_PARAMETERS};\n" for name in public)
    pointers = ", ".join(writer.rng.choices(public, k=4))
    main = (
        f"{_LIBRARY}{files[0]}function *volatile pointers[4] = {{{pointers}}};\n"
        f"static function *const volatile all[] = {{{', '.join(public)}}};\n"
        f"enum {{ COUNT = {len(public)}, INTERRUPTS = {int(interrupts)} }};\n{_MAIN}"
    )
    head = _HEADER + declarations
    return {f"main.{suffix}": head + main, f"other.{suffix}": head + files[1]}


class _Writer:
    def __init__(self, rng: random.Random, is_c: bool) -> None:
        self.rng, self.is_c = rng, is_c
        self.callees: list[str] = []
        self.bodies: list[str] = []
        self.serial = 0
        self.idioms = [
            " ".join(self._filled(form) for form in rng.choices(_STATEMENTS, k=rng.randint(1, 3)))
            for _ in range(rng.randint(6, 16))
        ]

    def _filled(self, form: str) -> str:
        """Leaves the callee open, since not every function can call every other."""
        rng = self.rng
        self.serial += 1
        text = "".join(rng.choices(["ab", "\\n", "\\377", "@#;", '\\"', " "], k=rng.randint(0, 12)))
        return form.format(
            big=rng.randrange(1000, 1 << 29),
            small=rng.randrange(2, 200),
            shift=rng.randrange(1, 31),
            i=rng.randrange(8),
            j=rng.randrange(8),
            text=f'"{text}"',
            callee="CALLEE",
            statement="s->words[3] += x * y; s->trace ^= s->words[2] + z;",
            u=self.serial,
        )

    def _statement(self, may_switch: bool) -> str:
        rng, chance = self.rng, self.rng.random()
        if chance < 0.02:
            return self._filled(rng.choice([*_RARE, _NESTED] if self.is_c else _RARE))
        if chance < 0.12 and may_switch:
            return self._switch()
        return rng.choice(self.idioms) if chance < 0.75 else self._filled(rng.choice(_STATEMENTS))

    def _switch(self) -> str:
        rng = self.rng
        count = rng.choice([5, 8, 12, 30])
        ends = ["break;", "break;", "break;", "", "goto fail;", "if (s->fuel) goto again; break;"]
        cases = []
        for case in range(count):
            statement = self._statement(False) if rng.random() < 0.8 else ""
            cases.append(f"case {case}: {statement} {rng.choice(ends)}")
        return f"switch ((x + y) % {count + 1}) {{ {' '.join(cases)}; }}"

    def function(self) -> tuple[str, bool, str]:
        """Its name, whether other files see it, and its text. Some have the body of another."""
        rng = self.rng
        self.serial += 1
        name = f"f{self.serial}"
        if self.bodies and rng.random() < 0.2:
            body = self.bodies[-1]
        else:
            statements = (self._statement(True) for _ in range(rng.choice([1, 2, 4, 8, 16])))
            body = "\n  ".join(statements)
            while "CALLEE" in body:
                body = body.replace("CALLEE", rng.choice(self.callees[-4:] or ["pointers[1]"]), 1)
        self.bodies.append(body)
        self.callees.append(name)
        is_public = len(self.bodies) == 1 or rng.random() < 0.7
        start = "__attribute__((noinline))" if is_public else "static __attribute__((noinline))"
        if rng.random() < 0.04:
            start += ' __attribute__((section(".placed")))'
        return (
            name,
            is_public,
            f"{start} unsigned {name}{_PARAMETERS} {{\n"
            f"again: if (!s->fuel) return x; --s->fuel;\n  {body}\n  return x ^ y;\n"
            "fail: s->trace = s->trace * 3 + x; return y + 1;\n}\n",
        )
