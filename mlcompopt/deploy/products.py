"""Keeps a tree's objects in step with the policy, so that incremental builds are right."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from mlcompopt.deploy.choosing import BuildCommand
from mlcompopt.deploy.ledger import Ledger, Output, digest_of
from mlcompopt.toolchains import invocation
from mlcompopt.toolchains.archive import Member, is_archive, read_archive
from mlcompopt.toolchains.process import ToolError
from mlcompopt.tracing.commands import Listed
from mlcompopt.tracing.journal import LONG_AGO, Journal

_OBJECTS = (".o", ".obj")
_MOST_FILES = 300_000


class Products:
    def __init__(self, ledger: Ledger, journal: Journal, key_for: Callable[[Listed], str]) -> None:
        self._ledger, self._journal, self._key_for = ledger, journal, key_for
        self._backdated: set[str] = set()
        self._started = os.stat(journal.folder).st_mtime_ns  # By the clock that files have.

    def resume(self, is_same_policy: bool) -> None:
        """What is right gets its time back, and the build is to make the rest again."""
        for path, entry in list(self._ledger.entries.items()):
            if not (content := digest_of(path)):
                continue
            if content != entry.digest:  # A plain build has made it since.
                entry.key = entry.policy = ""
                entry.digest, entry.modified = content, os.stat(path).st_mtime_ns
            elif entry.key and self._is_made_again(entry):
                self._journal.backdate_at_the_end(path)
            is_known = is_same_policy and entry.key
            if not is_known and self._key_for(entry.command) != entry.key:
                self._journal.backdate(path)
            elif os.stat(path).st_mtime_ns == LONG_AGO:
                os.utime(path, ns=(entry.modified, entry.modified))

    def starting(
        self, command: BuildCommand, environment: dict[str, str], key: str, policy: str
    ) -> list[Output]:
        """Enters what a command is about to write."""
        entries = [
            Output(listed, key, policy, command.request.links)
            for listed in _listed(command, environment)
        ]
        for entry in entries:
            if not entry.command.compiles:
                entry.policy = policy or self.policy_of_inputs(entry.command)
            if key and self._is_made_again(entry):
                self._journal.backdate_at_the_end(entry.command.output)
            self._ledger.entries[entry.command.output] = entry
        return entries

    def finished(self, entries: Iterable[Output]) -> None:
        for entry in entries:
            if digest := digest_of(entry.command.output):
                entry.digest, entry.modified = digest, os.stat(entry.command.output).st_mtime_ns

    def policy_of_inputs(self, command: Listed) -> str:
        """The policy that any of them was made under, or the empty string."""
        # A shared library is verified at its own link, and none of its code goes into another.
        entries = {p: e for p, e in self._ledger.entries.items() if not _is_shared_library(e)}
        by_content = {each.digest: each.policy for each in entries.values() if each.policy}
        for path in _inputs_of(command) if by_content else ():
            own = entries[path].policy if path in entries else by_content.get(digest_of(path), "")
            if found := own or next(filter(None, self._policies_of_members(path)), ""):
                return found
        return ""

    def _policies_of_members(self, library: str) -> Iterator[str]:
        """A member goes by its content. One that a step has changed since goes by its name."""
        if not (members := _read_members(library)):
            return
        entries, spared = self._ledger.entries, self._ledger.spared
        ordered = sorted(entries.values(), key=lambda each: each.policy)  # Among equal objects.
        by_content = {each.digest: each.policy for each in ordered}
        by_name = {
            os.path.basename(path): each.policy
            for path, each in entries.items()
            if each.policy and path not in spared
        }
        for member in members:
            digest = hashlib.sha256(member.content).hexdigest()[:32]
            path = os.path.realpath(os.path.join(os.path.dirname(library), member.name))
            if digest in by_content:
                yield by_content[digest]
            elif path in entries or digest_of(path) != digest:
                yield by_name.get(os.path.basename(member.name), "")

    def backdate_unknown(self, link: Listed) -> int:
        """A plain build may have made some of a link's objects. Returns how many those are."""
        entries, found = self._ledger.entries, list[str]()
        names = {os.path.basename(path) for path in entries}
        tree = os.path.join(os.path.commonpath([os.getcwd(), link.directory]), "")
        for path in (
            each for each in _inputs_of(link) if each.startswith(tree) and each not in entries
        ):
            if lacking := {*_members_of(path)} - names:
                if self._is_untried(path):
                    near = (
                        p
                        for p in _files_in(os.path.dirname(path))
                        if os.path.basename(p) in lacking
                    )
                    found += (p for p in near if not self._is_fresh(p) and p not in self._backdated)
            elif path.endswith(_OBJECTS):
                found += [path] if self._is_untried(path) else []
        return self.backdate(found)

    def backdate_all(self, is_wanted: Callable[[str], bool]) -> int:
        """For a tree that a plain build has made, and that is up to date."""
        return self.backdate([path for path in _files_in(os.getcwd()) if is_wanted(path)])

    def backdate(self, paths: Sequence[str]) -> int:
        """A file of a policy's that this hasn't helped with before is deleted, for tools like
        SCons.
        """
        for path in paths:
            entry = self._ledger.entries.get(path)
            with contextlib.suppress(OSError):
                if (
                    entry
                    and entry.key
                    and path in self._backdated
                    and os.stat(path).st_mtime_ns == LONG_AGO
                ):
                    os.unlink(path)
            self._backdated.add(path)
            self._journal.backdate(path)
        return len(paths)

    def stale_among(self, outputs: Iterable[str]) -> list[str]:
        entries = (self._ledger.entries.get(path) for path in outputs)
        return [e.command.output for e in entries if e and self._key_for(e.command) != e.key]

    def _is_untried(self, path: str) -> bool:
        """One that the build has only just written needs no second try either."""
        if not os.path.isfile(path) or self._ledger.prebuilt.get(path) == (
            digest := digest_of(path)
        ):
            return False
        self._ledger.prebuilt[path] = digest
        is_library = is_archive(Path(path))
        return path not in self._backdated and (is_library or not self._is_fresh(path))

    def _is_fresh(self, path: str) -> bool:
        return os.stat(path).st_mtime_ns >= self._started

    def _is_made_again(self, entry: Output) -> bool:
        """A link that takes a policy's objects is made again with them, and can keep its time."""
        has_sources = invocation.read(entry.command.argv, entry.command.directory).sources
        return bool(not entry.is_link or has_sources or not self.policy_of_inputs(entry.command))


