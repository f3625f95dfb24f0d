"""Follows one policy through 50 changes to a firmware's sources, and then tunes it again.

    python -m tools.benchmarks.history --work_dir=DIR

It takes the policy that `tools.benchmarks.own_builds` has left for that program. Debian's sources
come without their history, so the changes are seeded edits of the sorts that a team makes. Each is
built under `mlcompopt run`, incrementally, and run. It also measures what `run` costs.
"""

import argparse
import random
import re
import resource
import shlex
import shutil
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from mlcompopt.toolchains.elf import program_size
from tools.programs import own_builds
from tools.programs.recipes import program_path, run

_BODY = re.compile(r"^(\w[\w *]*\s+\**)?(\w+)\([^;{}()]*\)\s*\{\n", re.MULTILINE)
_DECLARATIONS = "extern volatile unsigned trace_level; void trace(const char *, unsigned);\n"
_TRACING = """
volatile unsigned trace_level;
static const char *volatile last_event;
void trace(const char *event, unsigned line) { last_event = event + line % 2; }
"""


def _traced(text: str, body: re.Match[str], number: int) -> str:
    """A function gains a branch with a call."""
    added = f'if (trace_level > {number % 5}) trace("{body[2]}", {number});\n'
    return text[: body.end()] + added + text[body.end() :]


def _helped(text: str, body: re.Match[str], number: int) -> str:
    """It gains a new helper with a loop."""
    loop = f'for (unsigned i = 0; i < trace_level; ++i) trace("retry", i * {number + 3});'
    helper = f"static void retry_{number}(void) {{ {loop} }}\n"
    return _DECLARATIONS + helper + text[: body.end()] + f"retry_{number}();\n" + text[body.end() :]


def _buffered(text: str, body: re.Match[str], number: int) -> str:
    """It gains a buffer on its stack."""
    added = f'if (trace_level) {{ char note[{16 + number}] = "state"; trace(note, {number}); }}\n'
    return text[: body.end()] + added + text[body.end() :]


def _renamed(text: str, body: re.Match[str], number: int) -> str:
    """It gets another name, if it is static."""
    if not re.search(rf"\bstatic\b[^;(){{}}]*\b{body[2]}\(", text):
        return _traced(text, body, number)
    return re.sub(rf"\b{body[2]}\b", f"{body[2]}_{number}", text)


def _commented(text: str, body: re.Match[str], number: int) -> str:
    return text[: body.end()] + f"/* See note {number}. */\n" + text[body.end() :]


_EDITS = (_traced, _traced, _helped, _buffered, _renamed, _commented)


def _own_copy(own: own_builds.OwnBuild, folder: Path) -> list[Path]:
    """Copies the project, and its libraries at the same depth. Returns the sources to edit."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(own.folder, folder / own.folder.name)
    settings = folder / own.folder.name / "board.mk"
    for path in re.findall(r"= (/.*)", settings.read_text()):
        shutil.copytree(path, copy := folder / Path(path).relative_to(own.folder.parent))
        settings.write_text(settings.read_text().replace(path, str(copy)))
    commands = run(["make", "-nB"], folder=settings.parent)
    return [Path(path) for path in sorted({*re.findall(r" (/\S+\.c)$", commands, re.MULTILINE)})]


def _cpu_seconds(action: Callable[[], object]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    action()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


class _Project:
    def __init__(self, name: str, own: own_builds.OwnBuild, folder: Path) -> None:
        self.name, self.own, self.folder = name, own, folder

    def build(self, policy: Path | None, is_clean: bool = False) -> int:
        """Returns the size. It ends the benchmark if the build fails or the firmware misbehaves."""
        if is_clean:
            run(self.own.clean, folder=self.folder)
        under = [program_path("mlcompopt"), "run", f"--policy_path={policy}", "--"]
        run([*(under if policy else []), *self.own.build], folder=self.folder)
        run([*own_builds.emulator_of(self.name), self.own.program], folder=self.folder)
        return program_size((self.folder / self.own.elf).read_bytes())

    def gain(self, policy: Path) -> float:
        plain = self.build(None, is_clean=True)
        return 1 - self.build(policy) / plain

    def cost_of_run(self, policy: Path, turns: int) -> Sequence[float]:
        """The CPU time of a clean build under `run` over that of a plain one, in each turn."""
        return [
            _cpu_seconds(lambda: self.build(policy, True))
            / _cpu_seconds(lambda: self.build(None, True))
            for _ in range(turns)
        ]

    def tune(self, policy: Path, seconds: float) -> Path:
        check = shlex.join([*own_builds.emulator_of(self.name), "{program}"])
        argv = [program_path("mlcompopt"), "shrink", "--root_dir=again", f"--policy_path={policy}"]
        argv += [f"--build_command={shlex.join(self.own.build)}", f"--program={self.own.program}"]
        argv += [f"--clean_command={shlex.join(self.own.clean)}", f"--check_command={check}"]
        said = run([*argv, f"--time_budget={seconds}", "-v=1"], folder=self.folder)
        (self.folder / "again.log").write_text(said)
        return self.folder / "again/best_policy"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--work_dir", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--name", default="cortex-m4-lto", choices=own_builds.NAMES[:3])
    parser.add_argument("--changes", type=int, default=50)
    parser.add_argument("--time_budget", type=float, default=120, help="for tuning again")
    parser.add_argument("--turns", type=int, default=5, help="for the cost of `run`")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    own, rng = own_builds.prepare(flags.name, flags.work_dir), random.Random(flags.seed)
    policy = flags.work_dir / "runs" / flags.name / "best_policy"
    if not policy.exists():
        sys.exit(f"First run tools.benchmarks.own_builds --work_dir={flags.work_dir} {flags.name}")
    sources = _own_copy(own, flags.work_dir / "history")
    project = _Project(flags.name, own, flags.work_dir / "history" / flags.name)

    first = project.gain(policy)
    ratios = project.cost_of_run(policy, flags.turns)
    print(f"At first it saves {first:.2%}. `run` takes {statistics.median(ratios):.2f} times the")
    print(f"plain build's CPU time ({min(ratios):.2f} to {max(ratios):.2f}).", flush=True)

    with (project.folder / "main.c").open("a") as main_file:
        main_file.write(_TRACING)
    linked = run(["nm", own.elf], folder=project.folder)
    texts = {path: path.read_text(encoding="latin-1") for path in sources}
    live = [p for p, text in texts.items() if any(b[2] in linked for b in _BODY.finditer(text))]
    for number in range(flags.changes):
        path = rng.choices(live, [len(texts[each]) for each in live])[0]
        bodies = [each for each in _BODY.finditer(texts[path]) if each[2] not in ("if", "while")]
        texts[path] = rng.choice(_EDITS)(texts[path], rng.choice(bodies), number)
        if not texts[path].startswith(_DECLARATIONS):
            texts[path] = _DECLARATIONS + texts[path]
        path.write_text(texts[path], encoding="latin-1")
        print(f"change {number + 1}: {path.name}, {project.build(policy):,} bytes", flush=True)

    last = project.gain(policy)
    print(f"After {flags.changes} changes it saves {last:.2%}, or {last / first:.0%} of that.")
    again = project.gain(project.tune(policy, flags.time_budget))
    print(f"Tuned again, it saves {again:.2%}, or {again / first:.0%}.")


if __name__ == "__main__":
    main()
