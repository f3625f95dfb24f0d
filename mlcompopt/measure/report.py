"""What validation found out about one policy."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import msgspec
import numpy as np

from mlcompopt.measure import objective
from mlcompopt.measure.objective import reduction
from mlcompopt.measure.trial import Problem
from mlcompopt.toolchains.configuration import Kind
from mlcompopt.toolchains.memory import RegionUsage

FORMAT_VERSION = 1
NO_POLICY, BUILTIN, START = "no policy", "builtin", "start"
"""The roles of the rivals that each snapshot competes with."""
THRESHOLD = "threshold"

_RESAMPLES = 1000
_LISTED_MODULES = 10
_LISTED_PROBLEMS = 20


@dataclass(frozen=True)
class Sizes:
    """Total bytes of some modules, as objects and once linked."""

    modules: int
    default_size: int
    policy_size: int
    threshold_size: int | None
    default_linked_size: int
    policy_linked_size: int
    threshold_linked_size: int | None

    @classmethod
    def total(cls, parts: Sequence[Self]) -> Self:
        columns = zip(*map(dataclasses.astuple, parts), strict=True)
        sums: list[Any] = [None if None in column else sum(column) for column in columns]
        return cls(*sums)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return msgspec.convert(stored, cls)

    @property
    def reduction(self) -> float:
        return reduction(self.default_size, self.policy_size)

    @property
    def linked_reduction(self) -> float:
        return reduction(self.default_linked_size, self.policy_linked_size)

    @property
    def threshold_reduction(self) -> float | None:
        size = self.threshold_size
        return None if size is None else reduction(self.default_size, size)

    @property
    def threshold_linked_reduction(self) -> float | None:
        size = self.threshold_linked_size
        return None if size is None else reduction(self.default_linked_size, size)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {
            "reduction": self.reduction,
            "linked_reduction": self.linked_reduction,
            "threshold_reduction": self.threshold_reduction,
            "threshold_linked_reduction": self.threshold_linked_reduction,
        }


@dataclass(frozen=True)
class FunctionChange:
    """A function's bytes of code or of stack, without the policy and with it, by its C++ name."""

    name: str
    before: int
    after: int
    inlined: Sequence[str]
    """The largest of the functions that only the policy has inlined into it."""


@dataclass(frozen=True, slots=True)
class ModuleSizes:
    """The object size of one module."""

    corpus: str
    module: str
    default_size: int
    policy_size: int
    functions: Sequence[FunctionChange] = ()
    """If it grew, the functions that grew most."""

    @property
    def growth(self) -> int:
        return self.policy_size - self.default_size

    @property
    def reduction(self) -> float:
        return reduction(self.default_size, self.policy_size)


@dataclass(frozen=True)
class CorpusCost:
    """What one corpus costs by the metric that policies are ranked by."""

    default: int | float
    policy: int | float
    shares: Sequence[tuple[float, float]] = ()
    """The same two for each module, or group of modules, where they can be told apart."""

    @property
    def pair(self) -> tuple[float, float]:
        return self.default, self.policy

    def without_policy(self) -> "CorpusCost":
        return CorpusCost(self.default, self.default, [(own, own) for own, _ in self.shares])


@dataclass(frozen=True)
class Lead:
    """By how much one policy's score exceeds another's, with a paired 95% interval."""

    value: float
    low: float | None
    high: float | None
    """Both are None if there are too few units."""
    units: int
    unit: str
    """`modules` or `programs`."""

    @property
    def is_proven(self) -> bool:
        """Whether the interval leaves out zero."""
        return self.low is not None and self.high is not None and not self.low <= 0 <= self.high


@dataclass(frozen=True)
class Part:
    """Some of a program's bytes."""

    name: str
    size: int
    remark: str = ""
    within: bool = False
    """Whether it is one of the largest pieces of the last part that isn't."""


@dataclass(frozen=True)
class ProgramReport:
    """What else is known of a corpus that is a real program."""

    name: str
    kind: Kind
    overflow: Mapping[str, int]
    functions: Sequence[FunctionChange]
    frames: Sequence[FunctionChange]
    default_check_seconds: float | None
    check_seconds: float | None
    default_usage: Sequence[RegionUsage] = ()
    usage: Sequence[RegionUsage] = ()
    """Of each memory region that its linker script declares."""
    image_size: int = 0
    """The length of the program's file."""
    section_size: int = 0
    """The sum of its binary's text and data sections, without the padding between them."""
    guards: Sequence[str] = ()
    """Those that held."""
    violations: Sequence[str] = ()
    """What the policy does that a guard forbids."""
    others: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """`instructions` and `stack`, where they were asked for: without the policy, and with it."""
    parts: Sequence[Part] = ()
    """Where its bytes are, under the policy."""
    verified_sizes: tuple[int, int] | None = None
    """Its bytes without the policy and with it, when the policy was made."""
    changed_sources: Sequence[str] = ()
    """Those that have changed since then, or are new."""


