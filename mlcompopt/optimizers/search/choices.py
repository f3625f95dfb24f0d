"""A policy as a set of independent choices, which the search can add, drop and bisect."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from mlcompopt.toolchains.configuration import Configuration, Kind
from mlcompopt.toolchains.policy import Policy

Key = tuple[str, ...]
"""A choice's sort and its subject. The sorts, with their values:

    ("option", name)        the option
    ("prelink", name)       the option, for the compiles of an LTO build
    ("file", module, name)  the option for that file, or "" for none of that name
    ("exempt", module)      any text, for a file that gets no choice at all
    ("pipeline",)           the passes of an LTO link
    ("pass", passes)        the same text, for passes that follow those, in the order of choosing
    ("function", symbol, name)  an option for that function
    ("eviction", symbol)    that advisor's weights, for a function or with "" for all others
    ("priority", symbol)    likewise
    ("answer", symbol)      whether to inline
    ("level", symbol)       "Os" or "Oz"
    ("network",)            a policy, of which only the network counts
    ("outlining",)          all that the outliner is to do
"""
Choices = Mapping[Key, Any]
Change = Mapping[Key, Any]
"""Like `Choices`. None takes a choice back."""

PIPELINE, NETWORK, OUTLINING = ("pipeline",), ("network",), ("outlining",)
ADVISORS, EXEMPT = ("eviction", "priority"), "exempt"
FOR_FUNCTIONS = ("answer", "level", "function", *ADVISORS)
_WITH_PASSES = re.compile(r"(\w+<O.>(?:,\w+<O.>)*+),(.+)")
_REPEATABLE = ("-opt-disable",)
_FORCE = "forceattrs,"
_LLDS_OWN = {"thin": "thinlto<O2>", "full": "lto<O2>"}


def name_of(option: str) -> str:
    """What the values of one option have in common."""
    if option.startswith("--param="):
        return option.rpartition("=")[0]
    return option if option.startswith(_REPEATABLE) else option.partition("=")[0]


def changed(choices: Choices, change: Change) -> dict[Key, Any]:
    """The choices stay in the order that they were made in."""
    kept = {key: value for key, value in choices.items() if key not in change}
    return kept | {key: value for key, value in change.items() if value is not None}


def difference(before: Choices, after: Choices) -> dict[Key, Any]:
    gone = dict.fromkeys(key for key in before if key not in after)
    return gone | {key: value for key, value in after.items() if before.get(key) != value}


def policy_of(choices: Choices, empty: Policy, step: int = 0) -> Policy:
    """`empty` gives the compiler, the kind of build, and the programs and sources that it is
    for.
    """
    kind = empty.config.build or Kind.NO_LTO
    options = _of_sort(choices, "option")
    files: dict[str, dict[str, str]] = {}
    functions: dict[str, dict[str, str]] = {}
    for key, value in choices.items():
        if key[0] == "file":
            files.setdefault(key[1], dict(options))[key[2]] = value
        elif key[0] == "function":
            functions.setdefault(key[1], {})[key[2]] = value
    own = {file: _listed(each) for file, each in files.items()}
    answers, network = _of_sort(choices, "answer"), choices.get(NETWORK)
    pipeline = choices.get(PIPELINE) or (kind.network_pipeline if network else "")
    levels = _of_sort(choices, "level")
    if (passes := _of_sort(choices, "pass")) and kind.has_lto:
        pipeline = ",".join([pipeline or _LLDS_OWN[kind], *passes])
    if (
        (answers or levels or functions)
        and kind.has_lto
        and not empty.config.gcc
        and not pipeline.startswith("default<")
    ):
        pipeline = _FORCE + (pipeline or _LLDS_OWN[kind])
    config = empty.config._replace(
        options=_listed(options),
        answers=answers,
        levels=levels,
        pipeline=pipeline,
        prelink_options=_listed(_of_sort(choices, "prelink")),
        file_options={file: each for file, each in own.items() if each != _listed(options)},
        exempt_files=tuple(sorted({*empty.config.exempt_files, *_of_sort(choices, EXEMPT)})),
        function_options={symbol: _listed(each) for symbol, each in functions.items()},
        eviction=_of_sort(choices, "eviction"),
        priority=_of_sort(choices, "priority"),
        outlining=choices.get(OUTLINING),
    )
    return dataclasses.replace(network or empty, compiler=empty.compiler, step=step, config=config)


def choices_of(policy: Policy) -> dict[Key, Any]:
    config = policy.config
    choices: dict[Key, Any] = {}
    pipeline, rest = config.pipeline.removeprefix(_FORCE), ""
    if parts := _WITH_PASSES.fullmatch(pipeline):
        pipeline, rest = parts.groups()
    if pipeline not in ("", *_LLDS_OWN.values()):
        choices[PIPELINE] = pipeline
    if rest:
        choices["pass", rest] = rest
    options = {name_of(option): option for option in config.options}
    choices |= {("option", name): option for name, option in options.items()}
    choices |= {("prelink", name_of(option)): option for option in config.prelink_options}
    for file, listed in config.file_options.items():
        own = dict.fromkeys(options, "") | {name_of(option): option for option in listed}
        choices |= {("file", file, n): v for n, v in own.items() if options.get(n) != v}
    choices |= {(EXEMPT, file): EXEMPT for file in config.exempt_files}
    choices |= {("level", symbol): level for symbol, level in config.levels.items()}
    for symbol, own_options in config.function_options.items():
        choices |= {("function", symbol, name_of(option)): option for option in own_options}
    for advisor in ADVISORS:
        choices |= {(advisor, symbol): each for symbol, each in getattr(config, advisor).items()}
    if config.outlining:
        choices[OUTLINING] = config.outlining
    if policy.layers:
        choices[NETWORK] = dataclasses.replace(policy, config=Configuration())
    return choices | {("answer", symbol): answer for symbol, answer in config.answers.items()}


def describe(key: Key, value: Any) -> str:
    """One change, for a message."""
    match key:
        case ("answer", symbol):
            verb = {True: "inlining", False: "not inlining", None: "having no answer for"}[value]
            return f"{verb} {symbol}"
        case ("level", symbol):
            return f"{f'-{value}' if value else 'the usual level'} for {symbol}"
        case ("eviction" | "priority" as advisor, symbol):
            return f"{'weights' if value else 'no weights'} of {advisor} for {symbol or 'all'}"
        case ("exempt", file):
            return f"{'leaving' if value else 'not leaving'} {file} as it is"
        case ("network",):
            return "the network" if value else "having no network"
        case ("outlining",):
            return "outlining" if value else "going without outlining"
        case ("pipeline",):
            return f"the passes {value or 'of lld'}"
        case ("function", symbol, name) if value and name.startswith(("rtl-", "tree-")):
            return f"{name} left out of {symbol}"
    where = " in compiles" if key[0] == "prelink" else f" for {key[1]}" if key[2:] else ""
    return (value or f"going without {key[-1]}") + where


def _of_sort(choices: Choices, sort: str) -> dict[str, Any]:
    return {key[1]: value for key, value in choices.items() if key[0] == sort}


def _listed(options: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(sorted(filter(None, options.values())))
