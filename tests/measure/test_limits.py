"""Executed instructions and stack depth, on programs whose figures are known."""

import shlex
import subprocess

import gin
import pytest

from mlcompopt import api
from mlcompopt.base.errors import UserError
from mlcompopt.measure.guards.stack import StackDepth
from mlcompopt.measure.limits import Limits
from mlcompopt.measure.trial import Build, Program
from mlcompopt.measure.worker.checking import Check, CheckFailedError
from mlcompopt.measure.worker.counting import count_instructions
from mlcompopt.pool import SharedFile
from mlcompopt.run.reporting.record import RunRecord
from mlcompopt.toolchains.configuration import Configuration
from mlcompopt.toolchains.policy import Policy
from tests.projects import BOARD, CORTEX_M
from tests.support import require

_LOOPS = {
    False: '__asm__ volatile("mov $%d, %%%%ecx; 1: dec %%%%ecx; jnz 1b" ::: "ecx")',
    True: '__asm__ volatile("movw r0, #%d; 1: subs r0, #1; bne 1b" ::: "r0")',
}
_QEMU = "qemu-system-arm -M mps2-an386 -display none -nic none -semihosting -kernel {program}"


def program(folder, source, *flags, firmware=False):
    folder.mkdir(exist_ok=True)
    (folder / "a.c").write_text(source)
    board = [*CORTEX_M, "-nostdlib", f"-T{BOARD / 'board.ld'}", BOARD / "startup.c"] * firmware
    argv = [require("clang-22"), "-Oz", "-fuse-ld=lld", *board, *flags, "a.c", "-o", "app"]
    subprocess.run(argv, cwd=folder, check=True)
    return folder / "app"


@pytest.mark.parametrize(
    ("firmware", "command", "runs"),
    [
        (False, 'sh -c \'"$0" && "$0"\' {program}', 2),
        (True, f"sh -c '{_QEMU}'", 1),
        (True, "/usr/bin/" + _QEMU, 1),
    ],
)
def test_a_longer_loop_adds_exactly_its_instructions(tmp_path, firmware, command, runs):
    require("qemu-system-arm" if firmware else "valgrind")
    counts = []
    for turns in (1000, 6000):
        folder = tmp_path / f"{turns},%p"
        app = program(
            folder, f"int main() {{ {_LOOPS[firmware] % turns}; return 0; }}", firmware=firmware
        )
        found = count_instructions(Check.parse(command, "workload"), app, "app", folder, 60)
        counts.append(sum(found.values()))
    assert counts[1] - counts[0] == 2 * 5000 * runs


def test_what_ran_before_a_fork_counts_once(tmp_path, tmp_path_factory):
    require("valgrind")
    source = """#include <unistd.h>
        int main(int n) { for (volatile int i = 0; i < 500000; i++);
          while (--n) if (!fork()) _exit(0); }"""
    app = program(tmp_path, source, "-w")

    def executed(command):
        scratch = tmp_path_factory.mktemp("scratch")
        workload = Check.parse(command, "workload")
        return sum(count_instructions(workload, app, "app", scratch, 60).values())

    alone = executed("{program}")
    assert alone <= executed("{program} 1 2 3") < 1.1 * alone


def test_a_qemu_with_another_interface_is_named(tmp_path):
    (qemu := tmp_path / "qemu-system-arm").write_text("#!/bin/sh\necho QEMU version 11.1.0\n")
    qemu.chmod(0o755)
    app = program(tmp_path, "int main() {}", firmware=True)
    with pytest.raises(CheckFailedError, match=r"is qemu 11\.1"):
        count_instructions(Check.parse(f"{qemu} {{program}}", "workload"), app, "app", tmp_path, 60)


def test_a_workload_that_never_runs_the_program_is_refused(tmp_path):
    require("valgrind")
    app = program(tmp_path, "int main() {}")
    with pytest.raises(CheckFailedError, match="never ran app"):
        count_instructions(Check.parse("test -f {program}", "workload"), app, "app", tmp_path, 60)


_CHAIN = """
#define USE(size) char room[size]; __asm__ volatile("" :: "r"(room) : "memory")
__attribute__((noinline)) void leaf(void) { USE(LEAF); }
__attribute__((noinline)) void side(void) { USE(SIDE); }
void handler(void) { USE(HANDLER); }
void (*volatile hook)(void) = handler;
__attribute__((noinline)) void middle(void) { USE(MIDDLE); hook(); hook = handler; }
int main(void) { leaf(); side(); middle(); return 0; }
"""


@pytest.mark.parametrize(
    ("change", "entry"),
    [
        ({"LEAF": 1064}, None),
        ({"LEAF": 1080}, "leaf"),
        ({"SIDE": 900}, None),
        ({"HANDLER": 400}, "handler"),
        ({"MIDDLE": 400}, "middle"),
    ],
)
def test_only_growth_that_can_add_to_the_peak_breaks_the_stack_limit(tmp_path, change, entry):
    def build(name, **sizes):
        sizes = {"LEAF": 1000, "SIDE": 200, "HANDLER": 200, "MIDDLE": 200} | sizes
        app = program(
            tmp_path / name, _CHAIN, *(f"-D{k}={v}" for k, v in sizes.items()), firmware=True
        )
        return Build(0, {}, 0, program=Program(SharedFile(app), None, (), True, False))

    stack, before, after = StackDepth(64), build("before"), build("after", **change)
    assert 1000 < stack.cost(before) < 1064
    assert stack.cost(after) - stack.cost(before) == change.get("LEAF", 1000) - 1000
    broken = list(stack.violations(before, after))
    assert entry in broken[0].functions if entry else not broken


