"""`shrink` on a small real program, checked by real rebuilds."""

import json
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from mlcompopt.api.shrinking import Shrinking, shrink
from mlcompopt.base.errors import UserError
from mlcompopt.deploy.exporting import export
from mlcompopt.measure.worker import BuildWorker
from mlcompopt.measure.worker.checking import Check
from mlcompopt.optimizers.search.settings import Search
from mlcompopt.pool import LocalWorkerPool, plan_cpus
from mlcompopt.toolchains.functions import places_of
from mlcompopt.toolchains.policy import Policy
from tests.optimizers.gradient.runs import lines
from tests.programs import crowded
from tests.projects import Project, size
from tests.support import MLCOMPOPT, mlcompopt, wait_until


def search(
    root, corpus, toolchain, rounds=4, levers=("options", "files", "answers", "levels"), **more
):
    settings = Search(levers, more.pop("options", ()), switches=False, rounds=rounds)
    more.setdefault("builtin", False)
    request = Shrinking(root, toolchain, corpus, 1e6, plan_cpus(2), search=settings, **more)
    shrink(request, lambda *_: LocalWorkerPool(BuildWorker, 2))
    best = [line for line in lines(root / "validation.jsonl") if line["best"]][-1]
    return Policy.load(root / "best_policy"), best


def script(folder, text):
    """A check in Python, which gets the binary's content as `binary`."""
    (folder / "check.py").write_text(f"import sys\nbinary = open(sys.argv[1], 'rb').read()\n{text}")
    return Check.parse(shlex.join([sys.executable, "-S", str(folder / "check.py"), "{program}"]))


def test_one_command_goes_from_a_build_to_a_smaller_binary(tmp_path):
    project = Project(tmp_path / "my source", flags=[], link_flags=["-fuse-ld=lld"])
    project.build()
    before, result, root = size(project.app), project.result(), tmp_path / "run"
    said = mlcompopt(
        "shrink",
        f"--compile_commands={project.folder}",
        f"--link_command={shlex.join(project.link)}",
        f"--root_dir={root}",
        f"--check_command={project.check_command()}",
        "--gin_bindings=Search.rounds=4",
        "--nonetwork",
    ).stdout
    project.build(root / "best_policy")
    assert size(project.app) < before and project.result() == result
    assert f"{before:,}" in said and f"{size(project.app):,}" in said
    assert "The check passed in" in said and "--format=make" in said and "Vec<" in said
    assert "Vec&lt;" in (root / "report.html").read_text()
    facts = json.loads((root / "run.json").read_text())
    assert sum(gain for _, gain, _ in facts["levers"]) == before - size(project.app)

    assert said.index("The ladder") < said.index("Functions that")
    assert {"sections", "lto"} < {name for name, *_ in facts["switches"]}
    flags = []
    for _, foretold, more, _ in facts["switches"][1:]:
        flags += more.split()
        project.build(None, [flag for flag in flags if flag.startswith("-f")], flags)
        assert size(project.app) == foretold


@pytest.mark.parametrize(("kind", "firmware"), [("plain", True), ("full", False)])
@pytest.mark.thorough(after=1)
def test_registers_are_allocated_for_each_function(built, clang22, tmp_path, kind, firmware):
    original = built(kind, firmware, "clang-22", crowded(4))
    policy, best = search(tmp_path / "run", original.corpus, clang22, 10, ["registers"])
    project = Project(tmp_path / "source", kind, firmware=firmware, more_c=crowded(4))
    assert not project.build(tmp_path / "run" / "best_policy").count("mlcompopt")
    assert size(project.app) == best["policy_linked_size"] < size(original.app)
    assert project.result() == original.result()
    assert any(name.startswith("crowd") for name in policy.config.eviction)
    assert policy.config.exempt_files == ("startup.c",) * firmware
    with pytest.raises(UserError, match="advises the register allocator"):
        export(policy, "flags", tmp_path / "flags")


@pytest.mark.parametrize(("kind", "firmware"), [("thin", False), ("full", True)])
@pytest.mark.thorough
def test_an_lto_build_shrinks_and_runs(built, clang22, tmp_path, kind, firmware):
    original = built(kind, firmware)
    check = Check.parse(original.check_command())
    policy, best = search(tmp_path / "run", original.corpus, clang22, check=check)
    project = Project(tmp_path / "source", kind, firmware=firmware)
    project.build(tmp_path / "run" / "best_policy")
    assert size(project.app) == best["policy_linked_size"] < size(original.app)
    assert project.result() == original.result() and policy.config.build == kind


def test_a_failure_is_traced_to_its_cause_and_dropped(built, clang22, tmp_path, caplog):
    corpus = built("plain").corpus
    free, _ = search(tmp_path / "free", corpus, clang22, levers=["answers"])
    symbol = next(name for name, inline in free.config.answers.items() if inline)
    check = script(tmp_path, f"sys.exit({symbol.encode()!r} not in binary)")
    policy, best = search(tmp_path / "run", corpus, clang22, levers=["answers"], check=check)
    assert f"The check fails with inlining {symbol}" in caplog.text
    assert policy.config.answers.get(symbol) is not True and best["linked_reduction"] > 0


