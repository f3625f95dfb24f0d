"""Puts a search together: its levers, its width and its starts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from mlcompopt.corpus import Corpus
from mlcompopt.optimizers.search.choices import Choices, choices_of
from mlcompopt.optimizers.search.function_options import FunctionOptionLever
from mlcompopt.optimizers.search.functions import AnswerLever, LevelLever
from mlcompopt.optimizers.search.lever import Lever, SearchProblem
from mlcompopt.optimizers.search.moves import moves_of
from mlcompopt.optimizers.search.optimizer import LocalSearch
from mlcompopt.optimizers.search.options import OptionLever
from mlcompopt.optimizers.search.outlining import OutliningLever
from mlcompopt.optimizers.search.registers import RegisterLever
from mlcompopt.optimizers.search.settings import Search
from mlcompopt.toolchains import faults
from mlcompopt.toolchains.protocols import Toolchain

_USERS_OWN_PERCENT = 1.0


@dataclass(frozen=True)
class SearchPlan:
    corpora: Sequence[Corpus]
    toolchain: Toolchain
    settings: Search
    seed: int
    starts_from_builtin: bool = True
    is_experimental: bool = False
    may_advise: bool = True
    """Whether the register allocator may get advisors, which a build needs the launcher for."""

    def search(
        self, problem: SearchProblem, workers: int, starts: Sequence[Choices]
    ) -> LocalSearch:
        levers, first = self._levers(problem), self.corpora[0]
        # An LTO link keeps one worker busy, and a build without LTO one for every few modules.
        busy = len(self.corpora) if problem.kind.has_lto else max(len(problem.pace.costs) / 4, 1)
        width = 1 if first.program and first.program.obstacle else int(-(-workers // busy))
        shipped = None
        if self.starts_from_builtin and "options" in levers and not problem.objective.is_for_speed:
            # Its network would slow every trial.
            shipped = choices_of(
                self.toolchain.builtin(problem.kind, first.triple).without_network()
            )
        return LocalSearch(problem, levers, width, starts, shipped)

    def _levers(self, problem: SearchProblem) -> dict[str, Lever]:
        """A policy for any source can only have options."""
        is_fitted, is_for_speed = problem.empty.config.is_fitted, problem.objective.is_for_speed
        wanted = {name for name in self.settings.levers if is_fitted or name == "options"}
        catalogue = self.toolchain.catalogue(problem.kind, self.corpora[0].triple, is_for_speed)
        levers: dict[str, Lever] = {}
        if "options" in wanted:
            more = dict(catalogue.experimental if self.is_experimental else {})
            more |= dict.fromkeys(self.settings.options, _USERS_OWN_PERCENT)
            per_file = "files" in wanted and (
                catalogue.per_file_under_lto or not problem.kind.has_lto
            )
            levers["options"] = OptionLever(problem, moves_of(catalogue, more), per_file, self.seed)
        if "answers" in wanted:
            levers["answers"] = AnswerLever(problem)
        if "functions" in wanted:
            levers["functions"] = FunctionOptionLever(
                problem, catalogue.function_options, self.seed
            )
        if "outlining" in wanted and catalogue.for_outlining is not None and not is_for_speed:
            about = catalogue.for_outlining, catalogue.reserved_registers
            levers["outlining"] = OutliningLever(problem, *about)
        if problem.empty.config.gcc:
            return levers
        if "registers" in wanted and self.may_advise:
            levers["registers"] = RegisterLever(problem, self.seed)
        if "levels" in wanted and not is_for_speed:
            modules = [module for corpus in self.corpora for module in corpus.modules]
            levels = faults.retry(lambda: Counter(module.level() for module in modules))
            levers["levels"] = LevelLever(problem, levels.most_common(1)[0][0])
        return levers


def costs_of(corpora: Sequence[Corpus]) -> dict[str, int]:
    """For each module, a guess at what its compile costs."""
    modules = (module for corpus in corpora for module in corpus.modules)
    return {module.name: max(faults.retry(module.byte_size), 1) for module in modules}
