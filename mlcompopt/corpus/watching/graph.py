"""From all the processes of a build to the steps that lead to its program.

A *unit* is a run of a compiler or a linker, or a largest tree of processes that has none. The
processes above the units, such as make, only *drive* the build, and are not replayed.
"""

import functools
import graphlib
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from mlcompopt.corpus.steps import Input, Product, Step, describe
from mlcompopt.toolchains import invocation
from mlcompopt.toolchains.invocation import Tool
from mlcompopt.tracing.recorder import PIPES, SYSTEM, Process

_BUILD_TOOLS = ("make", "gmake", "ninja", "samu")
_PARTIAL = {"-r", "--relocatable", "-Wl,-r", "-i"}
_INCLUDED = (".h", ".inc")
_NOT_INHERITED = (
    "MAKEFLAGS",
    "MFLAGS",
    "MAKELEVEL",
    "MAKEOVERRIDES",
    "OLDPWD",
    "PWD",
    "SHLVL",
    "_",
)


@dataclass(eq=False)
class ProcessGroup:
    """A *unit*, with all of its processes."""

    process: Process
    members: list[Process] = field(default_factory=list)
    inputs: dict[str, str] = field(default_factory=dict)
    producers: dict[str, "ProcessGroup"] = field(default_factory=dict)

    @functools.cached_property
    def request(self) -> invocation.Request:
        return (
            invocation.read(self.process.argv, self.process.directory)
            if self.process.tool
            else invocation.Request()
        )

    @property
    def links(self) -> bool:
        argv, tool = self.process.argv, self.process.tool
        return bool(tool and (tool is Tool.LINKER or self.request.links or _PARTIAL & {*argv}))

    @property
    def makes_program(self) -> bool:
        return self.links and _PARTIAL.isdisjoint(self.process.argv)

    @functools.cached_property
    def sources(self) -> list[str]:
        folder, compiles = self.process.directory, self.process.tool is not Tool.LINKER
        paths = (os.path.realpath(os.path.join(folder, name)) for name in self.request.sources)
        return [path for path in paths if compiles and path in self.inputs]

    @functools.cached_property
    def outputs(self) -> dict[str, str]:
        pipe = self.process.stdout
        return self.process.outputs | ({pipe: ""} if pipe.startswith(PIPES) else {})


class Graph:
    def __init__(self, processes: Sequence[Process]) -> None:
        driving: set[int] = set()
        for number, process in reversed(list(enumerate(processes))):
            if os.path.basename(process.argv[0]) in _BUILD_TOOLS:
                driving.add(number)
            if process.parent is not None and (process.tool or number in driving):
                driving.add(process.parent)
        self._drivers = [processes[number] for number in sorted(driving)]
        owners: dict[int | None, ProcessGroup] = {}
        for number, process in enumerate(processes):
            if number not in driving:
                owners[number] = owners.get(process.parent) or ProcessGroup(process)
                owners[number].members.append(process)
        units = dict.fromkeys(owners.values())
        self.units = sorted((u for u in units if u.process.end), key=lambda u: u.process.end)
        self._writers: defaultdict[str, list[ProcessGroup]] = defaultdict(list)
        for unit in self.units:
            for path in unit.outputs:
                self._writers[path].append(unit)
        for unit in self.units:
            self._connect(unit)
        for unit in self.units:
            # A header of offsets comes from a compile too, but only addresses vary with a policy.
            is_compile = unit.process.tool and not unit.links
            for path, maker in list(unit.producers.items()) if is_compile else ():
                is_code = path.startswith(PIPES) or not (unit.sources or path.endswith(_INCLUDED))
                if not (is_code or any(u.links for u in self.ancestors(maker))):
                    del unit.producers[path]

    def producer(self, path: str, digest: str, before: float = float("inf")) -> ProcessGroup | None:
        writers = (unit for unit in reversed(self._writers[path]) if unit.process.end < before)
        return next((unit for unit in writers if unit.outputs[path] == digest), None)

    def is_written(self, path: str) -> bool:
        return bool(self._writers[path]) or any(path in driver.outputs for driver in self._drivers)

    def last_writer(self, path: str) -> ProcessGroup | None:
        return next((u for u in reversed(self._writers[path]) if not u.process.status), None)

    def _descendants(self, first: Iterable[ProcessGroup]) -> list[ProcessGroup]:
        """These and all that is made from them. In a pipeline, a reader may start or end first."""
        found = set(first)
        while new := {u for u in self.units if not found.isdisjoint(u.producers.values())} - found:
            found |= new
        return sorted(found, key=lambda unit: unit.process.start)

    def ancestors(self, last: ProcessGroup) -> list[ProcessGroup]:
        """All that `last` is made from, and itself, each after those that it needs."""
        needs, pending = {}, [last]
        while pending:
            if (unit := pending.pop()) not in needs:
                needs[unit] = list(unit.producers.values())
                pending += needs[unit]
        return list(graphlib.TopologicalSorter(needs).static_order())

    def hidden_flow(self, kept: Sequence[ProcessGroup], end: int) -> str:
        """Says how a driver passes on what a link made, before the time `end`, if one does."""
        results: dict[str, ProcessGroup] = {}
        piped = {unit.process.stdin for unit in self.units}
        links = (unit for unit in self.units if unit.makes_program)
        own = [unit for unit in links if not set(kept).isdisjoint(self.ancestors(unit))]
        for unit in (each for each in self._descendants(own) if each.process.start < end):
            pipe = unit.process.stdout
            if pipe.startswith(PIPES) and pipe not in piped and not unit.process.tool:
                return f"the build's script reads what {describe(unit.process.argv)} prints"
            results |= {} if unit.sources else dict.fromkeys(unit.outputs, unit)
        for driver in self._drivers:
            for path, (_, time) in driver.reads.items():
                if path in results and results[path].process.end < time < end:
                    return f"{describe(driver.argv)} both runs tools and reads {path} itself"
        for unit in kept:
            for path in (unit.inputs.keys() & results.keys()) - unit.producers.keys():
                if results[path].process.end < unit.process.start:
                    return f"the build's script changes {path} between two steps"
        return ""

    def _connect(self, unit: ProcessGroup) -> None:
        executed = set[str]().union(*(member.executed for member in unit.members))
        reads = [(when, p, digest) for m in unit.members for p, (digest, when) in m.reads.items()]
        written: dict[str, int] = {}
        for member in unit.members:
            for path in member.outputs:
                written[path] = min(written.get(path, member.end), member.end)
        for when, path, digest in sorted(reads):
            if path not in unit.inputs and when < written.get(path, when + 1):
                unit.inputs[path] = digest
                # A tool that the build made works the same however it was compiled, and a shared
                # library is no part of the program.
                maker = None if path in executed else self.producer(path, digest, when)
                if maker and not (unit.links and "-shared" in maker.process.argv):
                    unit.producers[path] = maker
        if (pipe := unit.process.stdin).startswith(PIPES) and self._writers[pipe]:
            unit.inputs[pipe], unit.producers[pipe] = "", self._writers[pipe][-1]


