"""The switches and params that are worth a trial, out of those that a GCC says it has.

Only families of optimisation passes count. Whatever changes the language, the arithmetic, the ABI,
unwinding or hardening is outside them, and so is whatever a later GCC adds under another name.
"""

import re
from collections.abc import Collection, Iterator, Mapping

_FAMILIES = re.compile(
    r"(tree|ipa|ira|lra|gcse|cse|ssa|sched|schedule|inline|if|move-loop|shrink-wrap|peephole"
    r"|split-wide|reorder-blocks|devirtualize)(2|-.+)|gcse|peephole|shrink-wrap|reorder-blocks"
    r"|auto-inc-dec|bit-tests|branch-count-reg|caller-saves|code-hoisting|compare-elim|crossjumping"
    r"|combine-stack-adjustments|conserve-stack|cprop-registers|dce|dse|early-inlining|ivopts|ree"
    r"|expensive-optimizations|forward-propagate|function-cse|guess-branch-probability|jump-tables"
    r"|hoist-adjacent-loads|indirect-inlining|live-range-shrinkage|partial-inlining|store-merging"
    r"|rename-registers|rerun-cse-after-loop|section-anchors|thread-jumps|web|optimize-strlen"
    r"|late-combine-instructions|ext-dce|fold-mem-offsets|predictive-commoning|split-paths"
)
_NEVER = re.compile(
    r"inline-atomics|ipa-stack-alignment|ipa-pta|tree-lrs|.*vectorize|.*and-partition"
    r"|sched2?-.*(heuristic|stalled|load|superblocks).*|sched-stalled.*|tree-loop-distribution"
)
# A build may depend on these being off: a `memset` of its own would come to call itself.
_NEVER_ON = re.compile(
    r"tree-loop-distribute-patterns|ipa-strict-aliasing|jump-tables|section-anchors|ipa-(ra|icf.*)"
    r"|optimize-strlen|store-merging|devirtualize.*|hoist-adjacent-loads"
)
EXPERIMENTAL = {"-fipa-pta": 0.2, "-fselective-scheduling2": 0.01}
"""Passes that GCC leaves off at every level."""

