"""Works out each instruction's frame from the code, so that debug information has no say."""

from __future__ import annotations

import functools
from collections import deque

from .instruction import Flow, Instruction
from .model import Frame, Function, Node
from .target import Target


def find_frames(function: Function, target: Target) -> None:
    nodes = function.nodes
    for index, node in enumerate(nodes):
        node.index = index
    frames: list[Frame | None] = [None] * len(nodes)
    joins = {each.index for node in nodes for each in node.destinations()}
    entries = [node.index for node in nodes if node.is_entry]
    preserved = target.callee_saved | 1 << target.link
    pending = [(0, Frame(target.link))]
    # A call may never return, so what follows one takes its frame from a jump if there is any.
    after_calls: deque[tuple[int, Frame]] = deque()
    at_calls: set[Frame] = set()
    unvisited = list(entries)

    while pending or after_calls or unvisited:
        if pending:
            index, frame = pending.pop()
        elif after_calls:
            index, frame = after_calls.popleft()
            if frames[index]:
                continue
        else:
            index, frame = unvisited.pop(), _common(at_calls, target)
            if frames[index]:
                continue
        while True:
            known = frames[index]
            if known and (frame := _merged(known, frame)) == known:
                break
            frames[index] = frame
            node = nodes[index]
            instruction = node.instruction
            if instruction.stack != 0 or instruction.stores or instruction.writes & preserved:
                frame = frame_after(instruction, frame, preserved)
            if instruction.flow is not Flow.NEXT:
                pending += [(each.index, frame) for each in node.destinations()]
                if instruction.flow is Flow.INDIRECT:
                    pending += [(entry, frame) for entry in entries]
                if not instruction.falls_through:
                    break
                if instruction.flow is Flow.CALL:
                    at_calls.add(frame)
                    if index + 1 in joins and not known:
                        after_calls.append((index + 1, frame))
                        break
            index += 1
    for node in nodes:
        node.frame = frames[node.index] or Frame(target.link, None)


def _common(frames: set[Frame], target: Target) -> Frame:
    """A landing pad has the frame that the function's calls have."""
    return functools.reduce(_merged, frames) if frames else Frame(target.link, None)


def _merged(first: Frame, second: Frame) -> Frame:
    if first == second:
        return first
    return Frame(first.link, None, (), first.link_is_saved and second.link_is_saved)


def frame_after(instruction: Instruction, frame: Frame, preserved: int) -> Frame:
    """`preserved` is the mask of the registers whose values the caller must get back."""
    link, depth, link_is_saved = frame.link, frame.depth, frame.link_is_saved
    if instruction.conditional and instruction.flow is Flow.RETURN:
        return frame
    if depth is None or instruction.stack is None:
        link_is_saved |= link in dict(instruction.stores)
        return Frame(link, None, (), link_is_saved and link not in dict(instruction.loads))
    saved = dict(frame.saved)
    for register, offset in instruction.stores:
        if preserved >> register & 1:
            saved.setdefault(register, offset - depth)
    unsaved = instruction.writes & preserved
    for register in saved:
        unsaved &= ~(1 << register)
    for register, offset in instruction.loads:
        if saved.get(register) == offset - depth:
            del saved[register]
    depth -= instruction.stack
    if any(offset < -depth for offset in saved.values()):
        # Thumb-1 pops some saved values into other registers.
        return Frame(link, None, (), link in saved and saved[link] >= -depth)
    if unsaved:
        return Frame(link, None, (), link in saved)
    after = Frame(link, depth, tuple(sorted(saved.items())), link in saved)
    return frame if after == frame else after


def describe_saves_at_once(function: Function, target: Target) -> None:
    """Moves each `.cfi_offset` up to the store that it describes.

    GCC holds it back until the register is next written, and an outlined call writes it sooner.
    """
    stores: dict[str, Node] = {}
    previous = function.nodes[0]
    for node in function.nodes[1:]:
        if previous.instruction.flow is not Flow.NEXT:
            stores.clear()
        for register, _ in previous.instruction.stores:
            stores.setdefault(f"\t.cfi_offset {target.dwarf_number(register)}", node)
        for note in node.notes if stores else ():
            earlier = stores.pop(note.partition(",")[0], node)
            if earlier is not node:
                earlier.notes = [note, *earlier.notes]
                node.notes = [other for other in node.notes if other != note]
        previous = node