_HOT = """
volatile long total;
static void hot(long x) { total = total * 3 + x; total ^= x >> 2; }
static void cold(long x) { total += x * 5; total ^= x >> 3; }
__attribute__((noinline)) void rare(long x) {
  cold(x); cold(x + 1); cold(x + 2); cold(x + 3); cold(7); cold(9);
}
int main(int count, char** words) {
  for (long i = 0; i < 50000; i++) {
    hot(i); hot(i + 1); hot(i + 2); hot(i + 3); hot(i + 4); hot(i + 5);
  }
  rare(count);
  return 0;
}
"""


@pytest.fixture(scope="module")
def hot(tmp_path_factory):
    """A corpus in which calling `hot` and `cold` saves bytes, and only the first costs time."""
    return corpus_of_hot(tmp_path_factory.mktemp("hot"), "-O2")


def corpus_of_hot(folder, *level):
    require("valgrind")
    (folder / "a.c").write_text(_HOT)
    flags = [*level, "-fno-asynchronous-unwind-tables", "-fno-unroll-loops"]
    compile_, link = [require("clang-22"), *flags, "-c", "a.c"], "clang-22 -fuse-ld=lld a.o -o app"
    (folder / "compile_commands.json").write_text(
        f'[{{"directory": ".", "file": "a.c", "command": "{shlex.join(compile_)}"}}]'
    )
    subprocess.run(compile_, cwd=folder, check=True)
    subprocess.run(link.split(), cwd=folder, check=True)
    return api.extract(folder, folder / "corpus", link_command=link)


def test_a_limit_on_speed_costs_only_the_gain_in_hot_code(hot, tmp_path):
    limits = {"workload_command": "{program}", "max_slowdown": 0.01, "workers": api.Workers(1)}
    bindings = ["Search.levers = ['answers']", "Search.switches = False", "Search.rounds = 12"]
    try:
        best = api.shrink(hot, tmp_path / "run", gin=bindings, **limits)
    finally:
        gin.clear_config()
    before, after = best.programs["corpus"].others["instructions"]
    assert Policy.load(tmp_path / "run/best_policy").config.answers == {"cold": False}
    assert best.linked_reduction > 0 and before <= after <= 1.01 * before

    Policy((), (), config=Configuration("plain", answers={"cold": False, "hot": False})).save(
        tmp_path / "both"
    )
    unlimited = api.evaluate(hot, tmp_path / "both", workers=api.Workers(1))
    assert unlimited.linked_reduction > best.linked_reduction
    with pytest.raises(UserError, match="more instructions than --max_slowdown"):
        api.evaluate(hot, tmp_path / "both", must_build=True, **limits)


@pytest.mark.thorough
def test_for_speed_the_hot_function_is_inlined_and_each_point_of_the_front_is_real(tmp_path):
    hot = corpus_of_hot(tmp_path, "-Os", "-mllvm", "-inline-threshold=0")
    settings = {"workload_command": "{program}", "objective": "speed", "workers": api.Workers(1)}
    try:
        bindings = ["Search.levers = ['answers']", "Search.rounds = 5"]
        best = api.shrink(hot, tmp_path / "run", gin=bindings, **settings)
    finally:
        gin.clear_config()
    assert Policy.load(tmp_path / "run/best_policy").config.answers == {"hot": True}
    assert best.gain > 0.1 and best.linked_reduction < 0
    page = (tmp_path / "run/report.html").read_text()
    assert "fewer instructions" in page and "Size against speed" in page
    small, *_, fast = RunRecord.read(tmp_path / "run").facts.front
    assert small.size < fast.size and small.instructions > fast.instructions
    again = api.evaluate(hot, tmp_path / "run/front" / fast.name, strict=True, **settings)
    assert again.sizes.policy_linked_size == fast.size
    assert again.costs[1] == pytest.approx(fast.instructions, rel=1e-3)


def test_the_workload_must_pass_on_the_users_own_build(hot):
    with pytest.raises(
        UserError, match=r"own build of app, the workload exited with 1\nMend --work"
    ):
        api.evaluate(hot, "builtin", workload_command="false {program}", workers=api.Workers(1))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ((None, 0.01, None), "Add --workload_command"),
        (("{program}", 5, None), "0.01 allows 1%"),
        (("{program}", float("nan"), None), "0.01 allows 1%"),
        ((None, None, None, "speed"), "Add --workload_command"),
        (("./bench", None, None), "--workload_command='"),
        ((None, None, -1), "0 or more bytes"),
        (("{program}", None, None), "for a real program"),
        ((None, None, 0), "for a real program"),
    ],
)
def test_limits_that_mean_nothing_are_refused(values, message):
    with pytest.raises(UserError, match=message):
        Limits.parse(*values).objective([])
