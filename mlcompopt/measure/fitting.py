"""Ties a policy to the sources of a corpus, and records what it was verified on."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from mlcompopt.corpus import Corpus, Module
from mlcompopt.corpus.library import with_library
from mlcompopt.measure.trial import Build
from mlcompopt.toolchains.configuration import (
    Configuration,
    Unit,
    Verification,
    VerifiedProgram,
    source_of,
    stem,
)
from mlcompopt.toolchains.elf import program_digest
from mlcompopt.toolchains.gcc.callees import source_name
from mlcompopt.toolchains.llvm import bitcode
from mlcompopt.toolchains.policy import Policy
from mlcompopt.toolchains.survey import Survey

Units = Mapping[str, Unit]


def units_of(corpus: Corpus, start: Build | None, has_lto: bool) -> Units:
    """`start` is the corpus's build without choices. Without one, only bitcode tells anything."""
    in_program = {source_name(symbol) for symbol in start.weights} if start else set()
    units = {}
    for module in _modules(corpus, start.policy.config if start and start.policy else None):
        known, step = start.objects.get(module.name) if start else None, module.recorded
        survey = known.survey if known else Survey.merged([])
        present = in_program if has_lto else {*map(source_name, survey.functions)}
        calls = (name for name, each in survey.callees.items() if each.is_inlinable)
        units[module.name] = Unit(
            step.object if step else "",
            survey.digest or (step.fingerprint if step else ""),
            survey.is_quiet,
            tuple(sorted(_functions_of(module, survey))),
            tuple(sorted(filter(present.__contains__, calls))),
        )
    return units


def rebased(config: Configuration, corpus: Corpus, units: Units) -> Configuration:
    """The same choices, under the corpus's names for its sources. Those that match none are gone.

    A source that has changed, or is new, gets its entry from `units`.
    """
    names = names_in(config, corpus)
    own = {}
    for module in _modules(corpus, config):
        old, new = config.units.get(names[module.name]), units.get(module.name)
        if new and not (config.is_fitted and module.is_shared):
            is_same = old is not None and config.is_fitted and old.digest == new.digest
            own[module.name] = old._replace(object=new.object) if old and is_same else new
    return _with_units(config, own)._replace(
        file_options={
            n: config.file_options[o]
            for n, o in names.items()
            if o in config.file_options and n in own
        },
        exempt_files=tuple(n for n, o in names.items() if o in config.exempt_files and n in own),
    )


def is_based_on(config: Configuration, corpus: Corpus, units: Units) -> bool:
    """Whether `rebased` would change nothing that the corpus can feel."""
    return config.is_fitted and all(
        module.is_shared
        or (module.name in config.units and config.units[module.name][:2] == units[module.name][:2])
        for module in corpus.modules
    )


def dead_entries(config: Configuration, corpora: Sequence[tuple[Corpus, Units]]) -> list[str]:
    """The sources and functions with a choice of their own that none of these programs has."""
    if {*config.verification.programs} - {c.program.name for c, _ in corpora if c.program}:
        return []  # They may be in the policy's other programs.
    files = {name for corpus, _ in corpora for name in names_in(config, corpus).values()}
    functions = {f for _, units in corpora for unit in units.values() for f in unit.functions}
    symbols = (s for s in config.symbols if functions.isdisjoint((s, stem(s))))
    return [*sorted({*config.file_options, *config.exempt_files} - files), *sorted(symbols)]


def changed_units(config: Configuration, corpus: Corpus, units: Units) -> list[str]:
    """The modules that aren't what a fitted policy was verified on."""
    names = names_in(config, corpus) if config.is_fitted else {}
    digests = {name: config.units[old].digest if old else None for name, old in names.items()}
    shared = {m.name for m in corpus.modules if m.is_shared}
    own = (name for name in digests if name in units and name not in shared)
    return [name for name in own if digests[name] != units[name].digest]


def fitted_to(
    empty: Policy, corpora: Sequence[tuple[Corpus, Units]], verification: Verification
) -> Policy:
    """The policy without choices that reaches these programs, and nothing else."""
    merged: dict[str, Unit] = {}
    for corpus, units in corpora:
        for module in _modules(corpus, empty.config):
            unit = units[module.name]
            if other := merged.get(module.name):
                unit = unit._replace(calls=tuple(sorted({*unit.calls, *other.calls})))
            if not module.is_shared:
                merged[module.name] = unit
    graphs = [corpus.program for corpus, _ in corpora if corpus.program]
    programs = {graph.name: VerifiedProgram((*graph.links,)) for graph in graphs}
    own = verification._replace(programs=programs)
    return replace(empty, config=empty.config._replace(units=merged, verification=own))


def portable(words: Iterable[str]) -> str:
    """A command for people to read, without the folders of the machine that it ran on."""
    return shlex.join(re.sub(r"(?<![\w.-])/[^\s=:,]*/", "", word) for word in words)


def with_results(policy: Policy, baselines: Iterable[Build], builds: Iterable[Build]) -> Policy:
    """Adds each program's digest and sizes. The builds come in the order of the programs."""
    config, programs = policy.config, {}
    rows = zip(config.verification.programs.items(), baselines, builds, strict=False)
    for (name, known), baseline, build in rows:
        assert build.program is not None
        content = program_digest(build.program.binary.path.read_bytes())
        programs[name] = VerifiedProgram(known.links, content, baseline.size, build.size)
    verification = config.verification._replace(programs=programs)
    return replace(
        policy, config=_with_units(config, config.units)._replace(verification=verification)
    )


def _with_units(config: Configuration, units: Mapping[str, Unit]) -> Configuration:
    functions = {function for unit in units.values() for function in unit.functions}
    kept = {symbol for symbol in config.symbols if not functions.isdisjoint((symbol, stem(symbol)))}
    return config.for_symbols(kept)._replace(units=units)


def names_in(config: Configuration, corpus: Corpus) -> dict[str, str]:
    """What the policy calls each module, or the empty string."""
    by_file: dict[str, dict[str, Unit]] = {}
    for name, unit in config.units.items():
        by_file.setdefault(os.path.basename(source_of(name)), {})[name] = unit
    names = {}
    for module in _modules(corpus, config):
        near = config._replace(units=by_file.get(os.path.basename(module.source), {}))
        output = module.recorded.named_output if module.recorded else ""
        known = module.name if module.name in config.units and not output else ""
        names[module.name] = near.name_of(module.source, output) or known
    return names


def _modules(corpus: Corpus, config: Configuration | None) -> Sequence[Module]:
    """With the members of the C library, if the policy rebuilds those."""
    return with_library(corpus, config.extra.library if config else ()).modules


def _functions_of(module: Module, survey: Survey) -> set[str]:
    """Those for which a choice can make a difference to this compile."""
    names = {*survey.callees, *survey.defined, *map(stem, survey.functions)}
    names.update(name for call in (*survey.inlined, *survey.refused) for name in call)
    if path := module.bitcode:
        names.update(
            s.name for s in bitcode.symbols(path.read_bytes()) if s.is_function and s.is_defined
        )
    return names
