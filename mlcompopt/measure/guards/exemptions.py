"""Which functions and files the user's patterns exempt, and where the code of a function has
gone.
"""

import fnmatch
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from mlcompopt.base.errors import UserError
from mlcompopt.measure.guards.code import Code
from mlcompopt.measure.trial import Build
from mlcompopt.toolchains.configuration import source_of, stem
from mlcompopt.toolchains.symbols import demangle, short_name


def exempt_files(
    functions: Sequence[str], files: Sequence[str], builds: Sequence[Build]
) -> tuple[str, ...]:
    """The modules that match.

    A pattern that matches nothing is refused, lest the user rely on it.
    """
    modules = sorted({name for build in builds for name in build.objects})
    known = sorted({name for build in builds for name in _all_functions(build)})
    for flag, patterns, names, matches, what in (
        ("--exempt_functions", functions, known, _is_function, "function"),
        ("--exempt_files", files, modules, _is_source, "source"),
    ):
        for pattern in patterns:
            if not any(matches(pattern, name) for name in names):
                raise UserError(
                    f"{flag}={pattern} matches no {what} of the program. Write a name such as "
                    f"{short_name(names[0])}, with * for any text."
                )
    return tuple(name for name in modules if any(_is_source(each, name) for each in files))


def exempt_functions(patterns: Sequence[str], files: Collection[str], build: Build) -> set[str]:
    known = _all_functions(build) if patterns else ()
    names = {name for name in known if any(_is_function(each, name) for each in patterns)}
    for survey in (each.survey for name, each in build.objects.items() if name in files):
        # A header's functions may be in other modules too.
        own = {*survey.callees, *survey.functions, *survey.defined}
        names |= {
            n
            for n in own
            if not (n in build.survey.functions and build.survey.functions[n].mergeable)
        }
    return {*map(stem, names)}


def with_hosts(names: Iterable[str], build: Build, code: Code) -> set[str]:
    """These functions, and all that may hold their code.

    GCC doesn't say what it has inlined. Each caller that can see one of these counts, and so does
    the caller of a host, unless it still has all its calls.
    """
    found, hosts = {*names}, defaultdict[str, set[str]](set)
    has_lto = bool(build.policy and build.policy.config.has_lto)
    surveys = [build.survey, *(each.survey for each in build.objects.values())]
    for survey in () if any(each.callees for each in surveys) else surveys:
        for caller, callee in survey.inlined:
            hosts[stem(callee)].add(stem(caller))
    calls: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for source in (each.callees for each in surveys):
        for caller, told in source.items():
            for callee in told.calls.keys() if has_lto else told.calls.keys() & source.keys():
                calls[callee][caller] = told.calls[callee]
    pending, given = [*found], {*found}
    for name in pending:
        for caller, count in calls[name].items():
            uses = sum(name in each.targets for each in code.instructions(caller))
            hosts[name] |= {caller} if name in given or uses < count else set()
        pending += hosts[name] - found
        found |= hosts[name]
    return found


def _all_functions(build: Build) -> set[str]:
    surveys = [build.survey, *(each.survey for each in build.objects.values())]
    names = {name for survey in surveys for call in survey.inlined for name in call}
    return names.union(build.weights, *(survey.callees for survey in surveys))


def _is_function(pattern: str, name: str) -> bool:
    spellings = [name, name.partition(".")[0], demangle(name), short_name(name)]
    return any(fnmatch.fnmatchcase(each, pattern) for each in spellings)


def _is_source(pattern: str, module: str) -> bool:
    """A module's name has lost the folders that all sources share."""
    name, parts = source_of(module), pattern.split("/")
    forms = ["/".join(parts[start:]) for start in range(max(len(parts) - 1, 1))]
    if "/" not in name and "*" not in parts[-1]:
        forms.append(parts[-1])
    spellings = name, name.rpartition("/")[2]
    return any(fnmatch.fnmatchcase(each, form) for each in spellings for form in forms)
