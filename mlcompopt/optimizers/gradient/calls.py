"""Training's calls to its workers, and the modules that it has to do without."""

import logging
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from mlcompopt.base.errors import MachineError, UserError
from mlcompopt.corpus import Module
from mlcompopt.measure.worker import Compiler, Job
from mlcompopt.measure.worker.interface import Link
from mlcompopt.optimizers.gradient.links import job_of
from mlcompopt.pool import Call, CallTimeoutError, Worker
from mlcompopt.run.lending import Task
from mlcompopt.toolchains import faults

_P = ParamSpec("_P")
_T = TypeVar("_T")

_MAX_WARNINGS = 20
_log = logging.getLogger(__name__)


def task(
    method: Callable[Concatenate[Compiler, _P], _T], /, *args: _P.args, **kwargs: _P.kwargs
) -> Task[_T]:
    """A call that the scheduler gives to whichever worker is free."""
    return lambda worker: worker.submit(method, *args, **kwargs)


def plain_task(job: Job | Link, threshold: int | None = None) -> Task[Any]:
    """Gives something with a `size`, under clang's own heuristic."""
    if isinstance(job, Link):
        return task(Compiler.link_program, job, None, threshold)
    return task(Compiler.compile_plain, job, threshold)


class Failures:
    """The modules that fail by their own fault. The first few are named in the log."""

    def __init__(self) -> None:
        self.modules: set[Module] = set()
        """Those that are left out until the command ends."""
        self.last = ""
        self._named: set[Module] = set()
        self._hung: dict[Module, CallTimeoutError] = {}

    def job(self, module: Module) -> Job | Link | None:
        """The module's job, or None if it is left out."""
        if module in self.modules:
            return None
        try:
            return faults.retry(lambda: job_of(module))
        except MachineError:
            raise
        except UserError as error:
            self.add(module, error)
            return None

    def unless_hung(self, module: Module, inner: Task[_T], decisive: bool = True) -> Task[_T]:
        """Once a `decisive` task has timed out, the module's other tasks fail without a wait."""

        def note(call: Call[_T]) -> None:
            if not call.cancelled() and isinstance(error := call.exception(), CallTimeoutError):
                self._hung[module] = error

        def start(worker: Worker) -> Call[_T]:
            if module in self._hung:
                raise CallTimeoutError(*self._hung[module].args)
            call = inner(worker)
            if decisive:
                call.add_done_callback(lambda _: note(call))
            return call

        return start

    def result(self, call: Call[_T], module: Module) -> _T | None:
        """The result of a call from `RunFrame.run`. If it failed, its module is left out."""
        if error := call.exception():
            self.add(module, error)
            return None
        return call.result()

    def add(self, module: Module, error: BaseException) -> None:
        self.modules.add(module)
        self.name(module, error)

    def name(self, module: Module, cause: object) -> None:
        """Tells of a module that may yet work under another policy."""
        self.last = f"{module.name}: {cause}"
        if module in self._named:
            return
        self._named.add(module)
        if len(self._named) <= _MAX_WARNINGS:
            _log.warning("Training leaves out %s", self.last)
        elif len(self._named) == _MAX_WARNINGS + 1:
            _log.warning("More modules fail. `mlcompopt check` lists them all.")
