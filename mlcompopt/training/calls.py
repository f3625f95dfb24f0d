"""Training's calls to its workers, and how their failures are told."""

import logging
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from mlcompopt.compilation import Compiler
from mlcompopt.corpus import Module
from mlcompopt.lending import Task
from mlcompopt.llvm import ToolError
from mlcompopt.pool import Call, CallTimeoutError, WorkerCrashError

_P = ParamSpec("_P")
_T = TypeVar("_T")

_MAX_WARNINGS = 20
_log = logging.getLogger(__name__)


def task(
    method: Callable[Concatenate[Compiler, _P], _T], /, *args: _P.args, **kwargs: _P.kwargs
) -> Task[_T]:
    """A call that the scheduler gives to whichever worker is free."""
    return lambda worker: worker.submit(method, *args, **kwargs)


class Failures:
    """The modules that would not compile in this run. The first few are named in the log."""

    def __init__(self) -> None:
        self.modules: set[Module] = set()
        self.last = ""

    def result(self, call: Call[_T], module: Module, fatal: bool = True) -> _T | None:
        """A call's result, or None if its module is to blame. Other errors are raised."""
        try:
            return call.result()
        except (ToolError, CallTimeoutError, WorkerCrashError, FileNotFoundError) as error:
            if fatal:
                self.add(module, error)
            return None

    def add(self, module: Module, error: Exception) -> None:
        if module in self.modules:
            return
        self.modules.add(module)
        self.last = f"{module.name}: {error}"
        if len(self.modules) <= _MAX_WARNINGS:
            _log.warning("Training leaves out %s", self.last)
        elif len(self.modules) == _MAX_WARNINGS + 1:
            _log.warning("More modules fail. `mlcompopt check` lists them all.")
