"""Runs the passes over one assembly file."""

from __future__ import annotations

from dataclasses import replace

from . import branches, tables
from .frames import describe_saves_at_once, find_frames
from .functions import merge_functions
from .instruction import NotUnderstoodError
from .layout import OutOfRangeError
from .liveness import find_leaf_loops, find_liveness, reserve_registers, rule_out_static_chains
from .model import Program
from .reader import read
from .sections import join_sections
from .sequences import outline_sequences
from .settings import Settings, base_name
from .strings import move_strings
from .thumb import Thumb
from .writer import write

_ATTEMPTS = 5


def outline(text: str, settings: Settings) -> str:
    """Rewrites assembly that GCC wrote. Whatever isn't understood comes back as it was."""
    for _ in range(_ATTEMPTS if settings.passes else 0):
        try:
            program = prepared(text, settings)
        except NotUnderstoodError:
            break
        if not program.functions():
            break
        outline_sequences(program)
        _finish(program)
        try:
            return write(program)
        except OutOfRangeError as error:
            # It is rare, so the simplest cure will do: start again, and leave that function be.
            settings = replace(settings, kept=(*settings.kept, base_name(error.function.origin)))
    return text


def prepared(text: str, settings: Settings) -> Program:
    """Reads a file, and runs the passes that come before the search for sequences."""
    program = read(text, settings)
    target, passes = program.target, settings.passes
    branches.remove_detours(program, program.functions())
    for function in program.functions():
        find_frames(function, target)
        if isinstance(target, Thumb):
            rule_out_static_chains(function, target)
        elif program.has_cfi:
            describe_saves_at_once(function, target)
    reserve_registers(program)
    if "functions" in passes:
        merge_functions(program)
    if "sections" in passes and isinstance(target, Thumb):
        join_sections(program)
    for function in program.functions():
        if settings.loop_cost:
            find_leaf_loops(function)
        if "tables" in passes and not isinstance(target, Thumb):
            tables.convert_riscv_tables(program, function)
    return program


def _finish(program: Program) -> None:
    """Runs the passes that depend on the distances that are left."""
    target, passes = program.target, program.settings.passes
    functions = program.functions()
    # What is live at an exit is known once its caller has been looked at.
    for function in sorted(functions, key=lambda function: function.has_exits):
        find_liveness(function, target)
    # The branches of these lead into other functions, where the distances here mean nothing.
    whole = [function for function in functions if not function.has_exits]
    if "branches" in passes:
        for function in functions:
            branches.return_at_once(function, target)
        branches.remove_detours(program, functions)
        branches.fuse_tests_of_zero(program, functions)
    if "strings" in passes and isinstance(target, Thumb):
        move_strings(program)
    for function in whole:
        if "tables" in passes and isinstance(target, Thumb):
            tables.narrow_thumb_tables(function, target)
        if "branches" in passes and not function.is_hot:
            branches.relay_long_branches(program, function)
        if not isinstance(target, Thumb):
            tables.extend_riscv_tables(function, target)
