"""`shrink` and `evaluate` on programs that a smaller build could break, and with faulty checks."""

import json
import shlex
import time

import pytest

from mlcompopt.api.shrinking import Shrinking, shrink
from mlcompopt.corpus import open_corpus
from mlcompopt.corpus.builds import DatabaseCapture
from mlcompopt.measure.worker import BuildWorker
from mlcompopt.measure.worker.checking import CheckFailedError, run_check
from mlcompopt.optimizers.search.settings import Search
from mlcompopt.pool import LocalWorkerPool, plan_cpus
from mlcompopt.run.reporting import findings
from mlcompopt.run.reporting.record import RunRecord
from mlcompopt.toolchains.configuration import Configuration
from mlcompopt.toolchains.policy import Policy
from tests.deploy.helpers import LAUNCHER, run
from tests.deploy.test_sources_prevail import callees
from tests.optimizers.gradient.runs import lines
from tests.optimizers.search.test_shrink import script, search
from tests.support import mlcompopt, require

_STEPS = (
    "(int x) { noise = x; noise *= x; noise ^= x; noise /= x | 1; noise -= x; return noise; }\n"
)
# Inlining either function saves bytes. Only `harmless` may be.
_HEAD = f"volatile int noise;\nint harmless{_STEPS}"
_RECURSION = f"""{_HEAD}
__attribute__((noinline)) int format(volatile char *t, int v) {{ return *t = v & noise; }}
int risky(int v) {{ char t[512]; noise += v; noise *= v; return format(t, v) + format(t, 1); }}
int walk(int n) {{ return n ? (risky(n) + walk(n - 1)) % 97 : 0; }}
int main(void) {{ return walk(50000) + harmless(noise) == 12345; }}
"""
_SECTION = f"""{_HEAD} __attribute__((section(".ramfunc"))) int risky{_STEPS.replace("^", "|")}
__attribute__((noinline)) int walk(int n) {{ return risky(n) + 1; }}
int main(void) {{ return walk(noise) + harmless(noise) == 12345; }}
"""


class Small:
    """A program of one source."""

    def __init__(self, folder, source, *flags, link_flags=()):
        folder.mkdir(exist_ok=True)
        (folder / "a.c").write_text(source)
        common = [require("clang-22"), "-Oz", "-ffunction-sections", *flags]
        self.folder, self.compile = folder, [*common, "-c", "a.c", "-o", "a.o"]
        self.link = [*common, "a.o", "-fuse-ld=lld", "-Wl,--gc-sections", *link_flags, "-o", "app"]
        entry = {"directory": str(folder), "file": "a.c", "arguments": self.compile}
        (folder / "compile_commands.json").write_text(json.dumps([entry]))
        run(*self.compile, cwd=folder)
        run(*self.link, cwd=folder, check=False)
        DatabaseCapture(folder, link_command=shlex.join(self.link)).extract(folder / "corpus")
        self.corpus = open_corpus(folder / "corpus")

    def build(self, policy):
        for step in (self.compile, self.link):
            run(LAUNCHER, *step, cwd=self.folder, policy=policy)
        return self.folder / "app"


@pytest.fixture(scope="module")
def recursive(tmp_path_factory):
    return Small(tmp_path_factory.mktemp("recursive"), _RECURSION)


def test_a_choice_that_breaks_a_guard_is_dropped_and_the_rest_stays(recursive, clang22, tmp_path):
    policy, best = search(tmp_path, recursive.corpus, clang22, levers=["answers"])
    assert policy.config.answers == {"harmless": True}
    run(recursive.build(tmp_path / "best_policy"), cwd=tmp_path)
    (program,) = best["programs"].values()
    assert {"placement", "recursion", "hardening"} <= {*program["guards"]}
    record = RunRecord.read(tmp_path)
    assert "These guards held: delicate code, placement" in " ".join(findings.remarks(record.best))
    assert "stack frame of walk" in " ".join(findings.run_remarks(record))


def test_an_option_is_overruled_for_the_function_concerned(recursive, clang22, tmp_path):
    start = Policy((), (), config=Configuration("plain", options=("-inline-threshold=500",)))
    policy, _ = search(tmp_path, recursive.corpus, clang22, 0, ["answers"], start=start)
    assert (policy.config.options, policy.config.answers) == (
        start.config.options,
        {"risky": False},
    )


@pytest.mark.parametrize("flags", [[], ["-flto"]])
@pytest.mark.thorough(after=1)
def test_a_function_stays_in_its_section_even_from_an_earlier_policy(clang22, tmp_path, flags):
    source = _SECTION.replace("risky(n) + 1", "risky(n) * risky(noise)")
    program, kind = Small(tmp_path / "source", source, *flags), "full" if flags else "plain"
    answers = {"risky": True, "harmless": True}
    start = Policy((), (), config=Configuration(kind, ("-inline-threshold=500",), answers))
    policy, _ = search(tmp_path / "run", program.corpus, clang22, 1, ["answers"], start=start)
    assert policy.config.answers.get("risky") is not True
    assert "risky" in callees(program.build(tmp_path / "run/best_policy"), "walk")


