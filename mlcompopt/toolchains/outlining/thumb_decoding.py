"""What each Thumb instruction reads and writes, from the text that GCC gives it."""

from __future__ import annotations

import re

from . import thumb_registers as registers
from .instruction import SYMBOL, Flow, Instruction, NotUnderstoodError, mask_of
from .thumb_registers import CARRY, CONDITIONS, FLAGS, FPSCR, IP, LR, NZ, PC, SP, VISIBLE
from .thumb_sizes import is_narrow

_OPERAND = re.compile(r"\[[^\]]*\]!?|\{[^}]*\}|[^,\s][^,]*")
_HALF_OF_ADDRESS = re.compile(r"#:(?:lower|upper)16:(.*)")
_STACK_SLOT = re.compile(r"\[sp(?:, #(-?\d+))?\](!?)")
_CALLEE = re.compile(rf"({SYMBOL.pattern})(\(PLT\))?")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ARITHMETIC = _names("add adc sub sbc rsb neg cmp cmn")
_SHIFTS = _names("lsl lsr asr ror")
_MAY_SET_FLAGS = _SHIFTS | _names("add adc sub sbc rsb neg and orr eor bic orn mul mov mvn rrx")
_COMPARISONS = _names("cmp cmn tst teq")
_BINARY = _SHIFTS | _names("add adc sub sbc rsb and orr eor bic orn mul addw subw sdiv udiv")
"""With two operands, these read the first one too."""
_ONE_RESULT = (_MAY_SET_FLAGS | _BINARY) | _names(
    "movw uxtb uxth sxtb sxth uxtab uxtah sxtab sxtah rev rev16 revsh rbit clz ubfx sbfx ssat usat "
    "mla mls smulbb smulbt smultb smultt smlabb smlabt smlatb smlatt "
    "vadd vsub vmul vnmul vdiv vneg vabs vsqrt vcvt vmaxnm vminnm"
)
_UPDATES = _names("movt bfi bfc vmla vmls vnmla vnmls vfma vfms vfnma vfnms")
_TWO_RESULTS = _names("umull smull")
_TWO_UPDATES = _names("umlal smlal umaal smlalbb")
_LOADS = _names("ldr ldrb ldrh ldrsb ldrsh ldrd vldr")
_STORES = _names("str strb strh strd vstr")
_LOAD_MULTIPLE = _names("ldm ldmia ldmfd ldmdb vldm vldmia vldmdb pop vpop")
_STORE_MULTIPLE = _names("stm stmia stmdb stmfd vstm vstmia vstmdb push vpush")
_DESCENDING = _names("ldmdb vldmdb stmdb stmfd vstmdb push vpush")


def split(text: str) -> tuple[str, list[str]]:
    """The mnemonic and the operands."""
    mnemonic, _, operands = text.partition(" ")
    return mnemonic, _OPERAND.findall(operands)


def decode(text: str, conditional: bool) -> Instruction:
    """`conditional` says that the instruction is in an IT block."""
    mnemonic, operands = split(text)
    stem, _, suffix = mnemonic.partition(".")
    if ";" in text or suffix in ("w", "n"):
        raise NotUnderstoodError(text)
    if not conditional:
        return _control(text, stem, operands) or _data(text, stem, operands, False)
    stem, condition = stem[:-2], stem[-2:]
    if condition not in CONDITIONS or stem == "b":
        raise NotUnderstoodError(text)
    plain = _control(text, stem, operands) or _data(text, stem, operands, True)
    return plain._replace(
        reads=plain.reads | CONDITIONS[condition],
        kills=0,
        conditional=True,
        fixed=plain.fixed or plain.flow is not Flow.NEXT,
    )


