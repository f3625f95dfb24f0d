"""Thumb-2, and the Thumb-1 of Cortex-M0 and M23."""

from __future__ import annotations

from . import thumb_decoding
from . import thumb_registers as registers
from .instruction import Flow, Instruction, mask_of
from .target import Target


class Thumb(Target):
    comment = "@"
    type_mark = "%"
    mode = ("\t.syntax unified", "\t.thumb", "\t.thumb_func")
    link = registers.LR
    links = (registers.LR,)
    frame_pointer = 7
    callee_saved = registers.CALLEE_SAVED
    call_scratch = jump_scratch = 1 << registers.IP  # The linker's veneers use it.

    def __init__(self, is_thumb2: bool) -> None:
        super().__init__()
        self.is_thumb2 = self.has_far_jump = is_thumb2

    def _decode(self, text: str, conditional: bool) -> Instruction:
        return thumb_decoding.decode(text, conditional)

    def register_mask(self, name: str) -> int:
        return mask_of(registers.NUMBERS.get(name, ()))

    def dwarf_number(self, register: int) -> int:
        return register if register < registers.S0 else 64 + register - registers.S0

    def jump(self) -> Instruction:
        return self.decode("b")

    def call(self, callee: str, link: int) -> Instruction:
        return self.decode(f"bl {callee}")

    def tail_call(self, callee: str) -> Instruction:
        return self.decode(f"b {callee}")

    def tail_call_for(self, call: Instruction) -> Instruction:
        return self.decode(call.text.replace("bl", "b", 1))

    def return_through(self, link: int) -> Instruction:
        return self.decode("bx lr")

    def opposite(self, branch: Instruction) -> Instruction:
        mnemonic, _, operand = branch.text.partition(" ")
        if operand:
            return self.decode(f"{'cbnz' if mnemonic == 'cbz' else 'cbz'} {operand}")
        return self.decode("b" + registers.OPPOSITE[mnemonic[1:]])

    def branch_size(self, branch: Instruction, distance: int) -> int:
        offset = distance - 4
        if branch.flow is not Flow.BRANCH:
            return 2 if -2048 <= offset <= 2046 else 4
        comparison = 0
        if branch.text.startswith("cb"):
            if 0 <= offset <= 126:
                return 2
            comparison, offset = 2, offset - 2
        if -256 <= offset <= 254:
            return comparison + 2
        # Thumb-1 has to branch over a jump, or over a `bl`.
        return comparison + (4 if self.is_thumb2 or -2048 <= offset - 2 <= 2046 else 6)