FOR_OUTLINING = {
    "-flto-partition=one": 1.0,
    "-fno-schedule-insns2": 0.3,
    "-fno-schedule-insns": 0.2,
}
"""With these the outliner sees the whole program, and equal statements come out equal."""
_UNKNOWN = 0.01
_PRIORS = {
    "move-loop-invariants": 0.5, "tree-loop-im": 0.25, "tree-dominator-opts": 0.2,
    "expensive-optimizations": 0.15, "ivopts": 0.15, "tree-loop-optimize": 0.15, "tree-pre": 0.15,
    "thread-jumps": 0.15, "caller-saves": 0.12, "schedule-insns2": 0.12, "tree-sink": 0.12,
    "inline-functions-called-once": 0.12, "tree-ter": 0.12, "tree-reassoc": 0.1, "gcse": 0.1,
    "tree-coalesce-vars": 0.1, "tree-forwprop": 0.1, "if-conversion": 0.1, "code-hoisting": 0.1,
    "guess-branch-probability": 0.1, "tree-scev-cprop": 0.08, "partial-inlining": 0.08,
    "forward-propagate": 0.08, "reorder-blocks": 0.08, "tree-ch": 0.08, "schedule-insns": 0.08,
    "ira-hoist-pressure": 0.06, "ira-loop-pressure": 0.06, "section-anchors": 0.06, "ipa-sra": 0.06,
    "tree-loop-ivcanon": 0.06, "tree-fre": 0.06, "tree-slsr": 0.06, "tree-sra": 0.06,
    "tree-vrp": 0.06, "ssa-phiopt": 0.06, "if-conversion2": 0.06, "cse-follow-jumps": 0.06,
    "ipa-cp": 0.05, "early-inlining": 0.05, "inline-small-functions": 0.05, "shrink-wrap": 0.05,
    "tree-tail-merge": 0.05, "tree-switch-conversion": 0.05, "split-wide-types": 0.05,
    "conserve-stack": 0.05, "inline-functions": 0.04, "rerun-cse-after-loop": 0.04, "web": 0.04,
    "tree-loop-distribute-patterns": 0.04, "cprop-registers": 0.04, "tree-cselim": 0.04,
    "jump-tables": 0.03, "bit-tests": 0.03, "tree-bit-ccp": 0.03, "tree-pta": 0.03,
    "function-cse": 0.03, "gcse-las": 0.03, "gcse-after-reload": 0.03, "store-merging": 0.03,
}  # fmt: skip
"""The percent that turning a switch the other way may save, as a first guess."""
_VALUES = {
    "-fira-region": {"all": 0.05, "mixed": 0.04},
    "-fira-algorithm": {"priority": 0.08},
    "-freorder-blocks-algorithm": {"stc": 0.04, "simple": 0.04},
}
_PARAMS = {
    "case-values-threshold": {8: 0.15, 3: 0.03, 12: 0.03},
    "max-inline-insns-size": {2: 0.06, 6: 0.03},
    "early-inlining-insns": {0: 0.04, 14: 0.02},
    "uninlined-function-insns": {5: 0.08, 8: 0.04, 0: 0.02},
    "large-function-growth": {0: 0.03},
    "large-function-insns": {300: 0.04},
    "large-stack-frame-growth": {100: 0.04},
    "min-crossjump-insns": {1: 0.05},
    "max-crossjump-edges": {1000: 0.02},
    "max-tail-merge-comparisons": {100: 0.04},
    "max-tail-merge-iterations": {6: 0.02},
    "max-jump-thread-duplication-stmts": {0: 0.06, 4: 0.03},
    "max-fsm-thread-path-insns": {1: 0.03},
    "max-completely-peel-times": {0: 0.05},
    "gcse-cost-distance-ratio": {0: 0.03, 2: 0.03, 50: 0.02},
    "gcse-unrestricted-cost": {0: 0.03, 10: 0.02},
    "max-hoist-depth": {0: 0.02, 3: 0.02},
    "lim-expensive": {1000: 0.08},
    "iv-consider-all-candidates-bound": {0: 0.03},
    "iv-max-considered-uses": {3: 0.03},
    "max-cse-path-length": {2: 0.03, 30: 0.02},
    "logical-op-non-short-circuit": {0: 0.08, 1: 0.02},
    "sink-frequency-threshold": {100: 0.03, 20: 0.03},
    "sra-max-scalarization-size-Osize": {4: 0.02, 64: 0.02},
    "tree-reassoc-width": {1: 0.02},
    "max-rtl-if-conversion-insns": {1: 0.02},
    "dse-max-object-size": {0: 0.02},
    "jump-table-max-growth-ratio-for-size": {150: 0.03, 600: 0.03},
}
_PARAMS_FOR_SPEED = {
    "max-inline-insns-auto": {40: 1.0, 100: 0.5},
    "max-inline-insns-single": {200: 0.5},
    "inline-unit-growth": {200: 0.3},
    "early-inlining-insns": {30: 0.3},
    "max-completely-peeled-insns": {400: 0.1},
    "max-jump-thread-duplication-stmts": {40: 0.2},
}
_LOOPS = {"-funroll-loops": 0.5, "-fpeel-loops": 0.2, "-funswitch-loops": 0.2, "-ftracer": 0.2}
_PASSES = {
    "rtl-bbro": 0.8, "rtl-loop2_invariant": 0.4, "tree-ivopts": 0.25, "tree-pre": 0.2,
    "rtl-sched2": 0.17, "rtl-cse2": 0.16, "rtl-combine": 0.15, "tree-dom2": 0.12, "tree-lim2": 0.12,
    "tree-threadfull2": 0.1, "tree-sccp": 0.1, "rtl-cse1": 0.1, "rtl-fwprop2": 0.09,
    "tree-sink1": 0.08, "tree-vrp2": 0.08, "tree-forwprop4": 0.07, "tree-ch2": 0.07,
    "rtl-cprop3": 0.07, "rtl-hoist": 0.06, "rtl-fwprop1": 0.06, "tree-threadfull1": 0.05,
    "rtl-ce1": 0.05, "tree-dom3": 0.05, "tree-thread1": 0.04, "tree-reassoc2": 0.04,
    "rtl-cprop2": 0.04, "rtl-ce3": 0.03, "tree-ivcanon": 0.03,
}  # fmt: skip
"""Optional passes that come after inlining, with the percent that single functions may save by
going without. Tail calls are not among them, since a program may rely on those for its stack."""
_SWITCH = re.compile(r"^ +-f([\w-]+)\s+\[(en|dis)abled\]$", re.MULTILINE)
_CHOICE = re.compile(r"^ +(-f[\w-]+)=\[([\w|-]+)\]\s+(\S+)$", re.MULTILINE)
_PARAM = re.compile(r"^ +--param=([\w-]+)=(?:<(-?\d+),(\d+)>)?\s+(-?\d+)$", re.MULTILINE)


def name_of(option: str) -> str:
    """What a switch has in common with its opposite, and a param with its other values."""
    if option.startswith("--param="):
        return option.rpartition("=")[0]
    return re.sub(r"^-fno-", "-f", option.partition("=")[0])


def passes_in(listing: str) -> dict[str, float]:
    """`listing` is from `-fdump-passes`."""
    known = set(listing.split())
    return {name: prior for name, prior in _PASSES.items() if name in known}


def options_in(
    listing: str, taken: Collection[str], has_lto: bool, for_speed: bool = False
) -> dict[str, float]:
    """`listing` is from `-Q --help=optimizers --help=params`. `taken` are the user's own names."""
    found = dict(_listed(listing, _PARAMS | _PARAMS_FOR_SPEED if for_speed else _PARAMS))
    found |= ({"-flto-partition=one": 0.3} if has_lto else {}) | (_LOOPS if for_speed else {})
    return {option: prior for option, prior in found.items() if name_of(option) not in taken}


def _listed(listing: str, params: Mapping[str, Mapping[int, float]]) -> Iterator[tuple[str, float]]:
    for name, state in _SWITCH.findall(listing):
        is_barred = _NEVER.fullmatch(name) or (state == "dis" and _NEVER_ON.fullmatch(name))
        if _FAMILIES.fullmatch(name) and not is_barred:
            yield f"-f{'no-' * (state == 'en')}{name}", _PRIORS.get(name, _UNKNOWN)
    for name, offered, current in _CHOICE.findall(listing):
        for value, prior in _VALUES.get(name, {}).items():
            if value != current and value in offered.split("|"):
                yield f"{name}={value}", prior
    for name, least, most, current in _PARAM.findall(listing):
        for number, prior in params.get(name, {}).items():
            if number != int(current) and int(least or number) <= number <= int(most or number):
                yield f"--param={name}={number}", prior
