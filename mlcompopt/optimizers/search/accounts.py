"""What a search reports of where its gain came from: by lever, and choice by choice."""

from collections import Counter
from collections.abc import Mapping

from mlcompopt.optimizers.search.audit import AuditedChoice, entries_of
from mlcompopt.optimizers.search.choices import ADVISORS, NETWORK, PIPELINE, Choices, Key, describe
from mlcompopt.optimizers.search.lever import Solution

EARLIER, BUILTIN, RUNGS, AUDIT, PADDING = "earlier", "builtin", "rungs", "audit", "padding"


def choice_table(
    best: Solution, measured: Mapping[AuditedChoice, float | None], found: Mapping[Key, float]
) -> list[tuple[str, int | None, str]]:
    """For each choice: what it is, what it saves, and a remark. Those that save most come first."""
    by_keys = {entry.keys: saved for entry, saved in measured.items()}
    rows: list[tuple[str, int | None, str]] = []
    for keys, _ in entries_of(best):
        what, saved = describe(keys[0], best.choices[keys[0]]), by_keys.get(keys)
        if keys not in by_keys and keys[0] in found:
            rows.append((what, round(sum(found.get(key, 0) for key in keys)), "when it was made"))
        elif saved is None:
            rows.append(
                (what, None, "keeps a guard" if keys in by_keys else "not measured in time")
            )
        else:
            rows.append((what, round(saved), "" if saved > 0 else "saves only with others"))
    return sorted(rows, key=lambda row: (-(row[1] or 0), row[0]))


def lever_table(
    gains: Mapping[str, int], choices: Choices, flags: str
) -> list[tuple[str, int, str]]:
    """For each lever: its name, what it gave, and what of it is in the policy."""
    counts = Counter(key[0] for key in choices)
    inlined = sum(value is True for value in choices.values())
    files = len({key[1] for key in choices if key[0] == "file"})
    options = counts["option"] + counts["prelink"]
    functions = len({key[1] for key in choices if key[0] == "function"})
    passes = [value for key, value in choices.items() if key[0] == "pass"]
    allocated = len({key[1] for key in choices if key[0] in ADVISORS and key[1]})
    rows = [
        ("the ladder", gains[RUNGS], flags),
        ("an earlier policy", gains[EARLIER], ""),
        ("the builtin policy", gains[BUILTIN], ""),
        (
            "passes",
            gains["pipeline"] + gains["pass"],
            ",".join(filter(None, [choices.get(PIPELINE), *passes])),
        ),
        ("options", gains["option"] + gains["prelink"], f"{options} set"),
        ("options for single files", gains["file"] + gains["exempt"], f"{files} with their own"),
        ("options for single functions", gains["function"], f"{functions} with their own"),
        (
            "register allocation",
            sum(gains[n] for n in ADVISORS),
            f"{allocated} functions with their own weights",
        ),
        ("size levels", gains["level"], f"{counts['level']} functions at the other one"),
        ("network", gains["network"], "in use" if NETWORK in choices else "not in use"),
        (
            "answers",
            gains["answer"],
            f"{inlined} inlined, {counts['answer'] - inlined} left as calls",
        ),
        ("outlining", gains["outlining"], ""),
        ("dropping choices", gains[AUDIT], ""),
        ("padding", gains[PADDING], ""),
    ]
    return [row for row in rows if row[1]]
