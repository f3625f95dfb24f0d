"""search.json: what a search needs to go on, beside its policies."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from mlcompopt.base.errors import UserError
from mlcompopt.base.files import read_json, write_json
from mlcompopt.base.records import version_of
from mlcompopt.optimizers.search.choices import NETWORK, PIPELINE
from mlcompopt.optimizers.search.lever import Candidate, Lever
from mlcompopt.optimizers.search.search import BUILTIN, EARLIER, Searcher
from mlcompopt.optimizers.search.switches import Switch
from mlcompopt.run.folder import RunFolder
from mlcompopt.run.frame import RunFrame
from mlcompopt.toolchains import faults

FORMAT_VERSION = 1


@dataclass
class Record:
    basis: str = ""
    round: int = 0
    builds: int = 0
    elapsed_seconds: float = 0.0
    switches: list[Switch] = field(default_factory=list)
    gains: dict[str, int] = field(default_factory=dict)
    barred: list[Any] = field(default_factory=list)
    levers: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def load(cls, folder: RunFolder) -> Self:
        path = folder.search
        if not path.exists():
            if folder.checkpoint.exists():
                raise UserError(
                    f"{folder.root} holds a training run. Use another --root_dir, and start from "
                    f"its policy with --policy_path={folder.best_policy}."
                )
            return cls()
        stored = read_json(path)
        try:
            version_of({"version": stored.pop("version")}, FORMAT_VERSION, path, "")
            record = cls(**stored | {"switches": [Switch(*each) for each in stored["switches"]]})
        except (AttributeError, LookupError, TypeError) as error:
            raise UserError(f"{path} is damaged. Delete it; the policies stay.") from error
        folder.forget_rounds_after(record.round)
        return record

    def on(self, basis: str) -> "Record":
        """What still holds for this program, check and bounds."""
        kept = self if basis == self.basis else Record(basis, 0, self.builds, self.elapsed_seconds)
        # Under a new number, the policy that the search starts from gets a report of its own.
        return dataclasses.replace(kept, round=self.round + 1)

    def restore(self, searcher: Searcher, levers: Mapping[str, Lever]) -> None:
        searcher.round, searcher.builds = self.round, self.builds
        searcher.gains = Counter(self.gains)
        searcher.barred = [(tuple(key), value) for key, value in self.barred]
        for name in levers.keys() & self.levers.keys():
            levers[name].restore(self.levers[name])

    def save(self, frame: RunFrame, searcher: Searcher, levers: Mapping[str, Lever]) -> None:
        now = dataclasses.replace(
            self,
            round=searcher.round,
            builds=searcher.builds,
            elapsed_seconds=frame.elapsed_seconds,
            gains=searcher.gains,
            barred=[each for each in searcher.barred if each[0] != NETWORK],
            levers={name: lever.state() for name, lever in levers.items()},
        )
        stored = {"version": FORMAT_VERSION, **vars(now)}
        faults.retry(lambda: write_json(frame.folder.search, stored))


def lever_table(searcher: Searcher, best: Candidate) -> list[tuple[str, int, str]]:
    """For each lever: its name, the bytes that it gave, and what of it is in the policy."""
    gains, choices = searcher.gains, best.choices
    counts = Counter(key[0] for key in choices)
    inlined = sum(value is True for value in choices.values())
    files = len({key[1] for key in choices if key[0] == "file"})
    rows = [
        ("an earlier policy", gains[EARLIER], ""),
        ("the builtin policy", gains[BUILTIN], ""),
        ("passes", gains["pipeline"], choices.get(PIPELINE, "")),
        (
            "options",
            gains["option"] + gains["prelink"],
            f"{counts['option'] + counts['prelink']} set",
        ),
        ("options for single files", gains["file"], f"{files} with their own"),
        ("size levels", gains["level"], f"{counts['level']} functions at the other one"),
        ("network", gains["network"], "in use" if NETWORK in choices else "not in use"),
        (
            "answers",
            gains["answer"],
            f"{inlined} inlined, {counts['answer'] - inlined} left as calls",
        ),
    ]
    return [row for row in rows if row[1]]
