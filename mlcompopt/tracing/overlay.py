"""Lets commands run in the user's tree while all that they write goes to another folder."""

import contextlib
import os
import shutil

from mlcompopt.tracing.accesses import CHANGING_CALLS, KERNELS, LOOKS, changes_of, entry_of
from mlcompopt.tracing.ptrace import Observer, SystemCall


class Overlay(Observer):
    """A file that was written is then read from `folder` too, also by a later overlay's commands.

    With `is_thorough`, it is also found there by `stat`. That takes longer, and a compile needn't.
    """

    def __init__(self, folder: str, scratch: str, is_thorough: bool) -> None:
        self._folder, self._own = folder, (*KERNELS, os.path.join(scratch, ""))
        self._changed: set[str] = set()
        changes = (name for name in CHANGING_CALLS if not name.startswith(("mkdir", "rmdir")))
        self.calls = (*changes, *(LOOKS if is_thorough else ()))

    def locate(self, path: str) -> str:
        """Where the content of this real path is."""
        is_moved = path in self._changed or os.path.isfile(self._folder + path)
        return self._folder + path if is_moved else path

    def calling(self, call: SystemCall) -> None:
        touched = [(each.path, each.argument, each.writes) for each in changes_of(call)]
        if (place := LOOKS.get(call.name)) and call.arguments[place[0]]:
            with contextlib.suppress(OSError):
                touched.append((call.path(*place), place[0], False))
        for given, argument, writes in touched:
            if (path := entry_of(given)).startswith(self._own):
                continue
            if writes and self.locate(path) == path:
                os.makedirs(os.path.dirname(self._folder + path), exist_ok=True)
                if os.path.isfile(path):
                    shutil.copy2(path, self._folder + path)
            self._changed.update([path] if writes else [])
            if (moved := self.locate(path)) != path:
                call.replace(argument, moved)
