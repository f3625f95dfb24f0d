"""The guard for functions and files whose code the user wants left as it is."""

import fnmatch
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from mlcompopt.base.errors import UserError
from mlcompopt.corpus import Corpus
from mlcompopt.measure.evaluators import Measure
from mlcompopt.measure.objective import Violation
from mlcompopt.measure.trial import Build, Object, Trial
from mlcompopt.toolchains.extra_flags import ExtraFlags
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.symbols import demangle, short_name
from mlcompopt.toolchains.tuning import Kind, Tuning


@dataclass(frozen=True)
class Exemptions:
    files: tuple[str, ...]
    functions: frozenset[str]
    """Those of the baseline that are exempt, or that hold an exempt one's code."""

    @classmethod
    def matching(
        cls,
        functions: Sequence[str],
        files: Sequence[str],
        corpus: Corpus,
        baseline: Build,
        measure: Measure,
    ) -> Self:
        """Takes the user's patterns."""
        surveys = [baseline.survey, *(each.survey for each in baseline.objects.values())]
        inlined = {call for survey in surveys for call in survey.inlined}
        known = sorted({*baseline.weights, *(callee for _, callee in inlined)})
        names = set(_matching(functions, known, _is_function, "--exempt_functions", "function"))
        sources = _matching(files, list(baseline.objects), _is_source, "--exempt_files", "source")
        for each in _objects_of(sources, corpus, baseline, measure):
            # A header's functions may be in other modules too.
            names |= {name for name, f in each.survey.functions.items() if not f.mergeable}
        while hosts := {caller for caller, callee in inlined if callee in names} - names:
            names |= hosts
        return cls(tuple(sources), frozenset(names & baseline.weights.keys()))

    def violations(self, baseline: Build, candidate: Build) -> Iterator[Violation]:
        for name in sorted(self.functions):
            old, new = baseline.survey.functions[name], candidate.survey.functions.get(name)
            if new is None or (old.length, old.checksum) != (new.length, new.checksum):
                message = f"it changes {demangle(name)}, which is exempt"
                yield Violation("the exemptions", message, frozenset([name]))


def _objects_of(
    sources: Sequence[str], corpus: Corpus, baseline: Build, measure: Measure
) -> Iterable[Object]:
    """Objects that show which functions these sources define."""
    if corpus.watched:
        if corpus.kind.has_lto and sources and not corpus.watched.callees:
            raise UserError(
                "With clang's LTO, a watched build doesn't show which functions a source has. "
                "Name them with --exempt_functions, or give --compile_commands."
            )
        return [baseline.objects[source] for source in sources]
    modules = [module for module in corpus.modules if module.name in sources]
    flags = ExtraFlags(("-fno-lto",) * corpus.kind.has_lto)
    native = Policy((), (), tuning=Tuning(Kind.NO_LTO, extra=flags))
    (own,) = measure([Trial(corpus.path, native, modules=modules, linked=False)])
    if own.build is None:
        raise UserError(f"{own.failures[0].subject} can't be exempt: {own.failures[0].error}")
    return own.build.objects.values()


def _matching(
    patterns: Iterable[str],
    names: Sequence[str],
    matches: Callable[[str, str], bool],
    flag: str,
    what: str,
) -> list[str]:
    """A pattern that matches nothing is refused, since the user would think something exempt."""
    found: set[str] = set()
    for pattern in patterns:
        if not (own := {name for name in names if matches(pattern, name)}):
            raise UserError(
                f"{flag}={pattern} matches no {what} of the program. Write a name such as "
                f"{short_name(names[0])}, with * for any text."
            )
        found |= own
    return sorted(found)


def _is_function(pattern: str, name: str) -> bool:
    spellings = [name, name.partition(".")[0], demangle(name), short_name(name)]
    return any(fnmatch.fnmatchcase(each, pattern) for each in spellings)


def _is_source(pattern: str, name: str) -> bool:
    """A module's name has lost the folders that all sources share."""
    parts = pattern.split("/")
    forms = ["/".join(parts[start:]) for start in range(max(len(parts) - 1, 1))]
    forms += [parts[-1]] * ("/" not in name and "*" not in parts[-1])
    spellings = name, name.rpartition("/")[2]
    return any(fnmatch.fnmatchcase(each, form) for each in spellings for form in forms)
