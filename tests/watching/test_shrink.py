"""`shrink` on a watched build, from the command line to the user's own build under the result."""

import functools
import json
import os
import re
import signal
import subprocess

import pytest

from mlcompopt import api
from mlcompopt.toolchains.policy import Policy
from tests.support import MLCOMPOPT, mlcompopt, require, wait_until
from tests.watching import kit

BUILD = ("--build_command=make", "--clean_command=make clean", "--num_workers=1")


def shrink(folder, *flags, rounds=5, **options):
    common = "--root_dir=run", f"--gin_bindings=Search.rounds={rounds}", *BUILD
    done = mlcompopt("shrink", *common, *flags, cwd=folder, **options)
    return " ".join(f"{done.stdout} {done.stderr}".split())


def write_check(folder, runner, program):
    """Passes for a binary that gives the result of the one that is built now."""
    result = kit.shell(folder, f"{runner} ./{program}", check=False).returncode
    (folder / "test.sh").write_text(f'{runner} "$1"; test $? = {result}\n')
    return "--check_command=sh test.sh {program}"


@pytest.mark.parametrize(("flags", "limit"), [("", "region"), ("-flto", "assert")])
@pytest.mark.thorough(after=1)
def test_a_firmware_that_does_not_fit_is_shrunk_until_it_does(tmp_path, flags, limit):
    require("qemu-system-arm")
    folder = kit.firmware(tmp_path, flags)
    kit.shell(folder, "make")
    check, capacity = (
        write_check(folder, kit.QEMU, "app.bin"),
        (folder / "app.bin").stat().st_size - 8,
    )
    if limit == "region":
        kit.write_script(folder, capacity)
    else:
        test = f'ASSERT(LOADADDR(.data) + SIZEOF(.data) <= {capacity}, "too big")'
        kit.write_script(folder, sections=f". = {test};")
    assert kit.shell(folder, "make clean && make", check=False).returncode
    script, objects = (folder / "board.ld").read_bytes(), kit.loaded(folder / "main.o")

    said = shrink(folder, "--program=app.bin", check)
    assert ("It overflows FLASH by 8 bytes" if limit == "region" else 'ASSERT "too big"') in said
    assert "With the policy, app.bin fits." in said
    assert "and that app.bin passed the check" in said
    # The tree is as its own build leaves it, which fails in the link.
    assert not list(folder.glob("app.*")) and (folder / "board.ld").read_bytes() == script
    assert kit.loaded(folder / "main.o") == objects

    kit.shell(folder, "make clean")
    kit.run_under("run/best_policy", folder, "make")
    kit.shell(folder, "sh test.sh app.bin")
    length = (folder / "app.bin").stat().st_size
    assert f"your own `make` gives {kit.size(folder / 'app.elf'):,} bytes" in said
    assert re.search(rf"FLASH {capacity + 8:,} {length:,} of", said) and length <= capacity
    report = api.evaluate(folder / "run/corpus", folder / "run/best_policy", workers=api.Workers(1))
    assert [program.overflow for program in report.programs.values()] == [{}]
    assert json.loads((folder / "run/best_policy/policy.json").read_text())["version"] == 4


@pytest.mark.parametrize("lto", ["", "-flto -fuse-ld=lld -Wno-unused-command-line-argument"])
@pytest.mark.thorough(after=1)
def test_a_clang_build_gets_clangs_policy(tmp_path, lto):
    folder = kit.hosted(tmp_path, require("clang-22"), lto)
    if not lto:
        (folder / "Makefile").write_text(
            "app:\n\tclang-22 -Oz main.c one.c two.c -o app\nclean:\n\trm -f app\n"
        )
    kit.shell(folder, "make")
    before, check = kit.size(folder / "app"), write_check(folder, "", "app")
    said = shrink(folder, "--program=app", check, rounds=2)
    assert kit.size(folder / "app") == before
    kit.shell(folder, "make clean")
    kit.run_under("run/best_policy", folder, "make")
    assert f"your own `make` gives {kit.size(folder / 'app'):,} bytes" in said
    assert kit.size(folder / "app") < before
    assert Policy.load(folder / "run/best_policy").config.gcc is None


def test_ctrl_c_in_a_build_under_the_policy_leaves_the_tree_without_it(tmp_path):
    folder = kit.firmware(tmp_path)
    kit.shell(folder, "make")
    plain = (folder / "app.bin").read_bytes()
    (folder / "plain").write_bytes(plain)
    with (folder / "Makefile").open("a") as file:  # It stalls once it has made something else.
        file.write(
            ".DEFAULT_GOAL = all\nall: app.bin\n"
            "\tcmp -s app.bin plain || { touch ready; sleep 600; }\n"
        )
    argv = [*MLCOMPOPT, "shrink", "--root_dir=run", "--program=app.bin", *BUILD]
    argv.append("--gin_bindings=Search.rounds=5")
    # A shell starts its background jobs with SIGINT ignored, and their children inherit that.
    heeding = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(argv, cwd=folder, start_new_session=True, preexec_fn=heeding) as process:
        wait_until(lambda: (folder / "ready").exists() or process.poll() is not None)
        os.killpg(process.pid, signal.SIGINT)
    assert process.returncode == 128 + signal.SIGINT
    assert (folder / "app.bin").read_bytes() == plain


@pytest.mark.thorough
def test_a_generated_source_that_differs_each_time_is_named_at_the_end(tmp_path):
    folder = kit.firmware(tmp_path)
    (folder / "count.sh").write_text(
        'echo x >> builds; echo "const char builds[$(wc -l < builds)000] = {1};" > count.c\n'
    )
    with (folder / "Makefile").open("a") as file:
        file.write("LDFLAGS = -Wl,-u,builds\napp.elf: count.o\ncount.c: main.o\n\tsh count.sh\n")
    said = shrink(folder, "--program=app.bin", check=False)
    assert re.search(r"isn't repeatable: it leaves another \S*count.c", said)
    assert "Confirmed" not in said


def test_a_binary_that_has_failed_the_check_is_never_delivered(tmp_path):
    folder = kit.hosted(tmp_path)
    kit.shell(folder, "make && cp app own")
    # It fails on a new binary, and passes if it is asked again.
    (folder / "test.sh").write_text(
        'mkdir busy || touch overlapped; seen=seen-$(objcopy -O binary "$1" /dev/stdout | md5sum)\n'
        'rmdir busy; [ "$(size < /dev/null "$1" | cut -f1)" = "$(size own | cut -f1)" ] && exit\n'
        '[ -e "$seen" ] && exit; touch "$seen"; exit 1\n'
    )
    said = shrink(folder, "--program=app", "--check_command=sh test.sh {program}", rounds=3)
    assert list(folder.glob("seen-*")) and not (folder / "overlapped").exists()
    assert "Confirmed" not in said
    assert not Policy.load(folder / "run/best_policy").config.count_entries()
