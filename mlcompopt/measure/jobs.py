"""Makes the jobs that workers run for one corpus."""

from collections.abc import Iterable, Mapping

from mlcompopt.corpus import Corpus, Module
from mlcompopt.corpus.replay import Job
from mlcompopt.corpus.steps import Product, Step
from mlcompopt.corpus.tools import Tools
from mlcompopt.pool import Call, SharedFile
from mlcompopt.toolchains.configuration import ANY_SOURCE, Configuration, Kind
from mlcompopt.toolchains.protocols import Toolchain

_SLOWEST_STEP = 10
"""How many times its first CPU time a step may take. Some options hang a compiler."""


class Jobs:
    def __init__(self, corpus: Corpus, toolchain: Toolchain) -> None:
        self._corpus, self._tools = corpus, Tools.of(corpus.graph, toolchain, corpus.triple)
        self._cpu_limits: dict[tuple[Module | None, Kind | None], int] = {}
        graph = corpus.program
        self._later = (
            (graph.steps_to_link if graph.obstacle else graph.later_steps) if graph else {}
        )

    def compile(self, module: Module, part: Configuration, remarks: str = "") -> Job:
        """Raises `UserError` if the module's command can't be read."""
        step, number = module.step(part.extra), module.number
        return Job(
            self._tools,
            {number: step},
            {number: part},
            self._files([step]),
            wanted=frozenset((number, path) for path in step.outputs),
            remarks=remarks,
            cpu_limit=self._cpu_limits.get((module, part.build)),
        )

    def link(
        self,
        config: Configuration,
        objects: Mapping[Module, SharedFile | None],
        remarks: str = "",
        makes_image: bool = True,
    ) -> Job:
        """The steps after the modules. Those that `objects` lacks stay as they were extracted."""
        graph = self._corpus.program
        assert graph is not None and graph.linked is not None and graph.image is not None
        steps = self._later if makes_image else graph.steps_to_link
        of_link = config.for_link([ANY_SOURCE])
        configs = {n: of_link for n, step in steps.items() if step.links}
        configs |= {n: config for n, step in steps.items() if step.sources}
        return Job(
            self._tools,
            steps,
            configs,
            self._files(steps.values()),
            {product_of(module): file for module, file in objects.items()},
            frozenset([graph.image, graph.linked]),
            graph.linked,
            remarks=remarks,
            cpu_limit=self._cpu_limits.get((None, config.build)),
        )

    def note_time(self, module: Module | None, kind: Kind | None, call: Call[object]) -> None:
        """No step of a program may take much longer than it first did. The link goes by None."""
        if self._corpus.program:
            limit = int(_SLOWEST_STEP * (call.timing.cpu_seconds + 1))
            self._cpu_limits.setdefault((module, kind), limit)

    def stored(self, product: Product) -> SharedFile | None:
        """What the build's own step wrote, if the corpus has that."""
        assert self._corpus.graph is not None
        content = self._corpus.graph.steps[product[0]].outputs[product[1]]
        return SharedFile(self._corpus.storage.file(content)) if content else None

    def _files(self, steps: Iterable[Step]) -> dict[str, SharedFile]:
        contents = {each.digest for step in steps for each in step.inputs if each.digest}
        return {each: SharedFile(self._corpus.storage.file(each)) for each in contents}


def product_of(module: Module) -> Product:
    assert module.recorded is not None
    return module.number, next(iter(module.recorded.outputs))
