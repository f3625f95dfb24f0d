"""Finds out by trial which of a command's options clang refuses, and what can stand for them.

Clang's messages only suggest where to look first. Every finding comes from a compile.
"""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence

from mlcompopt.base.errors import UserError
from mlcompopt.corpus.build_flags import sets_target_or_abi, translation
from mlcompopt.corpus.command import Option

Trial = Callable[[Sequence[Option]], str | None]
"""Compiles a trivial source with these options. Returns clang's complaint, if it has one."""
Changes = Mapping[Option, tuple[Option, ...] | None]
"""For each option that is refused, its translation, or None if it has to go."""


class Refusals:
    """Remembers its findings, since most commands of a build have the same options."""

    def __init__(self, required: Sequence[Option]) -> None:
        self._required = required
        self._suspects: set[Option] = set()
        self._findings: dict[Hashable, Changes | str] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def find(self, context: Hashable, given: Sequence[Option], trial: Trial) -> Changes:
        """Raises a `UserError` if an option can neither stay nor go.

        `context` stands for whatever else decides how `trial` ends.
        """
        key = (context, tuple(given))
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._findings:
                self._findings[key] = self._search(given, trial)
        if isinstance(finding := self._findings[key], str):
            raise UserError(finding)
        return finding

    def _search(self, given: Sequence[Option], trial: Trial) -> Changes | str:
        complaint = trial(given)
        if complaint is None:
            return {}
        admitted = _Admitted(given, trial)
        distinct = list(dict.fromkeys(given))
        unsuspected = [o for o in distinct if o not in self._suspects and o.flag not in complaint]
        if not admitted.admit(unsuspected):
            if (bare := trial(())) is not None:
                return f"this clang can't compile for its target: {_first_line(bare)}"
            # Whether an option is taken often depends on the target, so that is settled first.
            admitted.admit_most([option for option in distinct if sets_target_or_abi(option)])
            admitted.admit_most([option for option in unsuspected if option not in admitted.forms])
        refused = admitted.admit_singly()
        self._suspects.update(refused)

        for option, why in refused.items():
            if option in self._required:
                return f"clang refuses {option}, from --add_flags: {why}"
            if sets_target_or_abi(option):
                return (
                    f"clang refuses {option} ({why}), and leaving it out would change the target "
                    "or the ABI; use a clang that has it, or put another flag in its place with "
                    f"--delete_flags={option.name} and --add_flags"
                )
        forms = {option: admitted.forms.get(option) for option in distinct}
        return {option: form for option, form in forms.items() if form != (option,)}


class _Admitted:
    """A growing set of a command's options that clang takes together, in their own order."""

    def __init__(self, given: Sequence[Option], trial: Trial) -> None:
        self._given, self._trial = given, trial
        self._complaint = ""
        self.forms: dict[Option, tuple[Option, ...]] = {}

    def admit(self, group: Sequence[Option]) -> bool:
        return self._try({option: (option,) for option in group})

    def admit_most(self, group: Sequence[Option]) -> None:
        """Halves a group until clang takes its parts."""
        if group and not self.admit(group) and len(group) > 1:
            self.admit_most(group[: len(group) // 2])
            self.admit_most(group[len(group) // 2 :])

    def admit_singly(self) -> dict[Option, str]:
        """Returns clang's complaint of each option that it won't take beside all the others."""
        refused: dict[Option, str] = {}
        waiting = [option for option in dict.fromkeys(self._given) if option not in self.forms]
        waiting.sort(key=lambda option: not sets_target_or_abi(option))
        while waiting:
            option = waiting.pop(0)
            if not self.admit([option]):
                complaint, form = self._complaint, translation(option)
                if form is None or not self._try({option: form}):
                    refused[option] = _first_line(complaint)
                    continue
            waiting += refused  # One of them may have lacked only this option.
            refused = {}
        return refused

    def _try(self, more: Mapping[Option, tuple[Option, ...]]) -> bool:
        forms = {**self.forms, **more}
        complaint = self._trial([new for old in self._given for new in forms.get(old, ())])
        if complaint is None:
            self.forms = forms
        else:
            self._complaint = complaint
        return complaint is None


def _first_line(complaint: str) -> str:
    return complaint.partition("\n")[0][:300]