def test_a_library_keeps_its_hook(clang22, tmp_path):
    source = """volatile int noise; int hook(int x) { return x * noise + noise * noise - noise; }
        int walk(void) { return hook(noise) + 1; }"""
    program = Small(tmp_path / "source", source, "-fPIC", link_flags=["-shared"])
    assert "hook" in callees(program.folder / "app", "walk")
    search(tmp_path / "run", program.corpus, clang22, 6)
    assert "hook" in callees(program.build(tmp_path / "run/best_policy"), "walk")


def test_an_image_that_overflows_gains_nothing_by_undefined_symbols(clang22, tmp_path):
    source = f"""volatile int noise; inline __attribute__((flatten)) int helper(int x) {{
        return noise + x; }} int main(void) {{ return {"helper(noise) * " * 40} 1; }}"""
    (tmp_path / "small.ld").write_text(
        "MEMORY { FLASH : ORIGIN = 0, LENGTH = 64 } SECTIONS { .text : { *(.text*) } > FLASH }"
    )
    flags = ["--target=thumbv7em-none-eabi", "-nostdlib", "-Wno-unused-command-line-argument"]
    program = Small(tmp_path, source, *flags, link_flags=["-Tsmall.ld", "-Wl,-e,main"])
    start = Policy((), (), config=Configuration("plain", answers={"helper": False}))
    policy, _ = search(tmp_path / "run", program.corpus, clang22, 2, ["answers"], start=start)
    assert not policy.config.answers


def test_evaluate_fails_a_policy_that_an_edit_has_made_unsafe(recursive, tmp_path):
    config = Configuration("plain", answers={"risky": True})
    Policy((), (), config=config).save(tmp_path / "policy")
    for program, words in (
        (recursive, "grows the stack frame of walk"),
        (Small(tmp_path / "source", _SECTION), "risky, which is in .ramfunc, into walk"),
    ):
        flags = f"--data_path={program.corpus.path}", f"--policy_path={tmp_path / 'policy'}"
        done = mlcompopt("evaluate", *flags, "--num_workers=1", check=False)
        assert done.returncode == 1 and words in done.stderr


def test_a_stored_result_is_checked_again(recursive, clang22, tmp_path):
    root, corpus = tmp_path / "run", recursive.corpus
    first, _ = search(root, corpus, clang22, levers=["answers"], check=script(tmp_path, ""))
    stricter = script(tmp_path, "sys.exit(b'harmless' not in binary)")
    second, best = search(root, corpus, clang22, 0, ["answers"], check=stricter)
    assert first.config.answers and not second.config.answers and best["linked_reduction"] == 0


@pytest.mark.parametrize("failures", [1, 4])
def test_an_outage_of_the_check_bars_no_choice(recursive, clang22, tmp_path, monkeypatch, failures):
    monkeypatch.setattr("mlcompopt.optimizers.search.optimizer._RETRY_SECONDS", 0)
    check = script(
        tmp_path,
        f"log = open({str(tmp_path / 'runs')!r}, 'a')\nlog.write('x')\n"
        f"sys.exit(1 < log.tell() <= {1 + failures})",
    )
    search(tmp_path / "run", recursive.corpus, clang22, levers=["answers"], check=check)
    assert not json.loads((tmp_path / "run/search.json").read_text())["barred"]


def late(root, program, toolchain, **more):
    """A search whose budget, and the grace after it, have run out before it starts."""
    settings = {
        "search": Search(["options"], (), switches=True, rounds=None),
        "started": time.monotonic() - 100,
        **more,
    }
    request = Shrinking(root, toolchain, program.corpus, 30, plan_cpus(1), **settings)
    shrink(request, lambda *_: LocalWorkerPool(BuildWorker, 1))
    return RunRecord.read(root)


def test_a_budget_that_has_run_out_is_kept_and_named(recursive, clang22, tmp_path):
    record = late(tmp_path, recursive, clang22)
    assert record.facts.trials == 0 and {each.size for each in record.facts.switches[1:]} == {0}
    assert "time budget ran out" in findings.verdict(record)[0]


def test_a_check_that_hangs_is_not_bisected_past_the_budget(recursive, clang22, tmp_path):
    runs = tmp_path / "runs"
    check = script(
        tmp_path,
        f"import signal\nopen({str(runs)!r}, 'a').write('x')\n"
        "b'harmless' in binary or signal.pause()",
    )
    start = Policy((), (), config=Configuration("plain", answers={"harmless": True}))
    record = late(tmp_path / "run", recursive, clang22, check=check, start=start)
    # The baseline's run, the candidate's, and the second try that any failing step gets.
    assert runs.read_text() == "xxx" and record.best.linked_reduction == 0
    assert "still running" in str(lines(tmp_path / "run/validation.jsonl")[-1]["failures"])


def test_a_checks_output_is_capped(tmp_path):
    (tmp_path / "binary").touch()
    check = script(
        tmp_path,
        "import os, stat\nassert not stat.S_ISREG(os.fstat(1).st_mode)\n"
        "print('x' * 50_000_000, flush=True)\nsys.exit('its last words')",
    )
    with pytest.raises(CheckFailedError, match=r"^.{,400}\nits last words$"):
        run_check(check, tmp_path / "binary", tmp_path / "copy", None)