@dataclass(frozen=True)
class Report:
    """One policy against the baseline. The fields are described in docs/validation.md."""

    step: int
    corpora: Annotated[Mapping[str, Sizes], msgspec.Meta(min_length=1)]
    threshold: int | None
    reduction_interval: tuple[float, float]
    grew_most: Sequence[ModuleSizes]
    shrank_most: Sequence[ModuleSizes]
    failed: int
    failures: Sequence[Problem]
    left_out: int
    left_out_modules: Sequence[Problem]
    overlapping: int
    unlinked: Sequence[str]
    compiled: int
    reused: int
    active_seconds: float
    paused_seconds: float
    cpu_seconds: float
    wall_seconds: float
    policy_digest: str
    basis: str
    """Equal in reports on the same modules, commands and compiler. Only those compare."""
    best: bool = False
    lag_steps: int = 0
    lag_seconds: float = 0.0
    skipped: int = 0
    by_module: Sequence[ModuleSizes] = field(default=(), repr=False)
    """Every scored module. It is not stored."""
    programs: Mapping[str, ProgramReport] = field(default_factory=dict)
    """The corpora that are real programs. The linked sizes of the others are estimates."""
    unmodelled: Sequence[str] = ()
    """What the builds of those others use that an estimate knows nothing of."""
    fitted: bool = False
    """Whether the policy was made on these very programs."""
    for_speed: bool = False
    """Whether policies are ranked by executed instructions."""
    dead_entries: Sequence[str] = ()
    """The sources and functions that the policy has choices for, and the corpora lack."""
    entries: int = 0
    """How many choices the policy has. Of two fitted ones that are as good, the shorter wins."""
    role: str = ""
    """Which rival it is, if it is one. The start may also be the first snapshot."""
    snapshot: str = ""
    """The folder that keeps the policy, from the run's own."""
    is_function: bool = False
    metric: str = objective.SIZE
    ranked: Mapping[str, CorpusCost] = field(default_factory=dict)
    against: Mapping[str, Lead] = field(default_factory=dict)
    """Its lead over each rival, the threshold and the best before it, unless it is fitted."""
    grown: int = 0
    """How many modules grew."""
    queued_seconds: float = 0.0

    @property
    def is_snapshot(self) -> bool:
        return self.role in ("", START)

    @property
    def corpus_costs(self) -> Mapping[str, CorpusCost]:
        """`ranked`, or what stands in for that in the reports of earlier releases."""
        if self.ranked:
            return self.ranked
        if self.for_speed:
            return {n: CorpusCost(*p.others["instructions"]) for n, p in self.programs.items()}
        sizes = self.corpora.items()
        return {n: CorpusCost(s.default_linked_size, s.policy_linked_size) for n, s in sizes}

    @property
    def score(self) -> float:
        """The figure that is ranked: `gain`, less the growth of the corpus that grew most."""
        return objective.merit(self._costs)

    @property
    def costs(self) -> tuple[float, float]:
        """The total of what policies are ranked by, without the policy and with it."""
        return sum(before for before, _ in self._costs), sum(after for _, after in self._costs)

    @property
    def gain(self) -> float:
        return reduction(*self.costs)

    @property
    def sizes(self) -> Sizes:
        return Sizes.total(list(self.corpora.values()))

    @property
    def reduction(self) -> float:
        return self.sizes.reduction

    @property
    def linked_reduction(self) -> float:
        return self.sizes.linked_reduction

    def beats(self, other: "Report | None") -> bool:
        """Whether this policy should take the place of `other` as the best."""
        if self.failed or (self.fitted and objective.grows(self._costs)):
            return False
        if other and self.fitted and self._costs == other._costs:
            return self.entries < other.entries
        return objective.prefers(self._costs, other._costs if other else None)

    @property
    def _costs(self) -> objective.Costs:
        return [each.pair for each in self.corpus_costs.values()]

    def abridged(self) -> Self:
        """The report as it is stored, in a size that doesn't depend on the corpus's."""
        return dataclasses.replace(
            self,
            failures=self.failures[:_LISTED_PROBLEMS],
            left_out_modules=self.left_out_modules[:_LISTED_PROBLEMS],
            by_module=(),
        )

    def to_json(self) -> dict[str, Any]:
        """A line of validation.jsonl."""
        own = dataclasses.asdict(self.abridged())
        del own["by_module"]
        own["corpora"] = {name: sizes.to_json() for name, sizes in self.corpora.items()}
        first = {"version": FORMAT_VERSION, "step": self.step, "score": self.score}
        return {**first, **self.sizes.to_json(), **own}

    @classmethod
    def from_json(cls, line: Mapping[str, Any]) -> Self:
        """Raises `ValueError` if `line` is no report."""
        return msgspec.convert(line, cls)


def bootstrap_interval(modules: Sequence[ModuleSizes]) -> tuple[float, float]:
    """A 95% interval for the reduction in object size, by resampling whole modules."""
    default = np.array([module.default_size for module in modules])
    saved = np.array([-module.growth for module in modules])
    rng = np.random.default_rng(0)
    reductions = []
    for _ in range(_RESAMPLES // 50):  # In slices, so that a big corpus needs little memory.
        picks = rng.integers(len(modules), size=(50, len(modules)))
        reductions.append(saved[picks].sum(1) / np.maximum(default[picks].sum(1), 1))
    low, high = np.quantile(np.concatenate(reductions), [0.025, 0.975])
    return float(low), float(high)


def extremes(modules: Sequence[ModuleSizes]) -> tuple[list[ModuleSizes], list[ModuleSizes]]:
    """The modules that grew most, and those that shrank most, in bytes."""
    ranked = sorted(modules, key=lambda module: module.growth)
    grew = [module for module in ranked[::-1][:_LISTED_MODULES] if module.growth > 0]
    return grew, [module for module in ranked[:_LISTED_MODULES] if module.growth < 0]


def by_name(problems: Sequence[Problem]) -> list[Problem]:
    """An order that doesn't depend on timing."""
    return sorted(problems, key=lambda problem: problem.subject)
