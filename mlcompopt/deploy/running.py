"""`mlcompopt run`: follows a build, applies a policy to it, and verifies each program at its link.

This is a program of its own, since following a build takes a whole process. The build waits at a
link until that is settled. If objects have to be made again, the link fails and the build restarts.
"""

import functools
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from mlcompopt.base.folders import locked_tree, temporary_root
from mlcompopt.deploy import choosing, verdicts
from mlcompopt.deploy.choosing import BuildCommand
from mlcompopt.deploy.ledger import Ledger, Output, digest_of, folder_for
from mlcompopt.deploy.products import Products
from mlcompopt.deploy.steering import PolicySteering, Rewritten
from mlcompopt.toolchains import builtin
from mlcompopt.toolchains.configuration import Configuration, ends_in, source_of
from mlcompopt.toolchains.elf import program_digest, program_size
from mlcompopt.tracing import following
from mlcompopt.tracing.commands import Listed
from mlcompopt.tracing.journal import Journal, guarded
from mlcompopt.tracing.ptrace import SystemCall

_MAX_PASSES = 12
_MAX_AMENDMENTS = 3


def run(setting: str, verifier: str, argv: Sequence[str]) -> int:
    """Returns the build's status. `verifier` is the module that `verdicts.ask` runs."""
    # Make hands its job slots down as open files.
    return following.follow(__name__, [setting, verifier, *argv], close_fds=False)