def varying(order: Sequence[ProcessGroup], tuned: Collection[ProcessGroup]) -> list[ProcessGroup]:
    """Those that a policy can change, and those that feed them through a pipe."""
    found = set(tuned)
    for unit in order:
        if not found.isdisjoint(unit.producers.values()):
            found.add(unit)
    for unit in reversed(order):
        if unit in found and unit.process.stdin.startswith(PIPES):
            found.update(filter(None, [unit.producers.get(unit.process.stdin)]))
    return [unit for unit in order if unit in found]


def steps_of(
    kept: Sequence[ProcessGroup],
    tuned: Collection[ProcessGroup],
    results: Iterable[Product],
    installed: tuple[str, ...],
) -> list[Step]:
    """A step's outputs are only those that another step reads, and `results`."""
    numbers: dict[ProcessGroup | None, int] = {unit: number for number, unit in enumerate(kept)}
    needed = {(numbers.get(maker), path) for u in kept for path, maker in u.producers.items()}
    needed.update(results)
    inside = tuple(os.path.join(prefix, "") for prefix in installed)
    # The recorder has kept nothing of the system's folders but the build's own files.
    stored = (os.path.dirname(path) for unit in kept for path in unit.inputs)
    own = tuple({f"{folder}/" for folder in stored if f"{folder}/".startswith(SYSTEM)})
    steps = []
    for number, unit in enumerate(kept):
        process = unit.process
        folder, name = os.path.split(process.argv[0])
        folder = folder and os.path.realpath(os.path.join(process.directory, folder))
        links = (link for member in unit.members for link in member.links.items())
        folders = set[str]().union(*(member.folders for member in unit.members))
        step = Step(
            argv=[os.path.join(folder, name), *process.argv[1:]],
            directory=process.directory,
            environment={k: v for k, v in process.environment.items() if k not in _NOT_INHERITED},
            inputs=[
                Input(path, digest, numbers.get(unit.producers.get(path)))
                for path, digest in unit.inputs.items()
                if not path.startswith(inside) or path.startswith(own)
            ],
            outputs={p: digest for p, digest in unit.outputs.items() if (number, p) in needed},
            folders=sorted(
                each
                for each in folders
                if not f"{each}/".startswith(inside) or f"{each}/".startswith(own)
            ),
            symlinks={link: real for link, real in links if not link.startswith(inside)},
            stdin=process.stdin if process.stdin in unit.inputs else "",
            stdout=process.stdout,
            tool=process.tool,
            sources=unit.sources if unit in tuned else [],
            links=unit.links,
        )
        steps.append(step)
    return steps
