"""What each RV32 instruction reads and writes, and its size, from the text that GCC gives it."""

from __future__ import annotations

import re

from .instruction import SYMBOL, Flow, Instruction, NotUnderstoodError, mask_of

_INTEGER = "zero ra sp gp tp t0 t1 t2 s0 s1 a0 a1 a2 a3 a4 a5 a6 a7"
_INTEGER += " s2 s3 s4 s5 s6 s7 s8 s9 s10 s11 t3 t4 t5 t6"
_FLOAT = "ft0 ft1 ft2 ft3 ft4 ft5 ft6 ft7 fs0 fs1 fa0 fa1 fa2 fa3 fa4 fa5 fa6 fa7"
_FLOAT += " fs2 fs3 fs4 fs5 fs6 fs7 fs8 fs9 fs10 fs11 ft8 ft9 ft10 ft11"
NUMBERS = {name: number for number, name in enumerate(f"{_INTEGER} {_FLOAT}".split())}
"""These are DWARF's numbers too."""
RA, SP, T0, T1, S0 = 1, 2, 5, 6, 8
CALLEE_SAVED = mask_of(n for name, n in NUMBERS.items() if re.fullmatch(r"f?s\d+", name))
VISIBLE = mask_of(range(SP, 64)) & ~mask_of([T0, T1])
"""What another function may read."""
_CLOBBERED = mask_of([RA, *range(T0, 64)]) & ~CALLEE_SAVED
_SAVE_ORDER = [RA, *(NUMBERS[f"s{number}"] for number in range(12))]
_COMPRESSIBLE = frozenset(name for name, number in NUMBERS.items() if 8 <= number % 32 < 16)

_ADDRESS = re.compile(r"(.*)\((\w+)\)")
_CALLEE = re.compile(rf"{SYMBOL.pattern}(@plt)?")
_LOADS = {"lb": 1, "lbu": 1, "lh": 2, "lhu": 2, "lw": 4, "flw": 4, "fld": 8}
_STORES = {"sb": 1, "sh": 2, "sw": 4, "fsw": 4, "fsd": 8}
_BRANCH = re.compile(r"b(eq|ne|(lt|le|gt|ge)u?)")
_COMPUTATION = re.compile(
    r"(add|and|or|xor|sll|srl|sra|slt)i?|sub|slti?u|sgtu?|seqz|snez|neg|not|mv|li|lui|lla|la"
    r"|mul(h|hu|hsu)?|(div|rem)u?"
    r"|andn|orn|xnor|clz|ctz|cpop|(min|max)u?|sext\.[bh]|zext\.h|rol|rori?|rev8|sh[123]add"
    r"|b(set|clr|inv|ext)i?"
    r"|f(add|sub|mul|div|sqrt|min|max|n?madd|n?msub|neg|abs|mv|sgnj[nx]?|eq|lt|le|gt|ge)\.[sd]"
    r"|f(cvt|mv)\.(s|d|w|wu|x)\.(s|d|w|wu|x)"
)
_ROUNDING = ("rtz", "rne", "rdn", "rup", "rmm", "dyn")


def decode(text: str, compressed: bool, embedded: bool) -> Instruction:
    """`compressed` and `embedded` say whether the target has the C extension, and is RV32E."""
    mnemonic, _, rest = text.partition(" ")
    operands = [{"x0": "zero"}.get(each, each) for each in rest.replace(",", " ").split()]
    short = 2 if compressed else 4
    if ";" in text:
        raise NotUnderstoodError(text)
    if text == "ebreak":
        return Instruction(text, short, VISIBLE, fixed=True)
    if mnemonic in ("nop", "fence"):
        return Instruction(text, short if mnemonic == "nop" else 4, fixed=True)
    if re.fullmatch(r"\.LA\d+: auipc \w+,%pcrel_hi\(.*\)", text):
        result, address = text.split()[2].split(",")
        return Instruction(text, 4, 0, _mask([result]), fixed=True, symbols=_symbols([address]))
    if text == "j":
        return Instruction(text, short, flow=Flow.JUMP)
    if _BRANCH.fullmatch(mnemonic) and len(operands) == 2:
        tests_zero = mnemonic in ("beq", "bne") and operands[1] == "zero"
        size = short if tests_zero and operands[0] in _COMPRESSIBLE else 4
        return Instruction(text, size, _mask(operands), flow=Flow.BRANCH)
    if text in ("ret", "jr ra"):
        return Instruction("ret", short, VISIBLE | 1 << RA, flow=Flow.RETURN)
    if save := re.fullmatch(r"call t0,__riscv_save_(\d+)", text):
        return _save(text, int(save[1]), embedded)
    if mnemonic in ("call", "tail", "jalr", "jr") and len(operands) == 1:
        return _transfer(text, mnemonic, operands[0], short)
    if (mnemonic in _LOADS or mnemonic in _STORES) and len(operands) >= 2:
        found = _access(text, mnemonic, operands, short)
    elif _COMPUTATION.fullmatch(mnemonic) and len(operands) >= 2:
        found = _computation(text, mnemonic, operands, short)
    else:
        raise NotUnderstoodError(text)
    if found.writes & 1 << SP and not found.stack:
        found = found._replace(stack=None)
    # The linker pairs these relocations with others in the same section.
    return found._replace(fixed=True) if "%pcrel" in text or "%tprel" in text else found


