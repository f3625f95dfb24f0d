"""The directives that tell debuggers and unwinders how to leave an outlined function."""

from __future__ import annotations

from .model import Frame, Function
from .target import Target
from .thumb_registers import S0


def cfi_between(before: Frame, after: Frame, target: Target) -> list[str]:
    """The directives that change the description of one frame into that of another."""
    lines = []
    if before.depth != after.depth:
        lines.append(f"\t.cfi_def_cfa_offset {after.depth}")
    still_saved = dict(after.saved)
    for register, _ in before.saved:
        if register not in still_saved:
            lines.append(f"\t.cfi_restore {target.dwarf_number(register)}")
    for register, offset in after.saved:
        if (register, offset) not in before.saved:
            lines.append(f"\t.cfi_offset {target.dwarf_number(register)}, {offset}")
    return lines


def ehabi_directives(function: Function) -> list[str]:
    """Describes the frame as a prologue would have built it.

    Like GCC's own, the description holds at calls, and not within an epilogue.
    """
    if function.unwinding == "cantunwind":
        return ["\t.cantunwind"]
    frames = [node.frame for node in function.nodes]
    frame = max(frames, key=lambda frame: (len(frame.saved), frame.depth))
    calls = [node.frame for node in function.nodes if node.instruction.link]
    frame = calls[0] if calls else frame
    lines: list[str] = []
    position = 0
    for group in _adjacent_groups(frame):
        (_, lowest), (_, highest) = group[-1], group[0]
        if position > highest + 4:
            lines.append(f"\t.pad #{position - highest - 4}")
        registers = [register for register, _ in reversed(group)]
        if registers[0] < S0:
            lines.append("\t.save {" + ", ".join(f"r{number}" for number in registers) + "}")
        else:
            doubles = (f"d{(number - S0) // 2}" for number in registers[::2])
            lines.append("\t.vsave {" + ", ".join(doubles) + "}")
        position = lowest
    if frame.depth and frame.depth + position:
        lines.append(f"\t.pad #{frame.depth + position}")
    return lines


def _adjacent_groups(frame: Frame) -> list[list[tuple[int, int]]]:
    """The saved registers from the highest address down, in groups that one push could store."""
    groups: list[list[tuple[int, int]]] = []
    for register, offset in sorted(frame.saved, key=lambda slot: -slot[1]):
        if groups:
            above, its_offset = groups[-1][-1]
            if offset == its_offset - 4 and register < above and (register < S0) == (above < S0):
                groups[-1].append((register, offset))
                continue
        groups.append([(register, offset)])
    return groups
