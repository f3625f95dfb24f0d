"""policy.json: its model and its parser. The launcher reads it on each compile, without numpy."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec

from mlcompopt.base import records
from mlcompopt.base.errors import UserError
from mlcompopt.base.files import MAX_RECORD_BYTES, read_json
from mlcompopt.toolchains.configuration import (
    Configuration,
    ForGcc,
    Kind,
    Outlining,
    Unit,
    Verification,
    VerifiedProgram,
    named,
    source_of,
    stem,
)
from mlcompopt.toolchains.extra_flags import ExtraFlags, RebuiltMember
from mlcompopt.toolchains.llvm import embeddings
from mlcompopt.toolchains.scripts import NetworkUse

FILE_NAME = "policy.json"
FORMAT_VERSION = 4
"""Version 1 has a network and nothing else. A policy has the lowest version that can hold it."""

_ADVICE = "Mend that, or copy the policy again from its run."
_Name = Annotated[str, msgspec.Meta(pattern=r"^[^\0]*$", description="a name")]
_Identifier = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z_]\w*\Z", description="a C name")]
_Option = Annotated[str, msgspec.Meta(pattern=r"^-[^\0]*$", description="an option, as in `-name`")]
_Attribute = Annotated[
    str, msgspec.Meta(pattern=r"^\w[\w-]*(=[\w.+-]+)?\Z", description="an attribute or a pass")
]
_Weight = Annotated[float, msgspec.Meta(ge=-1000, le=1000)]
_Eviction = Annotated[tuple[_Weight, ...], msgspec.Meta(min_length=13, max_length=13)]
_Priority = Annotated[tuple[_Weight, ...], msgspec.Meta(min_length=7, max_length=7)]
_OF_VERSION_3 = ("extra_flags", "function_options", "eviction", "priority")


class _StoredGcc(msgspec.Struct, omit_defaults=True):
    target: _Name
    sources: dict[_Name, tuple[_Identifier, ...]] | None = None
    """Version 3's form of `units`."""