def _listed(command: BuildCommand, environment: dict[str, str]) -> Iterator[Listed]:
    """One for each output. Response files are read now, since a build may delete them."""
    request, directory = command.request, command.directory
    argv = (*invocation.expanded(command.argv, directory),)
    compiles = bool(request.sources) and not request.links
    outputs = {request.output or "a.out": argv} if request.output or request.links else {}
    for source in () if outputs else request.sources:
        own = tuple(word for word in argv if word == source or word not in request.sources)
        outputs[Path(source).stem + (".s" if "-S" in argv else ".o")] = own
    for name, words in outputs.items():
        path = os.path.realpath(os.path.join(directory, name))
        if name != "-" and not path.startswith("/dev/"):
            yield Listed(words, directory, path, environment, compiles)


def _inputs_of(command: Listed) -> Iterator[str]:
    return map(os.path.realpath, invocation.link_inputs(command.argv, command.directory))


def _read_members(path: str) -> list[Member]:
    with contextlib.suppress(OSError, ToolError):
        if os.path.isfile(path) and is_archive(Path(path)):
            return read_archive(Path(path))
    return []


def _members_of(path: str) -> list[str]:
    return [os.path.basename(member.name) for member in _read_members(path)]


def _files_in(folder: str) -> Iterator[str]:
    seen = 0
    for parent, folders, names in os.walk(folder):
        folders[:] = (name for name in folders if name not in (".git", ".venv", ".cache"))
        yield from (os.path.join(parent, name) for name in names)
        if (seen := seen + len(names)) > _MOST_FILES:
            return


def _is_shared_library(entry: Output) -> bool:
    return entry.is_link and "-shared" in entry.command.argv