class _Run(PolicySteering):
    def __init__(self, setting: str, verifier: str, journal: Journal) -> None:
        super().__init__(setting, journal.folder, _say)
        self.is_to_restart, self.commands = False, 0
        self._verifier, self._journal, self._folder = verifier, journal, folder_for(os.getcwd())
        is_builtin = builtin.is_named(setting)
        self._config = (
            Configuration() if is_builtin else choosing.read(choosing.find_policy(setting))[1]
        )
        own = setting if is_builtin else digest_of(choosing.find_policy(setting))
        identity = f"{own} {os.stat(__file__).st_mtime_ns}"
        known = Ledger.load(self._folder)
        is_same = known.policy == identity
        self.ledger = known if is_same else Ledger(identity, known.entries, prebuilt=known.prebuilt)
        self._plain: set[str] = set()
        """The outputs that go without a policy this time, since their program can't be verified."""
        self._running: dict[int, list[Output]] = {}
        self._amendments: dict[str, int] = {}
        self.products = Products(self.ledger, journal, self._key_for)
        self.products.resume(is_same)

    def save(self) -> None:
        self.ledger.save(self._folder)

    def is_unit(self, path: str) -> bool:
        """Whether the policy may reach the compile that wrote this."""
        if not self._config.is_fitted:
            return path.endswith((".o", ".obj"))
        return any(ends_in(path, end) for end in self._ends.get(os.path.basename(path), ()))

    def started(self, pid: int, command: BuildCommand, environment: dict[str, str]) -> Rewritten:
        request = command.request
        output = os.path.realpath(os.path.join(command.directory, request.output or "a.out"))
        if not (request.output or request.links) and request.sources:
            output = os.path.join(command.directory, f"{Path(request.sources[0]).stem}.o")
        rewritten = self._under_policy(command, output)
        self.commands += bool(rewritten.key)
        self._running[pid] = entries = self.products.starting(command, environment, *rewritten[1:])
        if not (request.links and entries):
            return rewritten
        (entry,) = entries
        is_meant = entry.policy or (self._config.is_fitted and self._config.reaches_link(output))
        if is_meant and (count := self.products.backdate_unknown(entry.command)):
            self._restart(
                f"{count} of the objects of {Path(output).name} were built without the policy"
            )
        if self.is_to_restart:
            del self._running[pid], self.ledger.entries[output]
            return Rewritten("false")
        if entry.policy:
            self._journal.remove_at_the_end(output)
            return rewritten._replace(line=f"{rewritten.line}\n")
        return rewritten

    def whole(self, pid: int, line: str) -> str:
        """After a link under a policy, its shell tells the status by way of `execve`."""
        if not line.endswith("\n"):
            return f"exec {line}"
        return f'{line}exec /bin/sh -c "exit $?"'

    def calling(self, call: SystemCall) -> None:
        entries = self._running.get(call.pid)
        if entries and entries[0].is_link and entries[0].policy and call.path(0) == "/bin/sh":
            words = call.strings_at(call.arguments[1])
            if words[1:2] == ["-c"] and not self._settle(entries[0], words[2] == "exit 0"):
                call.replace(1, ["sh", "-c", "exit 1"])
        else:
            super().calling(call)

    def exiting(self, pid: int, status: int) -> None:
        super().exiting(pid, status)
        if (entries := self._running.pop(pid, None)) and not status:
            self.products.finished(entries)

    def _settle(self, link: Output, has_passed: bool) -> bool:
        """Whether the build may go on with what this link has made."""
        output = link.command.output
        binary = Path(output).read_bytes() if has_passed and os.path.isfile(output) else b""
        is_good = has_passed and not binary.startswith(b"\x7fELF")
        if not is_good:
            is_good = (binary and self._is_known(output, binary)) or self._verify(link, binary)
        if is_good or not has_passed:
            self._journal.remove_at_the_end(output, is_due=False)
        else:
            os.unlink(output)
        return bool(is_good) or not has_passed

    def _is_known(self, output: str, binary: bytes) -> bool:
        programs = self._config.verification.programs.values()
        is_first_pass = any(ends_in(output, end) for each in programs for end in each.links[:-1])
        known = {self.ledger.verified.get(output), *(each.digest for each in programs)}
        return is_first_pass or program_digest(binary) in known

    def _verify(self, link: Output, binary: bytes) -> bool:
        """`binary` is empty if the link has failed, for which the policy may be to blame."""
        ledger, output, name = self.ledger, link.command.output, Path(link.command.output).name
        is_own = self._config.reaches_link(output)
        left_out = ledger.spared | self._plain
        entries = (
            e for path, e in ledger.entries.items() if not e.is_link and path not in left_out
        )
        commands = [e.command for e in entries if e.policy or (is_own and e.command.compiles)]
        policy = self._chooser.file_for(self._first_compile(link))
        question = verdicts.Question(policy, link.command, commands, str(self._folder), is_own)
        verdict = verdicts.ask(self._verifier, question, Path(self._scratch))
        for remark in verdict.remarks if binary or verdict.policy else ():
            _say(remark)
        if binary and verdict.policy and verdict.digest == program_digest(binary):
            ledger.verified[output] = verdict.digest
            return True
        if not (binary or verdict.policy):
            return False
        outputs = [*(verdict.outputs or (each.output for each in commands)), output]
        self._amendments[output] = tries = self._amendments.get(output, 0) + 1
        if not is_own:
            ledger.spared.update(verdict.outputs or outputs)
            reason = f"{name} isn't one of the policy's programs, so what it shares goes without"
        elif verdict.policy and tries <= _MAX_AMENDMENTS:
            for path in outputs:
                owner, _ = ledger.amended.setdefault(path, (output, verdict.policy))
                if owner == output:
                    ledger.amended[path] = output, verdict.policy
                else:
                    ledger.spared.add(path)
            if not self.products.stale_among(outputs):
                # All was built as it was verified. Only a time or a path in it can differ.
                if binary and verdict.size == program_size(binary):
                    ledger.verified[output] = program_digest(binary)
                    return True
                return self._verify_no_more(outputs, name) if binary else False
            reason = f"the policy has been adapted to the sources of {name}"
        else:
            return self._verify_no_more(outputs, name) if binary else False
        self.products.backdate(self.products.stale_among(outputs))
        self._restart(reason)
        return False

    def _verify_no_more(self, outputs: Sequence[str], name: str) -> bool:
        self._plain.update(outputs)
        self.products.backdate(self.products.stale_among(outputs))
        self._restart(f"{name} can't be verified, so it goes without the policy")
        return False

    def _restart(self, reason: str) -> None:
        _say(f"The build stops here and starts again, since {reason}.")
        self.is_to_restart = True

    def _first_compile(self, link: Output) -> BuildCommand:
        """The builtin policy goes by a compile's kind and target."""
        entries = (each for each in self.ledger.entries.values() if each.policy == link.policy)
        first = next((each.command for each in entries if each.command.compiles), link.command)
        return BuildCommand.of(first.argv, first.directory)

    def _under_policy(self, command: BuildCommand, output: str) -> Rewritten:
        if output in self._plain or output in self.ledger.spared:
            return Rewritten(shlex.join(command.argv))
        return self.rewritten(command, self.ledger.amended.get(output, ("", ""))[1])

    def _key_for(self, listed: Listed) -> str:
        return self._under_policy(BuildCommand.of(listed.argv, listed.directory), listed.output).key

    @functools.cached_property
    def _ends(self) -> dict[str, list[str]]:
        units, found = self._config.units.items(), dict[str, list[str]]()
        ends = [unit.object or f"{Path(source_of(name)).stem}.o" for name, unit in units]
        for end in (*ends, *(p.links[-1] for p in self._config.verification.programs.values())):
            found.setdefault(os.path.basename(end), []).append(end)
        return found


def _main(follower: following.Follower, arguments: Sequence[str]) -> int:
    setting, verifier, *argv = arguments
    os.environ["MLCOMPOPT_POLICY"] = "none"  # For a build that uses the launcher already.
    with locked_tree(os.getcwd(), _say) as locks, guarded(temporary_root(), locks) as (journal, _):
        build = _Run(setting, verifier, journal)
        is_new_tree = not any(entry.key for entry in build.ledger.entries.values())
        for _ in range(_MAX_PASSES):
            build.is_to_restart = False
            status = follower.run(argv, [build])
            if build.error or follower.is_interrupted:
                break
            if is_new_tree and not (status or build.commands or build.is_to_restart):
                build.is_to_restart = bool(build.products.backdate_all(build.is_unit))
            is_new_tree = False
            if not build.is_to_restart:
                break
        if follower.is_interrupted:
            follower.wait_until_ended()
        build.save()
    if build.error:
        raise build.error
    if not (status or any(entry.key for entry in build.ledger.entries.values())):
        _say(
            "warning: The policy reached nothing that the build made. Check that it is for this "
            "build and its compiler. If all was up to date, clean the build and run this again."
        )
    return 128 - status if status < 0 else status


@functools.cache
def _say(message: str) -> None:
    """Each thing is said once."""
    print(f"mlcompopt: {message}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    following.serve(_main)