def _control(text: str, stem: str, operands: list[str]) -> Instruction | None:
    if text == ".inst 0xdeff":
        return Instruction(text, 2, VISIBLE, flow=Flow.STOP, fixed=True)
    if stem in ("nop", "dmb"):
        return Instruction(text, 2 if stem == "nop" else 4, fixed=True)
    if re.fullmatch("it[te]{0,3}", stem):
        return Instruction(text, 2, covers=len(stem) - 1)
    if stem == "b" and not operands:
        return Instruction(text, 2, flow=Flow.JUMP)
    if stem[:1] == "b" and stem[1:] in CONDITIONS and not operands:
        return Instruction(text, 2, CONDITIONS[stem[1:]], flow=Flow.BRANCH)
    if stem in ("cbz", "cbnz") and len(operands) == 1:
        # Out of range, it becomes a comparison and a branch.
        return Instruction(text, 2, registers.registers_in(operands), FLAGS, flow=Flow.BRANCH)
    if stem in ("b", "bl", "bx", "blx") and len(operands) == 1:
        return _transfer(text, stem, operands[0])
    if stem == "mov" and operands[:1] == ["pc"]:
        return _transfer(text, "bx", operands[-1])
    return None


def _transfer(text: str, stem: str, operand: str) -> Instruction:
    """A call, a tail call or a return. A nested function gets its static chain in ip."""
    if stem == "bx" and operand == "lr":
        return Instruction(text, 2, VISIBLE | 1 << LR, flow=Flow.RETURN)
    size, reads, callee = 4, VISIBLE | 1 << IP, ""
    if stem in ("bx", "blx"):
        size, reads = 2, reads | registers.registers_in([operand])
    elif _CALLEE.fullmatch(operand):
        callee = operand
    else:
        raise NotUnderstoodError(text)
    if stem in ("b", "bx"):
        flow = Flow.TAIL_CALL if callee else Flow.INDIRECT
        return Instruction(text, size, reads | 1 << LR, flow=flow, callee=callee)
    kills = FLAGS | 1 << IP | 1 << LR
    writes = kills | registers.ARGUMENTS | FPSCR
    return Instruction(text, size, reads, writes, kills, Flow.CALL, True, callee=callee, link=LR)


def _data(text: str, stem: str, operands: list[str], conditional: bool) -> Instruction:
    sets_flags = stem.endswith("s") and stem[:-1] in _MAY_SET_FLAGS
    operation = stem[:-1] if sets_flags else stem
    if not operands:
        raise NotUnderstoodError(text)
    if operands[1:] and operands[1].startswith("="):
        return _literal_load(text, operation, operands)
    if operation in _LOADS or operation in _STORES:
        found = _single_access(text, operation, operands)
    elif operation in _LOAD_MULTIPLE or operation in _STORE_MULTIPLE:
        found = _multiple_access(text, operation, operands)
    else:
        found = _computation(text, operation, operands, sets_flags)
    if is_narrow(operation, operands, sets_flags, conditional):
        found = found._replace(size=2)
    if found.writes & 1 << PC and found.stack and PC in dict(found.loads):
        return found._replace(reads=VISIBLE, flow=Flow.RETURN)
    if (found.reads | found.writes) & 1 << PC:
        raise NotUnderstoodError(text)
    if found.writes & 1 << SP and not found.stack:
        return found._replace(stack=None)
    return found


def _literal_load(text: str, operation: str, operands: list[str]) -> Instruction:
    """Our own notation: `ldr r0, =WORD`, and `vldr` or `adr` with `=WORD` or `=WORD:WORD`."""
    words = tuple(operands[1][1:].split(":"))
    result = registers.registers_in(operands[:1])
    if operation not in ("ldr", "vldr", "adr") or result & (1 << SP | 1 << PC):
        raise NotUnderstoodError(text)
    symbols = tuple(SYMBOL.findall(" ".join(words)))
    size = 2 if result < 1 << 8 else 4
    return Instruction(text, size, 0, result, result, symbols=symbols, literal=words)


def _computation(text: str, operation: str, operands: list[str], sets_flags: bool) -> Instruction:
    if text.endswith(" APSR_nzcv, FPSCR") and operation == "vmrs":
        return Instruction(text, 4, FPSCR, FLAGS, FLAGS)
    if operation in ("vcmp", "vcmpe"):
        return Instruction(text, 4, registers.registers_in(operands), FPSCR, FPSCR)
    symbols: tuple[str, ...] = ()
    if half := _HALF_OF_ADDRESS.fullmatch(operands[-1]):
        symbols, operands = tuple(SYMBOL.findall(half[1])), [operands[0], "#0"]
    count, updates = _results(operation, operands)
    reads = registers.registers_in(operands if updates else operands[count:])
    writes = kills = registers.registers_in(operands[:count])
    if operation in ("adc", "sbc", "rrx") or operands[-1] == "rrx":
        reads |= CARRY
    if sets_flags or operation in _COMPARISONS:
        certain, possible = _flags_set(operation, operands)
        kills, writes = kills | certain, writes | possible
    stack = 0
    if operation in ("add", "addw", "sub", "subw") and set(operands[:-1]) == {"sp"}:
        amount = registers.immediate(operands[-1]) or 0
        stack = amount if operation.startswith("add") else -amount
    ordered = operation in ("sdiv", "udiv")
    return Instruction(text, 4, reads, writes, kills, ordered=ordered, symbols=symbols, stack=stack)


