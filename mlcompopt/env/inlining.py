"""The environment: an episode is one module's compile, and a step is one call site."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus, Module, open_programs
from mlcompopt.corpus.tools import toolchain_for
from mlcompopt.env.relay import RelayedCompile, Relayer, RelayWorker, Row
from mlcompopt.measure.compiling import parts_of
from mlcompopt.measure.jobs import Jobs
from mlcompopt.measure.suitability import vocabulary_of
from mlcompopt.measure.worker.building import with_labels
from mlcompopt.pool import Call, LocalWorkerPool, WorkerCrashError
from mlcompopt.toolchains.llvm import embeddings
from mlcompopt.toolchains.llvm.clang import Clang
from mlcompopt.toolchains.llvm.inliner import DEFAULT_FEATURE, OVERWRITTEN_FEATURE
from mlcompopt.toolchains.process import ToolError

_Place = str | os.PathLike[str]
_MODULE_FAULTS = (ToolError, TimeoutError, WorkerCrashError)
_BOUND = 2.0**63

_log = logging.getLogger(__name__)


class InliningEnv(gymnasium.Env[Row, np.int64]):
    """Action 1 inlines the call. The last step's reward is the bytes that the object has lost.

    An observation has the `features`, in that order. `info["default"]` is the answer of clang's own
    heuristic, and `info["module"]` names the module. `reset` draws a module at random, unless it is
    given `options={"module": NAME}`. `timeout` is the most seconds between two questions.
    """

    def __init__(
        self,
        data_path: _Place | Sequence[_Place],
        clang_path: str | None = None,
        vocabulary: _Place | None = None,
        timeout: float = 120,
    ) -> None:
        paths = [data_path] if isinstance(data_path, str | os.PathLike) else data_path
        corpora = [each for path in paths for each in open_programs(Path(path).expanduser())]
        self._toolchain = _clang_for(corpora, clang_path)
        self._vocabulary = (
            embeddings.read_vocabulary(Path(vocabulary)) if vocabulary else vocabulary_of(corpora)
        )
        if self._vocabulary:
            self._toolchain.require_embeddings()
        self.features = self._toolchain.features + embeddings.features_under(self._vocabulary)
        self._modules = {
            f"{corpus.path}/{module.name}" if corpora[1:] else module.name: (corpus, module)
            for corpus in corpora
            for module in corpus.modules
        }
        self.modules = tuple(self._modules)
        self.observation_space = gymnasium.spaces.Box(-_BOUND, _BOUND, (len(self.features),))
        self.action_space = gymnasium.spaces.Discrete(2)
        self._jobs = {corpus.path: Jobs(corpus, self._toolchain) for corpus in corpora}
        self._timeout = timeout
        self._pool: LocalWorkerPool[Relayer] | None = None
        self._baselines: dict[str, Call[int]] = {}
        self._unusable: dict[str, str] = {}
        """The modules that ask nothing or fail, each with the reason."""
        self._name, self._compiles = "", list[RelayedCompile]()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Row, dict[str, Any]]:
        super().reset(seed=seed)
        wanted = (options or {}).get("module")
        if wanted is not None and wanted not in self._modules:
            raise UserError(f"There is no module {wanted!r}. `env.unwrapped.modules` lists them.")
        while len(self._unusable) < len(self.modules):
            # Each draw is from all modules, so a seed's episodes don't depend on earlier ones.
            name = wanted or self.modules[self.np_random.integers(len(self.modules))]
            if name not in self._unusable and (first := self._begin(name)):
                return first
            if wanted:
                break
        name = wanted or self.modules[0]
        raise UserError(
            f"{'That module gives no' if wanted else 'No module gives an'} episode. {name}: "
            f"{self._unusable[name]}\n`mlcompopt check` tells what is wrong with a corpus."
        )

    def step(self, action: np.int64 | int) -> tuple[Row, float, bool, bool, dict[str, Any]]:
        if not self._compiles:
            raise gymnasium.error.ResetNeeded("There is no episode under way. Call `reset`.")
        if action not in (0, 1):
            raise gymnasium.error.InvalidAction(f"The action is {action!r}. Give 0 or 1.")
        for each in self._compiles:
            each.answer(bool(action))
        last = np.zeros(len(self.features), np.float32)
        info: dict[str, Any] = {"default": 0, "module": self._name}
        try:
            if asked := self._next_question():
                return asked[0], 0.0, False, False, asked[1]
            size = self._compiles[0].size()
            default_size = self._baselines[self._name].result(self._timeout)
        except _MODULE_FAULTS as error:
            _log.warning("The episode of %s is cut short: %s", self._name, error)
            self._end()
            return last, 0.0, False, True, info | {"error": str(error)}
        self._end()
        sizes = {"size": size, "default_size": default_size}
        return last, float(default_size - size), True, False, info | sizes

    def close(self) -> None:
        self._end()
        if self._pool:
            self._pool.close()
        self._pool = None
        self._baselines.clear()

    def _begin(self, name: str) -> tuple[Row, dict[str, Any]] | None:
        """Starts the module's compile. None if that gives no episode."""
        self._end()
        self._name, (corpus, module) = name, self._modules[name]
        try:
            self._start(corpus, module)
            if asked := self._next_question():
                return asked
            self._compiles[0].size()
            self._unusable[name] = "its inliner asks nothing."
        except _MODULE_FAULTS as error:
            _log.warning("The environment leaves out %s: %s", name, error)
            self._unusable[name] = str(error)
        self._end()
        return None

    def _start(self, corpus: Corpus, module: Module) -> None:
        toolchain, features = self._toolchain, self.features
        try:
            module.byte_size()
            part = parts_of(toolchain.empty_policy(corpus.kind).config, corpus)(module)
            job = self._jobs[corpus.path].compile(module, part)
        except UserError as error:
            raise ToolError(str(error)) from error
        # The second worker compiles the module without a policy meanwhile.
        self._pool = pool = self._pool or LocalWorkerPool[Relayer](RelayWorker, count=2)
        runs = [(with_labels(job), (*features, DEFAULT_FEATURE))]
        if not toolchain.labels_are_sound:  # The answer takes a feature's place, so it takes two.
            runs = [(job, features), (with_labels(job), (OVERWRITTEN_FEATURE,))]
        for each, sent in runs:
            self._compiles.append(RelayedCompile(pool, each, self._vocabulary, sent))
        if self._name not in self._baselines:
            self._baselines[self._name] = pool.submit(Relayer.compile, job)

    def _next_question(self) -> tuple[Row, dict[str, Any]] | None:
        rows = [each.question(self._timeout) for each in self._compiles]
        if rows[0] is None or rows[-1] is None:
            return None
        return rows[0][: len(self.features)], {"default": int(rows[-1][-1]), "module": self._name}

    def _end(self) -> None:
        while self._compiles:
            self._compiles.pop().close()
        # A baseline that nothing waits for would hold up the next episodes.
        baseline = self._baselines.get(self._name)
        if baseline and (baseline.cancel() or baseline.exception()):
            del self._baselines[self._name]


def _clang_for(corpora: Sequence[Corpus], clang_path: str | None) -> Clang:
    if not any(corpus.modules for corpus in corpora):
        raise UserError("There is no module to make episodes of. Give data_path a corpus.")
    toolchain = toolchain_for(corpora, clang_path)
    if not isinstance(toolchain, Clang):
        raise UserError("The environment is clang's inliner, and this code is built with GCC.")
    for corpus in corpora:
        if corpus.program and corpus.kind.has_lto:
            raise UserError(
                f"{corpus.path} has {corpus.kind.label}, so its inliner decides in the link, and "
                "an episode is a module. Extract it without --program."
            )
    return toolchain