@pytest.mark.thorough
def test_a_check_that_hangs_is_killed_with_its_children(built, clang22, tmp_path, monkeypatch):
    monkeypatch.setattr("mlcompopt.measure.checker.SLOWEST", 1)
    monkeypatch.setattr("mlcompopt.optimizers.search.optimizer._OUTAGE_SECONDS", 0)
    project, pids = built("full"), tmp_path / "pids"
    check = script(
        tmp_path,
        f"import os, signal\nif os.path.exists({str(pids)!r}):\n    os.fork()\n"
        f"    print(os.getpid(), file=open({str(pids)!r}, 'a'), flush=True)\n    signal.pause()\n"
        f"open({str(pids)!r}, 'w')",
    )
    _, best = search(tmp_path / "run", project.corpus, clang22, 2, ["options"], check=check)
    assert best["linked_reduction"] == 0
    assert "still running" in (tmp_path / "run" / "validation.jsonl").read_text()
    assert not any(map(psutil.pid_exists, map(int, pids.read_text().split())))


def test_the_check_must_pass_on_the_users_own_build(built, clang22, tmp_path):
    check = script(tmp_path, "sys.exit('it is broken')")
    with pytest.raises(UserError, match=r"Your own build of app doesn't pass.*it is broken"):
        search(tmp_path / "run", built("plain").corpus, clang22, check=check)


def test_an_option_that_clang_lacks_is_skipped(built, clang22, tmp_path):
    options = ["-no-such-option"]
    check = script(tmp_path, "")
    policy, best = search(tmp_path, built("full").corpus, clang22, options=options, check=check)
    assert best["linked_reduction"] > 0 and "-no-such-option" not in policy.config.options


@pytest.mark.parametrize("kind", ["plain", "full"])
@pytest.mark.thorough
def test_exempt_code_stays_as_it_is_even_after_an_earlier_run(built, clang22, tmp_path, kind):
    original, root = built(kind), tmp_path / "run"

    def lengths():
        project = Project(tmp_path / "source", kind)
        project.build(root / "best_policy")
        return {name: places[0][1] for name, places in places_of(project.app.read_bytes()).items()}

    before = {name: p[0][1] for name, p in places_of(original.app.read_bytes()).items()}
    search(root, original.corpus, clang22)
    after = lengths()
    name = min(name for name in after.keys() & before.keys() if after[name] != before[name])
    exempt = {"exempt_functions": [name], "exempt_files": ["*/support.c"]}
    policy, _ = search(root, original.corpus, clang22, **exempt)
    assert lengths()[name] == before[name]
    assert policy.config.exempt_files == ("support.c",) or not policy.config.count_entries()


def test_a_kill_keeps_the_best_and_an_edit_keeps_the_answers(clang22, tmp_path):
    project, root = Project(tmp_path / "source"), tmp_path / "run"
    project.build()
    corpus = project.extract(tmp_path / "corpus")
    flags = ["shrink", f"--data_path={corpus.path}", f"--root_dir={root}", "--nonetwork"]
    flags.append("--gin_bindings=Search.switches=False")
    with subprocess.Popen([*MLCOMPOPT, *flags], stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: any(r["linked_reduction"] for r in lines(root / "validation.jsonl")))
        finally:
            process.send_signal(signal.SIGKILL)
    kept = [r for r in lines(root / "validation.jsonl") if r["best"]][-1]
    policy, best = search(root, corpus, clang22, rounds=2)
    assert best["policy_linked_size"] <= kept["policy_linked_size"] and policy.config.answers
    steps = [line["step"] for line in lines(root / "training.jsonl")]
    assert steps == sorted(set(steps))

    with (project.folder / "support.c").open("a") as source:
        source.write("__attribute__((used, retain)) long added(long x) { return x * x + 1; }\n")
    project.build()
    _, later = search(root, project.extract(corpus.path), clang22, rounds=0)
    assert later["default_linked_size"] > best["default_linked_size"]
    assert later["linked_reduction"] > 0.8 * best["linked_reduction"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--experimental"], "Add --check_command"),
        (["--check_command=make test"], "doesn't say {program}"),
        (["--check_command={program} | grep ok"], "without a shell"),
        (["--check_command=./absent {program}"], "./absent can't be run"),
        (["--exempt_functions=nothing*"], "matches no function"),
        (["--exempt_files=absent.c"], "matches no source"),
        (["--compile_commands=build"], "Name one program"),
        (["--gin_bindings=Search.levers=['network']"], "Search.levers"),
    ],
)
def test_says_what_is_wrong(built, tmp_path, flags, message):
    common = f"--data_path={built('full').corpus.path}", f"--root_dir={tmp_path}"
    done = mlcompopt("shrink", *common, "--num_workers=1", *flags, check=False)
    assert done.returncode == 1 and message in done.stderr


def test_needs_a_link(train_corpus, tmp_path):
    done = mlcompopt("shrink", f"--data_path={train_corpus}", f"--root_dir={tmp_path}", check=False)
    assert "has no link" in done.stderr