def _results(operation: str, operands: list[str]) -> tuple[int, bool]:
    """How many of the first operands are written, and whether those are read too."""
    if operation in _COMPARISONS:
        return 0, False
    if operation in _ONE_RESULT:
        is_shifted = " " in operands[-1] or operands[-1] == "rrx"
        return 1, operation in _BINARY and len(operands) - is_shifted == 2
    if operation in _UPDATES:
        return 1, True
    if operation in _TWO_RESULTS or operation in _TWO_UPDATES:
        return 2, operation in _TWO_UPDATES
    if operation == "vmov":
        moves_pair = len(operands) > 2 and not operands[0].startswith("d")
        return 2 if moves_pair else 1, False
    raise NotUnderstoodError(operation)


def _flags_set(operation: str, operands: list[str]) -> tuple[int, int]:
    """The flags that are certainly set, and those that may be."""
    if operation in _ARITHMETIC:
        return FLAGS, FLAGS
    value = registers.immediate(operands[-1])
    if operation in _SHIFTS:
        return NZ | CARRY if value else NZ, NZ | CARRY
    is_unshifted = operands[-1] in registers.CORE or (value is not None and 0 <= value < 256)
    return NZ, NZ if is_unshifted and operation != "rrx" else NZ | CARRY


def _single_access(text: str, operation: str, operands: list[str]) -> Instruction:
    count = next((at for at, operand in enumerate(operands) if operand.startswith("[")), 0)
    if not count:
        raise NotUnderstoodError(text)
    numbers = [number for name in operands[:count] for number in registers.numbers_of(name)]
    if operation in ("ldrd", "strd") and count == 1:
        numbers.append(numbers[0] + 1)
    address, after = operands[count], operands[count + 1 :]
    reads, writes = registers.registers_in(operands[count:]), 0
    if after or address.endswith("!"):
        writes = registers.registers_in([address[1:].partition(",")[0].rstrip("]!")])
    stack, slots = 0, []
    if slot := _STACK_SLOT.fullmatch(address):
        offset = int(slot[1] or 0)
        if writes:
            stack = (registers.immediate(after[0]) or 0) if after else offset
        if operation in ("ldr", "str", "ldrd", "strd", "vldr", "vstr"):
            slots = [(number, offset + 4 * at) for at, number in enumerate(numbers)]
    access = Instruction(text, 4, reads, writes, writes, ordered=True, stack=stack)
    return _moving(access, numbers, slots, operation in _LOADS)


def _multiple_access(text: str, operation: str, operands: list[str]) -> Instruction:
    base = "sp!" if operation.endswith(("push", "pop")) else operands[0]
    numbers = registers.register_list(operands[-1])
    reads = registers.registers_in([base])
    writes = reads if base.endswith("!") else 0
    stack, slots = 0, []
    if reads == 1 << SP:
        first = -4 * len(numbers) if operation in _DESCENDING else 0
        slots = [(number, first + 4 * at) for at, number in enumerate(numbers)]
        if writes:
            stack = first or 4 * len(numbers)
    access = Instruction(text, 4, reads, writes, writes, ordered=True, stack=stack)
    return _moving(access, numbers, slots, operation in _LOAD_MULTIPLE)


def _moving(
    access: Instruction, numbers: list[int], slots: list[tuple[int, int]], is_load: bool
) -> Instruction:
    """Adds the registers that are loaded or stored to what the address alone reads and writes."""
    if is_load:
        writes = access.writes | mask_of(numbers)
        return access._replace(writes=writes, kills=writes, loads=tuple(slots))
    return access._replace(reads=access.reads | mask_of(numbers), stores=tuple(slots))
