"""Undoes what a build did to the user's files, however its owner ends.

Before a file is changed, a line of the journal says how to put it back. A guardian, which is a
process in a session of its own, carries the lines out once its owners have let go of a pipe. The
kernel sees to that even after SIGKILL. The guardian runs this file alone, without the package.
"""

import contextlib
import json
import os
import shutil
import stat
import subprocess
import sys
from collections.abc import Iterator, Sequence

LONG_AGO = 0
"""A file with this time is older than its sources, so that a build makes it again."""
_LINES = "journal"


class Journal:
    """Any process may add to it, one at a time."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._kept: set[str] = set()

    def keep(self, path: str) -> None:
        """The path is to be put back as it is now, whether that is a file or nothing."""
        if path in self._kept:
            return
        self._kept.add(path)
        if os.path.islink(path):
            self._add("link", path, os.readlink(path))
        elif os.path.isdir(path):
            self._add("folder", path, stat.S_IMODE(os.stat(path).st_mode))
        elif os.path.isfile(path):
            copy = os.path.join(self.folder, f"{os.getpid()}-{len(self._kept)}")
            shutil.copy2(path, copy)
            self._add("file", path, copy)
        elif not os.path.lexists(path):
            self._add("absent", path)

    def keep_place(self, folder: str, destination: str) -> None:
        """A folder is about to be renamed."""
        self._add("moved", folder, destination)
        self._kept.clear()  # What lies in it has other paths now.

    def backdate(self, path: str) -> None:
        """Has the build make this file again. If it doesn't, the file gets its time back."""
        with contextlib.suppress(OSError):
            if (modified := os.stat(path).st_mtime_ns) != LONG_AGO:
                self._add("time", path, modified)
                os.utime(path, ns=(modified, LONG_AGO))

    def backdate_at_the_end(self, path: str) -> None:
        self._add("backdate", path)

    def remove_at_the_end(self, path: str, is_due: bool = True) -> None:
        """A later call with `is_due` false takes that back."""
        self._add("remove" if is_due else "spare", path)

    def _add(self, *line: object) -> None:
        with open(os.path.join(self.folder, _LINES), "a") as lines:
            print(json.dumps(line), file=lines)


@contextlib.contextmanager
def guarded(parent: str, locks: Sequence[int] = ()) -> Iterator[tuple[Journal, int]]:
    """Yields a journal in a new folder of `parent`, and a descriptor that holds its guardian back.

    The journal is carried out as the block ends. The guardian holds `locks` until it is done.
    """
    os.mkdir(folder := os.path.join(parent, f"mlcompopt-{os.urandom(8).hex()}"), 0o700)
    argv = [sys.executable, "-I", "-S", __file__, folder]
    guardian = subprocess.Popen(argv, stdin=subprocess.PIPE, pass_fds=locks, start_new_session=True)
    assert guardian.stdin is not None
    try:
        yield Journal(folder), guardian.stdin.fileno()
    finally:
        guardian.stdin.close()
        guardian.wait()


def _carry_out(folder: str) -> None:
    lines, spared = [], set[str]()
    with contextlib.suppress(FileNotFoundError), open(os.path.join(folder, _LINES)) as journal:
        lines = [json.loads(line) for line in journal if line.endswith("\n")]
    lines.reverse()
    for action, path, *detail in sorted(lines, key=lambda line: line[0] == "backdate"):
        try:
            if action in ("spare", "remove"):
                if action == "remove" and path not in spared:
                    os.unlink(path)
                spared.add(path)
            else:
                _undo(action, path, *detail)
        except FileNotFoundError:
            continue
        except OSError as error:
            print(f"mlcompopt: Can't put {path} back: {error.strerror}.", file=sys.stderr)
            folder = ""  # The copies stay.
    if folder:
        shutil.rmtree(folder)


def _undo(action: str, path: str, detail: str | int = "") -> None:
    if action == "backdate":
        os.utime(path, ns=(os.stat(path).st_atime_ns, LONG_AGO))
    elif action == "time":
        if os.stat(path).st_mtime_ns == LONG_AGO:
            os.utime(path, ns=(int(detail), int(detail)))
    elif action == "moved":
        os.rename(str(detail), path)
    elif action == "folder":
        os.makedirs(path, int(detail), exist_ok=True)
    else:
        if os.path.isdir(path) and not os.path.islink(path):
            with contextlib.suppress(OSError):  # Someone else has put a file there.
                os.rmdir(path)
        elif os.path.lexists(path) and action != "file":
            os.unlink(path)
        if action != "absent":
            os.makedirs(os.path.dirname(path), exist_ok=True)
        if action == "link":
            os.symlink(str(detail), path)
        elif action == "file":
            os.replace(shutil.copy2(str(detail), f"{path}.mlcompopt"), path)


if __name__ == "__main__":
    sys.stdin.read()
    _carry_out(sys.argv[1])
