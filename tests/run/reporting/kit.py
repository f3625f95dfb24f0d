"""Run folders with chosen figures."""

import dataclasses
import json

from mlcompopt.measure.report import CorpusCost, ModuleSizes, Report, Sizes

_BLANK = Report(
    step=0,
    corpora={},
    threshold=25,
    reduction_interval=(0.08, 0.12),
    grew_most=[ModuleSizes("app", "loser.cpp", 100, 130)],
    shrank_most=[ModuleSizes("app", "winner.cpp", 1000, 700)],
    failed=0,
    failures=[],
    left_out=0,
    left_out_modules=[],
    overlapping=0,
    unlinked=[],
    compiled=4,
    reused=0,
    active_seconds=1.0,
    paused_seconds=2.0,
    cpu_seconds=1.0,
    wall_seconds=3.0,
    policy_digest="policy",
    basis="basis",
    best=True,
)


def report(step, linked, names=("app",), **changes):
    """Each corpus links to 10,000 bytes by default, 9,700 by threshold and `linked` by policy."""
    sizes = Sizes(4, 20_000, 18_000, 19_000, 10_000, linked, 9_700)
    return dataclasses.replace(_BLANK, step=step, corpora=dict.fromkeys(names, sizes), **changes)


def by_module(step, savings, **changes):
    """A corpus of modules of 1,000 linked bytes each, of which the policy saves so many."""
    shares = [(1000, 1000 - each) for each in savings]
    cost = CorpusCost(1000 * len(shares), sum(size for _, size in shares), shares)
    sizes = Sizes(len(shares), 20_000, 18_000, None, cost.default, cost.policy, None)
    figures = {"corpora": {"app": sizes}, "ranked": {"app": cost}, "threshold": None}
    return dataclasses.replace(_BLANK, step=step, **figures, **changes)


def write_run(root, reports=(), rounds=3, test=None, **facts):
    root.mkdir(parents=True, exist_ok=True)
    (root / "run.json").write_text(json.dumps({"version": 1, "stop_reason": "rounds", **facts}))
    with (root / "training.jsonl").open("w") as log:
        for step in range(rounds):
            line = {"step": step, "compiles": 40 * step, "elapsed_seconds": 2.0 * step}
            print(json.dumps(line | {"reduction": step / 100 if step else None}), file=log)
    if reports:
        lines = [json.dumps(entry.to_json()) + "\n" for entry in reports]
        (root / "validation.jsonl").write_text("".join(lines))
    if test:
        (root / "test.json").write_text(json.dumps(test.to_json()))
    return root
