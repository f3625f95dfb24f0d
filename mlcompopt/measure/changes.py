"""What a policy did to a real program, function by function, and what that cost."""

from collections import defaultdict
from collections.abc import Iterable

from mlcompopt.measure.report import FunctionChange
from mlcompopt.measure.trial import Build
from mlcompopt.toolchains.symbols import demangle

_LISTED = 10
_LISTED_CALLEES = 5


def changed_functions(before: Build, after: Build) -> list[FunctionChange]:
    """The functions that shrank most, that grew most, and the largest that went."""
    growth = {
        name: round(after.bytes_of(name)) - round(before.bytes_of(name))
        for name in before.weights.keys() | after.weights.keys()
    }
    ranked = sorted(growth, key=lambda name: (growth[name], name))
    groups: list[Iterable[str]] = [
        (name for name in ranked if growth[name] < 0 and name in after.weights),
        (name for name in reversed(ranked) if growth[name] > 0),
        (name for name in ranked if name not in after.weights),
    ]
    callees = defaultdict(list)
    for caller, callee in sorted(after.survey.inlined.keys() - before.survey.inlined.keys()):
        callees[caller].append(callee)

    def change(name: str) -> FunctionChange:
        largest = sorted(callees[name], key=lambda callee: -before.bytes_of(callee))
        inlined = [demangle(callee) for callee in largest[:_LISTED_CALLEES]]
        sizes = round(before.bytes_of(name)), round(after.bytes_of(name))
        return FunctionChange(demangle(name), *sizes, inlined if name in after.weights else [])

    return [
        change(name) for group in groups for _, name in zip(range(_LISTED), group, strict=False)
    ]


def grown_frames(before: Build, after: Build) -> list[FunctionChange]:
    """The stack frames that grew most, among the functions that both programs have."""
    old, new = before.survey.frames, after.survey.frames
    both = old.keys() & new.keys() & before.weights.keys() & after.weights.keys()
    ranked = sorted(both, key=lambda name: (old[name] - new[name], name))[:_LISTED]
    return [FunctionChange(demangle(n), old[n], new[n], []) for n in ranked if new[n] > old[n]]
