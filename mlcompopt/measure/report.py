"""What validation found out about one policy."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from mlcompopt.toolchains.tuning import Kind

FORMAT_VERSION = 1

_RESAMPLES = 1000
_LISTED_MODULES = 10
_LISTED_PROBLEMS = 20
_LATER_KEYS = ("programs", "unmodelled", "fitted")  # The first logs lack them.


def reduction(before: int, after: int) -> float:
    """The fraction of bytes saved: 0.05 is 5% smaller."""
    return (before - after) / before if before else 0.0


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
        return cls(**{item.name: stored[item.name] for item in dataclasses.fields(cls)})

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


@dataclass(frozen=True, slots=True)
class ModuleSizes:
    """The object size of one module."""

    corpus: str
    module: str
    default_size: int
    policy_size: int

    @property
    def growth(self) -> int:
        return self.policy_size - self.default_size

    @property
    def reduction(self) -> float:
        return reduction(self.default_size, self.policy_size)


@dataclass(frozen=True)
class Problem:
    """A compile that failed, or a corpus's link, for which `module` is None."""

    corpus: str
    module: str | None
    error: str

    @classmethod
    def of(cls, corpus: str, module: str | None, error: BaseException) -> Self:
        return cls(corpus, module, (str(error).strip() or type(error).__name__)[:400])

    @property
    def subject(self) -> str:
        return f"{self.corpus}/{self.module}" if self.module else f"the link of {self.corpus}"


@dataclass(frozen=True)
class FunctionChange:
    """A function's bytes of code or of stack, without the policy and with it, by its C++ name."""

    name: str
    before: int
    after: int
    inlined: Sequence[str]
    """The largest of the functions that only the policy has inlined into it."""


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

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        lists = {key: [FunctionChange(**f) for f in stored[key]] for key in ("functions", "frames")}
        return cls(**{**stored, **lists, "kind": Kind(stored["kind"])})


@dataclass(frozen=True)
class Report:
    """One policy against plain clang. The fields are described in docs/validation.md."""

    step: int
    corpora: Mapping[str, Sizes]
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
        grows = self.fitted and any(each.linked_reduction < 0 for each in self.corpora.values())
        return not (self.failed or grows) and (other is None or self._merit > other._merit)

    @property
    def _merit(self) -> float:
        """The reduction of the total, less the growth of the corpus that grew most."""
        return self.linked_reduction + min(0, *(s.linked_reduction for s in self.corpora.values()))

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
        return {"version": FORMAT_VERSION, "step": self.step, **self.sizes.to_json(), **own}

    @classmethod
    def from_json(cls, line: Mapping[str, Any]) -> Self:
        """Raises `LookupError`, `TypeError` or `ValueError` if `line` is no report."""
        names = [item.name for item in dataclasses.fields(cls) if item.name != "by_module"]
        values = {name: line[name] for name in names if name in line or name not in _LATER_KEYS}
        corpora = dict(line["corpora"])
        if not corpora:
            raise ValueError("it has no corpora")
        values["corpora"] = {name: Sizes.from_json(sizes) for name, sizes in corpora.items()}
        values["reduction_interval"] = tuple(line["reduction_interval"])
        for name in ("grew_most", "shrank_most"):
            values[name] = [ModuleSizes(**entry) for entry in line[name]]
        for name in ("failures", "left_out_modules"):
            values[name] = [Problem(**entry) for entry in line[name]]
        programs = dict(line.get("programs", {}))
        values["programs"] = {name: ProgramReport.from_json(p) for name, p in programs.items()}
        return cls(**values)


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