def _mask(names: list[str]) -> int:
    if not all(name in NUMBERS for name in names):
        raise NotUnderstoodError(",".join(names))
    return mask_of(NUMBERS[name] for name in names) & ~1


def _symbols(operands: list[str]) -> tuple[str, ...]:
    return tuple(SYMBOL.findall(" ".join(operands)))


def _number(operand: str) -> int | None:
    try:
        return int(operand, 0)
    except ValueError:
        return None


def _save(text: str, count: int, embedded: bool) -> Instruction:
    """A call of libgcc's routine that saves ra and `count` registers, for -msave-restore."""
    saved = _SAVE_ORDER[: count + 1]
    writes = mask_of([SP, T0, T1])
    return Instruction(
        text,
        4,
        mask_of([SP, *saved]),
        writes,
        1 << T0,
        fixed=True,
        stack=None if embedded else -16 * (count // 4 + 1),
        stores=tuple((number, -4 - 4 * at) for at, number in enumerate(saved)),
    )


def _transfer(text: str, mnemonic: str, operand: str, short: int) -> Instruction:
    size, reads, callee = 4, VISIBLE, ""
    if mnemonic in ("jalr", "jr"):
        size, reads = short, reads | _mask([operand])
    elif _CALLEE.fullmatch(operand):
        callee = operand
    else:
        raise NotUnderstoodError(text)
    if mnemonic in ("call", "jalr"):
        # It isn't said to kill t0 and t1, in which -fipa-ra might leave a value across it.
        return Instruction(
            text, size, reads, _CLOBBERED, 1 << RA, Flow.CALL, True, callee=callee, link=RA
        )
    if not callee.startswith("__riscv_restore_"):
        reads |= 1 << RA
    flow = Flow.TAIL_CALL if callee else Flow.INDIRECT
    return Instruction(text, size, reads, flow=flow, callee=callee)


def _access(text: str, mnemonic: str, operands: list[str], short: int) -> Instruction:
    width = _LOADS.get(mnemonic) or _STORES[mnemonic]
    address = _ADDRESS.fullmatch(operands[1])
    reads = writes = 0
    slots: tuple[tuple[int, int], ...] = ()
    if address:
        base, offset, size = address[2], _number(address[1]), 4
        reads, symbols = _mask([base]), _symbols([address[1]])
        if offset is not None and width >= 4:
            if base == "sp":
                slots = ((NUMBERS.get(operands[0], 0), offset),)
            in_reach = 64 if base == "sp" else 32 * _COMPRESSIBLE.issuperset([base, operands[0]])
            if offset % width == 0 and 0 <= offset < in_reach * width:
                size = short
    else:
        # The assembler forms the symbol's address in the result, or in a third operand.
        writes, symbols, size = _mask(operands[2:]), _symbols(operands[1:2]), 8
    access = Instruction(text, size, reads, writes, ordered=True, symbols=symbols)
    value = _mask(operands[:1])
    if mnemonic in _LOADS:
        return access._replace(writes=writes | value, kills=value, loads=slots)
    return access._replace(reads=reads | value, stores=slots)


def _computation(text: str, mnemonic: str, operands: list[str], short: int) -> Instruction:
    result, sources = _mask(operands[:1]), operands[1:]
    if mnemonic in ("la", "lla"):
        return Instruction(text, 8, 0, result, result, symbols=_symbols(sources))
    symbols = _symbols([source for source in sources if source.startswith("%")])
    value = _number(sources[-1])
    if value is not None or sources[-1].startswith("%") or sources[-1] in _ROUNDING:
        sources = sources[:-1]
    if mnemonic == "li" and value is not None:
        size = _constant_size(value, short)
    else:
        size = short if _is_compressible(mnemonic, operands, value) else 4
    stack = (value or 0) if mnemonic == "addi" and operands[:2] == ["sp", "sp"] else 0
    return Instruction(text, size, _mask(sources), result, result, symbols=symbols, stack=stack)


def _constant_size(value: int, short: int) -> int:
    """The bytes of the `lui` and the `addi` that `li` stands for."""
    low = (value + 2048) % 4096 - 2048
    high = (value - low) >> 12
    high_size = short if -32 <= high < 32 else 4
    low_size = short if -32 <= low < 32 else 4
    if not high:
        return low_size
    return high_size + low_size if low else high_size


def _is_compressible(mnemonic: str, operands: list[str], value: int | None) -> bool:
    if mnemonic == "mv":
        return True
    if len(operands) != 3:
        return False
    result, left, right = operands
    if value is None:
        if mnemonic == "add":
            return right != "zero" and (left in ("zero", result) or right == result)
        in_place = result == left or (result == right and mnemonic != "sub")
        is_logic = mnemonic in ("and", "or", "xor", "sub")
        return is_logic and in_place and _COMPRESSIBLE.issuperset(operands)
    if mnemonic == "addi":
        if result == left == "sp" and value % 16 == 0:
            return -512 <= value < 512
        if left == "sp" and result in _COMPRESSIBLE:
            return value % 4 == 0 and 0 <= value < 1024
        return value == 0 or (result == left and -32 <= value < 32)
    if mnemonic in ("srli", "srai", "andi"):
        return result == left and result in _COMPRESSIBLE and -32 <= value < 32
    return mnemonic == "slli" and result == left
