"""Tiny C programs with their own Makefiles, for GCC here and for a Cortex-M4."""

import dataclasses
import random
import re
import subprocess
from pathlib import Path

from mlcompopt import api
from mlcompopt.corpus import open_corpus
from mlcompopt.corpus.tools import toolchain_of
from mlcompopt.toolchains.elf import loaded_bytes
from tests.measuring import fitted
from tests.support import mlcompopt, require

BOARD = Path(__file__).parents[2] / "tools" / "programs" / "firmware"
QEMU = "qemu-system-arm -M mps2-an386 -display none -nic none -semihosting -kernel"
FIRMWARE = """\
CC = arm-none-eabi-gcc
CFLAGS = -mcpu=cortex-m4 -mthumb -Os -ffunction-sections -fdata-sections -ffreestanding {flags}
OBJECTS = startup.o main.o one.o two.o
app.bin: app.elf
\tarm-none-eabi-objcopy -O binary $< $@
app.elf: $(OBJECTS)
\t$(CC) $(CFLAGS) -nostdlib -Tboard.ld -Wl,--gc-sections $^ -o $@ $(LDFLAGS)
clean:
\trm -f *.o app.*
"""
HOSTED = """\
CC = {compiler}
CFLAGS = -Os {flags}
app: main.o one.o two.o
\t$(CC) $(CFLAGS) $^ -o $@
clean:
\trm -f *.o app
"""


def unit(name):
    """Loops and helpers, of which GCC's switches and its inlining change the size."""
    rng, lines = random.Random(name), ["extern volatile unsigned seed; void note(unsigned);"]
    for n in range(5):
        a, b, c = (rng.randint(300, 99999) for _ in range(3))
        lines += [
            f"static unsigned {name}_mix{n}(unsigned x) {{ note(x ^ {a}); return x * {b} + 1; }}",
            f"unsigned {name}{n}(unsigned *v, unsigned n) {{ unsigned s = seed;",
            f"  for (unsigned i = 0; i < n; ++i) {{ note(v[i] + {a}); v[i] = s * {b} + {c};",
            f"    if (s & 1) s += {name}_mix{n}(v[i]); else note({c}); }} return s; }}",
        ]
    return "\n".join(lines) + "\n"


def write_sources(folder):
    """The program exits with a checksum."""
    folder.mkdir(parents=True, exist_ok=True)
    names = [f"{name}{n}" for name in ("one", "two") for n in range(5)]
    for name in ("one", "two"):
        (folder / f"{name}.c").write_text(unit(name))
    (folder / "main.c").write_text(
        "".join(f"unsigned {name}(unsigned *, unsigned);\n" for name in names)
        + "volatile unsigned seed = 7; static unsigned total, v[8];\n"
        + "void note(unsigned x) { total = total * 31 + x; }\n"
        + "__attribute__((noinline)) int main(void) {\n"
        + "".join(f"  note({name}(v, seed));\n" for name in names)
        + "  return total >> 8 & 63; }\n"
    )


def hosted(folder, compiler="gcc", flags=""):
    require(compiler.split()[-1])
    write_sources(folder)
    (folder / "Makefile").write_text(HOSTED.format(compiler=compiler, flags=flags))
    return folder


def firmware(folder, flags="", flash="256K", sections="", is_startup_plain=False):
    """`sections` goes at the end of the linker script's. No option changes a plain start-up."""
    require("arm-none-eabi-gcc")
    plain = "startup.o: CFLAGS += -O0 -fno-lto\n" if is_startup_plain else ""
    write_sources(folder)
    (folder / "Makefile").write_text(FIRMWARE.format(flags=flags) + plain)
    (folder / "startup.c").write_bytes((BOARD / "startup.c").read_bytes())
    write_script(folder, flash, sections)
    return folder


def write_script(folder, flash="256K", sections=""):
    script = (BOARD / "board.ld").read_text().replace("256K", str(flash))
    (folder / "board.ld").write_text(re.sub(r"\}\n$", lambda _: f"{sections}\n}}\n", script))


def shell(folder, command, check=True):
    done = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stderr
    return done


def watch(folder, monkeypatch, program="app", build="make", clean="make clean"):
    """Extracts the build in `folder` to a corpus beside it."""
    monkeypatch.chdir(folder)
    output = folder.with_name(f"{folder.name}.corpus")
    commands = {"build_command": build, "clean_command": clean}
    api.extract(output_dir=output, program=program, workers=api.Workers(1), **commands)
    return open_corpus(output)


def gcc_policy(
    corpus, options=("-fno-move-loop-invariants", "-fno-tree-loop-im"), is_verified=False, **choices
):
    """Stores a policy beside the corpus that is fitted to its program, and returns its path."""
    empty = toolchain_of(corpus.graph).empty_policy(corpus.kind)
    policy = dataclasses.replace(empty, config=empty.config._replace(options=options, **choices))
    fitted(policy, corpus, is_verified).save(path := corpus.path.with_suffix(".policy"))
    return path


def run_under(policy, folder, *command, **options):
    return mlcompopt("run", f"--policy_path={policy}", "--", *command, cwd=folder, **options)


def size(binary):
    """Text plus data, by binutils."""
    text, data = subprocess.check_output([require("size"), binary]).split()[6:8]
    return int(text) + int(data)


def loaded(file):
    return loaded_bytes(file.read_bytes())
