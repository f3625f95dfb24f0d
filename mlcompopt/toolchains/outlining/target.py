"""What the passes need to know of an instruction set."""

from __future__ import annotations

from abc import ABC, abstractmethod

from .instruction import Instruction


class Target(ABC):
    comment: str
    """The character that starts a comment."""
    type_mark: str
    """The character ahead of `function` and `progbits` in directives."""
    mode: tuple[str, ...]
    """The directives that go ahead of a function's label."""
    link: int
    """The register for the return address."""
    links: tuple[int, ...]
    """The registers through which an outlined function can return."""
    frame_pointer: int
    callee_saved: int
    call_scratch: int
    """The mask of what a call of another section may destroy on its way."""
    jump_scratch: int
    has_far_jump = True
    """A jump can reach any function without destroying the link register."""
    short = 2
    """The bytes of a return, or of a jump within `NEAR` bytes."""
    far = 4
    """The bytes of a call, or of a longer jump."""
    linker_shortens = False
    """The linker picks the short form of a call or a jump, whichever section it leads to."""

    def __init__(self) -> None:
        self._decoded: dict[tuple[str, bool], Instruction] = {}

    def decode(self, text: str, conditional: bool = False) -> Instruction:
        """Raises `NotUnderstoodError` for anything unknown."""
        found = self._decoded.get((text, conditional))
        if found is None:
            found = self._decoded[text, conditional] = self._decode(text, conditional)
        return found

    @abstractmethod
    def _decode(self, text: str, conditional: bool) -> Instruction: ...

    @abstractmethod
    def register_mask(self, name: str) -> int:
        """Zero if there is no such register."""

    @abstractmethod
    def dwarf_number(self, register: int) -> int: ...

    @abstractmethod
    def jump(self) -> Instruction:
        """An unconditional jump to a label."""

    @abstractmethod
    def call(self, callee: str, link: int) -> Instruction: ...

    def scratch(self, link: int | None) -> int:
        """What a call through `link`, or else a jump, may destroy on its way to another section."""
        return self.call_scratch if link == self.link else self.jump_scratch

    @abstractmethod
    def tail_call(self, callee: str) -> Instruction: ...

    @abstractmethod
    def tail_call_for(self, call: Instruction) -> Instruction:
        """The jump that goes where `call` goes."""

    @abstractmethod
    def return_through(self, link: int) -> Instruction: ...

    @abstractmethod
    def opposite(self, branch: Instruction) -> Instruction:
        """The branch that is taken just when `branch` is not."""

    @abstractmethod
    def branch_size(self, branch: Instruction, distance: int) -> int:
        """The bytes of a branch or jump whose target is `distance` bytes after its start."""

    def assembled_size(self, instruction: Instruction) -> int:
        """The bytes that the assembler counts, which the linker may then reduce."""
        return instruction.size


NEAR = 2040
"""How far a jump of two bytes reaches, on both instruction sets."""
