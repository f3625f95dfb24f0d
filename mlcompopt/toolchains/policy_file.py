"""policy.json: its model and its parser. The launcher reads it on each compile, without numpy."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec

from mlcompopt.base import records
from mlcompopt.base.errors import UserError
from mlcompopt.base.files import MAX_RECORD_BYTES, read_json
from mlcompopt.toolchains.extra_flags import ExtraFlags
from mlcompopt.toolchains.tuning import ForGcc, Kind, Tuning, named

FILE_NAME = "policy.json"
FORMAT_VERSION = 3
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


class StoredGcc(msgspec.Struct):
    target: _Name
    sources: dict[_Name, tuple[_Identifier, ...]]

    @classmethod
    def of(cls, tuning: Tuning, gcc: ForGcc) -> Self:
        """Only the sources with choices, and those that would else be taken for a named one."""
        chosen = {*tuning.answers}
        chosen.update(() if tuning.has_lto else (s.split(".")[0] for s in tuning.function_options))
        answered = {name: (*filter(chosen.__contains__, s),) for name, s in gcc.sources.items()}
        special = {*tuning.file_options, *tuning.exempt_files, *filter(answered.get, answered)}
        kept = (
            name for name in sorted(answered) if named(name, special - {name}) or answered[name]
        )
        return cls(gcc.target, {name: answered[name] for name in kept})


class _StoredFlags(msgspec.Struct, omit_defaults=True, frozen=True):
    compile: tuple[_Option, ...] = ()
    cxx: tuple[_Option, ...] = ()
    link: tuple[_Option, ...] = ()
    without: tuple[_Option, ...] = ()


class StoredTuning(msgspec.Struct, omit_defaults=True):
    """A `Tuning` as files spell it. A table that was emptied by hand may have become `[]`."""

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
    def of(cls, tuning: Tuning) -> Self:
        answers = {name: "inline" if yes else "call" for name, yes in tuning.answers.items()}
        values = tuning._replace(answers=answers)._asdict()  # type: ignore[arg-type]
        tables = ("file_options", "levels", "answers")
        values.update({key: dict(sorted(values[key].items())) for key in tables})
        values.update({key: dict(sorted(values[key].items())) or () for key in _OF_VERSION_3[1:]})
        del values["gcc"], values["extra"]
        return cls(**values, extra_flags=_StoredFlags(*tuning.extra) if tuning.extra else None)

    def tuning(self) -> Tuning:
        values = msgspec.structs.asdict(self)
        values |= {key: dict(values[key]) for key in ("file_options", "levels", *_OF_VERSION_3[1:])}
        extra = ExtraFlags(*msgspec.structs.astuple(values.pop("extra_flags") or _StoredFlags()))
        return Tuning(**values)._replace(
            extra=extra,
            answers={name: word == "inline" for name, word in dict(self.answers).items()},
        )


class _GccPart(msgspec.Struct):
    gcc: StoredGcc | None = None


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


def read_policy(file: Path) -> tuple[StoredNetwork, Tuning]:
    return parse_policy(read_json(file, MAX_RECORD_BYTES), file)


def parse_policy(stored: Mapping[str, Any], file: Path) -> tuple[StoredNetwork, Tuning]:
    """Raises a `UserError` that names the key at fault, and what was expected there."""
    tuning = Tuning()
    if (version := records.version_of(stored, FORMAT_VERSION, file, _ADVICE)) > 1:
        tuning = records.parse(StoredTuning, stored, file, _ADVICE).tuning()
    if version > 2 and (gcc := records.parse(_GccPart, stored, file, _ADVICE).gcc):
        tuning = tuning._replace(gcc=ForGcc(gcc.target, gcc.sources))
    network = records.parse(StoredNetwork, stored, file, _ADVICE)
    if (network.features or network.layers or not tuning.build) and (fault := _flaw(network)):
        raise UserError(f"{file}: {fault}. {_ADVICE}")
    network.compiler = str(network.compiler)
    return network, tuning


def format_policy(network: StoredNetwork, tuning: Tuning) -> bytes:
    """The file's content, with a line for each option and each answer.

    Logs know a policy by the digest of these very bytes.
    """
    stored = msgspec.to_builtins(network)
    if not network.cautious:
        del stored["cautious"]
    bulk = json.dumps({key: stored.pop(key) for key in ("features", "layers")})
    if not tuning.build:
        return f"{json.dumps({'version': 1, **stored})[:-1]}, {bulk[1:]}\n".encode()
    own = msgspec.to_builtins(StoredTuning.of(tuning))
    is_new = tuning.gcc or network.cautious or not own.keys().isdisjoint(_OF_VERSION_3)
    tables = "".join(
        f' "{key}": {{\n'
        + ",\n".join(f"  {json.dumps({s: row})[1:-1]}" for s, row in rows)
        + "\n },\n"
        for key in _OF_VERSION_3[1:]
        if (rows := own.pop(key, {}).items())
    )
    stored = {"version": 3 if is_new else 2, **stored, **own}
    if tuning.gcc:
        stored["gcc"] = msgspec.structs.asdict(StoredGcc.of(tuning, tuning.gcc))
    return f"{json.dumps(stored, indent=1)[:-2]},\n{tables} {bulk[1:-1]}\n}}\n".encode()


def _flaw(network: StoredNetwork) -> str | None:
    """What keeps these features and layers from being a network, if anything does."""
    width = len(network.features)
    if not 0 < len(set(network.features)) == width:
        return '"features" are missing or repeated: expected each of the inputs once'
    for number, layer in enumerate(network.layers):
        key = f'"layers[{number}]"'
        if len(layer.weights) != width or {*map(len, layer.weights)} - {len(layer.biases)}:
            return f"{key} doesn't fit: expected {width} rows of {len(layer.biases)} weights"
        if not all(all(map(math.isfinite, row)) for row in (*layer.weights, layer.biases)):
            return f"{key} has weights that are not finite: expected numbers"
        width = len(layer.biases)
    return None if network.layers and width == 1 else '"layers": expected one output at the end'
