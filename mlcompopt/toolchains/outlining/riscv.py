"""RV32, with or without compressed instructions."""

from __future__ import annotations

from . import riscv_decoding
from .instruction import Flow, Instruction
from .riscv_decoding import NUMBERS, RA, S0, T0, T1, VISIBLE
from .target import Target

_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}


class RiscV(Target):
    comment = "#"
    type_mark = "@"
    mode = ()
    link = RA
    links = (RA, T0)
    frame_pointer = S0
    callee_saved = riscv_decoding.CALLEE_SAVED
    call_scratch = 0
    jump_scratch = 1 << T1  # `tail` and `call t0` form the address in it.

    def __init__(self, compressed: bool, embedded: bool, relaxes: bool) -> None:
        super().__init__()
        self.compressed, self.embedded = compressed, embedded
        self.short = 2 if compressed else 4
        self.far = 4 if relaxes else 8
        self.linker_shortens = compressed and relaxes

    def _decode(self, text: str, conditional: bool) -> Instruction:
        found = riscv_decoding.decode(text, self.compressed, self.embedded)
        return found._replace(size=self.far) if found.callee else found

    def register_mask(self, name: str) -> int:
        numbers = {**NUMBERS, **{f"x{number}": number for number in range(32)}}
        return 1 << numbers[name] if name in numbers else 0

    def dwarf_number(self, register: int) -> int:
        return register

    def jump(self) -> Instruction:
        return self.decode("j")

    def call(self, callee: str, link: int) -> Instruction:
        call = self.decode(f"call {callee}")
        return call if link == RA else call._replace(text=f"call t0,{callee}", link=link)

    def tail_call(self, callee: str) -> Instruction:
        return self.decode(f"tail {callee}")

    def tail_call_for(self, call: Instruction) -> Instruction:
        if call.callee:
            return self.tail_call(call.callee)
        return self.decode(call.text.replace("jalr", "jr"))

    def return_through(self, link: int) -> Instruction:
        if link == RA:
            return self.decode("ret")
        return Instruction("jr t0", self.short, VISIBLE | 1 << T0, flow=Flow.RETURN)

    def opposite(self, branch: Instruction) -> Instruction:
        return self.decode("b" + _OPPOSITES[branch.text[1:3]] + branch.text[3:])

    def branch_size(self, branch: Instruction, distance: int) -> int:
        if branch.flow is not Flow.BRANCH:
            return self.short if -2048 <= distance <= 2046 else 4
        if -256 <= distance <= 254:
            return branch.size
        return 4 if -4096 <= distance <= 4094 else branch.size + 4

    def assembled_size(self, instruction: Instruction) -> int:
        return 8 if instruction.text.startswith(("call ", "tail ")) else instruction.size