class _StoredUnit(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    object: _Name = ""
    digest: _Name = ""
    is_quiet: bool = False
    functions: tuple[_Name, ...] = ()
    calls: tuple[_Identifier, ...] = ()


class _StoredProgram(msgspec.Struct, forbid_unknown_fields=True):
    links: Annotated[tuple[_Name, ...], msgspec.Meta(min_length=1)]
    digest: _Name = ""
    default_size: int = 0
    size: int = 0


class _StoredVerification(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    programs: dict[_Name, _StoredProgram] = {}
    build_command: str = ""
    exempt_functions: tuple[_Name, ...] = ()
    max_stack_growth: int | None = None


class _StoredOutlining(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    passes: tuple[_Identifier, ...] = ()
    knobs: dict[_Identifier, int] = {}
    kept: tuple[_Name, ...] = ()
    kept_starts: tuple[tuple[_Name, int], ...] = ()
    hot: tuple[_Name, ...] = ()
    discarded: tuple[_Name, ...] = ()
    shared: tuple[tuple[_Name, ...], ...] = ()
    reserved: tuple[_Identifier, ...] = ()

    @classmethod
    def of(cls, outlining: Outlining) -> Self:
        return cls(outlining.passes, dict(outlining.knobs), *outlining[2:])

    def outlining(self) -> Outlining:
        passes, knobs, *rest = msgspec.structs.astuple(self)
        return Outlining(passes, tuple(sorted(knobs.items())), *rest)


class _StoredFlags(msgspec.Struct, omit_defaults=True, frozen=True, forbid_unknown_fields=True):
    compile: tuple[_Option, ...] = ()
    cxx: tuple[_Option, ...] = ()
    link: tuple[_Option, ...] = ()
    without: tuple[_Option, ...] = ()


class _StoredMember(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    flags: tuple[_Option, ...]
    source: bytes
    state: Annotated[str, msgspec.Meta(pattern=r"^\w*\Z", description="a C name")] = ""


class StoredConfiguration(msgspec.Struct, omit_defaults=True):
    """A `Configuration` as files spell it.

    A table that was emptied by hand may have become `[]`.
    """

    build: Kind
    options: tuple[_Option, ...]
    pipeline: _Name
    prelink_options: tuple[_Option, ...]
    exempt_files: tuple[_Name, ...]
    file_options: dict[_Name, tuple[_Option, ...]] | tuple[()]
    levels: dict[_Name, Literal["Os", "Oz"]] | tuple[()]
    answers: dict[_Name, Literal["inline", "call"]] | tuple[()]
    extra_flags: _StoredFlags | None = None
    function_options: dict[_Name, tuple[_Attribute, ...]] | tuple[()] = ()
    eviction: dict[_Name, _Eviction] | tuple[()] = ()
    priority: dict[_Name, _Priority] | tuple[()] = ()

    @classmethod
    def of(cls, config: Configuration) -> Self:
        answers = {name: "inline" if yes else "call" for name, yes in config.answers.items()}
        values = config._replace(answers=answers)._asdict()  # type: ignore[arg-type]
        tables = ("file_options", "levels", "answers")
        values.update({key: dict(sorted(values[key].items())) for key in tables})
        values.update({key: dict(sorted(values[key].items())) or () for key in _OF_VERSION_3[1:]})
        values = {key: value for key, value in values.items() if key in cls.__struct_fields__}
        flags = config.extra[:-1]
        return cls(**values, extra_flags=_StoredFlags(*flags) if any(flags) else None)

    def config(self) -> Configuration:
        values = msgspec.structs.asdict(self)
        values |= {key: dict(values[key]) for key in ("file_options", "levels", *_OF_VERSION_3[1:])}
        extra = ExtraFlags(*msgspec.structs.astuple(values.pop("extra_flags") or _StoredFlags()))
        return Configuration(**values)._replace(
            extra=extra,
            answers={name: word == "inline" for name, word in dict(self.answers).items()},
        )


class _StoredScope(msgspec.Struct, omit_defaults=True):
    """Which compiler, programs and sources a `Configuration` is for, and what only GCC takes."""

    gcc: _StoredGcc | None = None
    verified: _StoredVerification | None = None
    units: dict[_Name, _StoredUnit] = {}
    outlining: _StoredOutlining | None = None
    library: dict[Annotated[str, msgspec.Meta(pattern=r"^\w+\Z")], _StoredMember] = {}

    @classmethod
    def of(cls, config: Configuration) -> Self:
        """A unit lists only those of its functions that have a choice."""
        chosen = {name for symbol in config.symbols for name in (symbol, stem(symbol))}
        units = {}
        for name, unit in sorted(config.units.items()):
            own = tuple(filter(chosen.__contains__, unit.functions))
            answers = config.answers.values() if config.has_lto else map(config.answers.get, own)
            unit = unit._replace(functions=own, calls=unit.calls if any(answers) else ())
            is_special = named(source_of(name), [*config.file_options, *config.exempt_files])
            if config.is_fitted or own or unit.calls or is_special:
                units[name] = _StoredUnit(*unit)
        programs, *rest = config.verification
        stored = {name: _StoredProgram(*each) for name, each in programs.items()}
        return cls(
            _StoredGcc(config.gcc.target) if config.gcc else None,
            _StoredVerification(stored, *rest) if programs else None,  # type: ignore[arg-type]
            units,
            _StoredOutlining.of(config.outlining) if config.outlining else None,
            {m.name: _StoredMember(m.flags, m.packed, m.state) for m in config.extra.library},
        )

    def added_to(self, config: Configuration) -> Configuration:
        fields = msgspec.structs.astuple
        units = {name: Unit(*fields(each)) for name, each in self.units.items()}
        if self.gcc:
            units |= {name: Unit(functions=own) for name, own in (self.gcc.sources or {}).items()}
        programs, *rest = fields(self.verified or _StoredVerification())
        programs = {name: VerifiedProgram(*fields(each)) for name, each in programs.items()}
        library = (RebuiltMember(n, m.flags, m.state, m.source) for n, m in self.library.items())
        return config._replace(
            extra=config.extra._replace(library=tuple(library)),
            gcc=ForGcc(self.gcc.target) if self.gcc else None,
            units=units,
            verification=Verification(programs, *rest),
            outlining=self.outlining.outlining() if self.outlining else None,
        )


class StoredLayer(msgspec.Struct):
    weights: list[list[float]]
    biases: list[float]


class StoredNetwork(msgspec.Struct):
    """The keys that all versions have. `Policy` says what they mean."""

    compiler: Any
    step: int
    features: tuple[str, ...]
    layers: list[StoredLayer]
    skips_c: bool = False
    cautious: bool = False
    vocabulary: embeddings.StoredVocabulary | None = None
    restrained: bool = False
    """These two need version 4."""

    def use(self) -> NetworkUse:
        return NetworkUse(self.cautious, embeddings.text_of(self.vocabulary), self.restrained)


def file_in(path: str | os.PathLike[str]) -> Path:
    """The policy's file, given that or its folder."""
    file = Path(path) / FILE_NAME if os.path.isdir(path) else Path(path)
    if not os.path.exists(file):
        raise UserError(
            f"There is no policy at {path}. Give a run's best_policy folder, or `builtin`."
        )
    return file


def read_policy(file: Path) -> tuple[StoredNetwork, Configuration]:
    return parse_policy(read_json(file, MAX_RECORD_BYTES), file)


def parse_policy(stored: Mapping[str, Any], file: Path) -> tuple[StoredNetwork, Configuration]:
    """Raises a `UserError` that names the key at fault, and what was expected there."""
    config = Configuration()
    if (version := records.version_of(stored, FORMAT_VERSION, file, _ADVICE)) > 1:
        config = records.parse(StoredConfiguration, stored, file, _ADVICE).config()
    if version > 2:
        config = records.parse(_StoredScope, stored, file, _ADVICE).added_to(config)
    network = records.parse(StoredNetwork, stored, file, _ADVICE)
    if fault := _stray_key(stored, version) or _stray_choice(config):
        raise UserError(f"{file}: {fault}. {_ADVICE}")
    if (network.features or network.layers or not config.build) and (fault := _flaw(network)):
        raise UserError(f"{file}: {fault}. {_ADVICE}")
    network.compiler = str(network.compiler)
    return network, config


def format_policy(network: StoredNetwork, config: Configuration) -> bytes:
    """The file's content, with a line for each option and each answer.

    Logs know a policy by the digest of these very bytes.
    """
    stored = msgspec.to_builtins(network)
    for key in ("cautious", "vocabulary", "restrained"):
        if not stored[key]:
            del stored[key]
    if is_fourth := network.vocabulary or network.restrained:
        config = config._replace(build=config.build or Kind.NO_LTO)
    bulky = [key for key in ("vocabulary", "features", "layers") if key in stored]
    bulk = json.dumps({key: stored.pop(key) for key in bulky})
    if not config.build:
        return f"{json.dumps({'version': 1, **stored})[:-1]}, {bulk[1:]}\n".encode()
    own = msgspec.to_builtins(StoredConfiguration.of(config))
    scope = msgspec.to_builtins(_StoredScope.of(config))
    is_third = scope or network.cautious or not own.keys().isdisjoint(_OF_VERSION_3)
    version = 4 if scope.keys() - {"gcc"} or is_fourth else 3 if is_third else 2
    if version == 3 and config.gcc:
        scope["gcc"]["sources"] = {}
    rows = {key: own.pop(key, {}) for key in _OF_VERSION_3[1:]}
    rows |= {key: scope.pop(key, {}) for key in ("units", "library")}
    tables = "".join(
        f' "{key}": {{\n'
        + ",\n".join(f"  {json.dumps({name: row})[1:-1]}" for name, row in table.items())
        + "\n },\n"
        for key, table in rows.items()
        if table
    )
    stored = {"version": version, **stored, **own, **scope}
    return f"{json.dumps(stored, indent=1)[:-2]},\n{tables} {bulk[1:-1]}\n}}\n".encode()


def _stray_key(stored: Mapping[str, Any], version: int) -> str | None:
    """A key that would be passed over, though whoever wrote it must have meant something by it."""
    models = (StoredNetwork, StoredConfiguration, _StoredScope)
    keys = [field for model in models for field in model.__struct_fields__]
    for key in stored.keys() - {"version", *keys[: None if version > 2 else 0]}:
        if key not in keys:
            import difflib

            near = difflib.get_close_matches(key[:80], keys, 1)
            return f'there is no key "{key[:80]}"' + "".join(f'; is it "{n}"?' for n in near)
        if key not in (f for model in models[:version] for f in model.__struct_fields__):
            return f'"{key}" has no effect in version {version}: set "version" to {FORMAT_VERSION}'
    return None


def _stray_choice(config: Configuration) -> str | None:
    """A choice that can reach no compile."""
    for file in (*config.exempt_files, *config.file_options):
        if file.startswith(("/", "./", "../")) or not {*"*?"}.isdisjoint(file):
            return f'"{file[:200]}" names no file: write the end of its path, as in drivers/uart.c'
        if config.is_fitted and file not in config.units:
            return f'"{file[:200]}" is none of the "units": write it as it is there'
    listed = {function for unit in config.units.values() for function in unit.functions}
    needed = config.symbols if config.is_fitted else config.answers if config.gcc else ()
    for symbol in sorted(needed):
        if listed.isdisjoint((symbol, stem(symbol))):
            return f'the choice for "{symbol[:200]}" needs it among the "functions" of its unit'
    return None


def _flaw(network: StoredNetwork) -> str | None:
    """What keeps these features and layers from being a network, if anything does."""
    width = len(network.features)
    if not 0 < len(set(network.features)) == width:
        return '"features" are missing or repeated: expected each of the inputs once'
    if network.vocabulary and len(network.vocabulary.lengths) > 1:
        return '"vocabulary": expected vectors of one length'
    elements = {*filter(embeddings.is_element, network.features)}
    if strays := elements - {*embeddings.features_under(embeddings.text_of(network.vocabulary))}:
        return f'"features" has "{min(strays)[:80]}": expected a "vocabulary" that gives it'
    for number, layer in enumerate(network.layers):
        key = f'"layers[{number}]"'
        if len(layer.weights) != width or {*map(len, layer.weights)} - {len(layer.biases)}:
            return f"{key} doesn't fit: expected {width} rows of {len(layer.biases)} weights"
        if not all(all(map(math.isfinite, row)) for row in (*layer.weights, layer.biases)):
            return f"{key} has weights that are not finite: expected numbers"
        width = len(layer.biases)
    return None if network.layers and width == 1 else '"layers": expected one output at the end'
