"""The modules that training has to do without."""

import logging

from mlcompopt.corpus import Module

_MAX_WARNINGS = 20

_log = logging.getLogger(__name__)


class Failures:
    """The modules that fail by their own fault. The first few are named in the log."""

    def __init__(self) -> None:
        self.modules: set[Module] = set()
        """Those that are left out until the command ends."""
        self.last = ""
        self._named: set[Module] = set()

    def add(self, module: Module, cause: object) -> None:
        self.modules.add(module)
        self.name(module, cause)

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
