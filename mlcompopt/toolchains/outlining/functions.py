"""Merges equal functions. One whose address may be compared keeps it, and jumps to its twin."""

from __future__ import annotations

from collections.abc import Hashable

from .liveness import find_liveness
from .model import Function, Program

_DEEPEST = 8
"""Merging callees can make their callers equal. This many levels of callers are followed."""


def merge_functions(program: Program) -> None:
    compared = set(program.symbols.exported) | set(program.symbols.mentions)
    for function in program.functions():
        for node in function.nodes:
            compared.update(node.instruction.symbols)
    # These would be lost with the code, or rely on it.
    functions = [
        function
        for function in program.functions()
        if not function.has_handlers and not any(node.is_entry for node in function.nodes)
    ]
    shapes = {function: _shape(function) for function in functions}
    for _ in range(_DEEPEST):
        classes: dict[Hashable, list[Function]] = {}
        for function, shape in shapes.items():
            classes.setdefault(shape, []).append(function)
        renamed: dict[str, str] = {}
        for equals in classes.values():
            for merged in _merge(program, equals, compared, renamed) if equals[1:] else ():
                del shapes[merged]
        if not renamed:
            return
        for function in program.functions():
            if _redirect_calls(program, function, renamed) and function in shapes:
                shapes[function] = _shape(function)


def _shape(function: Function) -> Hashable:
    """What equal functions have in common."""
    nodes = function.nodes
    for index, node in enumerate(nodes):
        node.index = index
    tables = [node.table.label for node in nodes if node.table]
    code: list[Hashable] = []
    for node in nodes:
        instruction = node.instruction
        text = instruction.text
        if instruction.callee == function.name:
            text = text[: -len(function.name)]
        elif instruction.symbols and instruction.symbols[0] in tables:
            label = instruction.symbols[0]
            text = text.replace(label, f"table {tables.index(label)}")
        destinations = node.destinations()
        code.append((text, *(each.index for each in destinations)) if destinations else text)
    return tuple(code), function.unwinding, function.padding, function.is_nested


def _merge(
    program: Program, equals: list[Function], compared: set[str], renamed: dict[str, str]
) -> list[Function]:
    """Returns the functions that have lost their code, and adds to the calls to be `renamed`."""
    symbols = program.symbols
    definitive = [f for f in equals if f.name not in symbols.weak and not f.section.is_grouped]
    if not definitive:
        return []
    # It is best to keep one that would otherwise need a jump.
    kept = max(definitive, key=lambda f: (f.name in compared, f.is_hot))
    find_liveness(kept, program.target)
    merged = []
    for function in equals:
        is_distinct = function.name in compared or function not in definitive
        if function is kept or (is_distinct and not _can_jump(program, function, kept)):
            continue
        name = _local_name(program, kept)
        if is_distinct:
            _replace_by_jump(program, function, name)
        else:
            _replace_by_alias(program, function, kept)
        if function in definitive:
            renamed[function.name] = name
        kept.is_hot |= function.is_hot
        kept.always_live |= function.always_live
        kept.section.roots |= function.section.roots
        merged.append(function)
    return merged


def _can_jump(program: Program, function: Function, kept: Function) -> bool:
    target = program.target
    return (
        target.has_far_jump
        and not function.is_hot
        and not (kept.nodes[0].live_in | function.always_live) & target.jump_scratch
        and sum(node.instruction.size for node in function.nodes) > target.far
    )


def _alias_directive(program: Program, alias: str, name: str) -> str:
    return f"\t.{'thumb_set' if program.target.mode else 'set'} {alias},{name}"


def _local_name(program: Program, function: Function) -> str:
    """A name for the function that no shared library can interpose."""
    if function.name not in program.symbols.exported:
        return function.name
    alias = f"{function.name}.merged"
    if alias not in program.symbols.homes:
        program.symbols.homes[alias] = function.section
        function.footer.append(_alias_directive(program, alias, function.name))
    return alias


def _replace_by_jump(program: Program, function: Function, name: str) -> None:
    first = function.nodes[0]
    first.instruction, first.target, first.table = program.target.tail_call(name), None, None
    program.remove([function], set(function.nodes[1:-1]))
    end = function.nodes[-1]
    end.notes = [note for note in end.notes if _is_for_debug_information(note)]


def _replace_by_alias(program: Program, function: Function, kept: Function) -> None:
    """Leaves only the labels that debug information refers to."""
    program.remove([function], set(function.nodes[:-1]))
    end = function.nodes[0]
    end.notes = [note for note in end.notes if _is_for_debug_information(note)]
    function.header = []
    function.footer = [line for line in function.footer if line.startswith((".L", "\t.glob"))]
    function.footer.append(_alias_directive(program, function.name, kept.name))


def _is_for_debug_information(note: str) -> bool:
    return note.startswith((".L", "\t.loc ", "\t.file "))


def _redirect_calls(program: Program, function: Function, renamed: dict[str, str]) -> bool:
    """Returns whether the function called any of those that are renamed."""
    calls = [node for node in function.nodes if node.instruction.callee in renamed]
    for node in calls:
        instruction = node.instruction
        name = renamed[instruction.callee]
        text = instruction.text[: -len(instruction.callee)] + name
        node.instruction = instruction._replace(text=text, callee=name)
    return bool(calls)
