"""Checks what each instruction is said to read and write against other decoders, and its size."""

import re

import capstone
import pytest

from mlcompopt.toolchains.outlining import riscv_decoding, thumb_decoding, thumb_registers
from mlcompopt.toolchains.outlining.instruction import mask_of
from tests import support
from tests.toolchains.outlining.kit import board_named
from tools.outlining import boards

THUMB_FORMS = {
    "add adc sub sbc rsb and orr eor bic orn adds adcs subs sbcs rsbs ands orrs eors bics orns": [
        *("r0, r1, r2", "r0, r0, r2", "r0, r2, r0", "r8, r8, r2", "r0, r1, #0", "r0, r1, #7"),
        *("r0, r0, #255", "r0, r1, #8", "r3, ip, #4096", "r0, r1, r2, lsl #2", "r0, r1, r2, rrx"),
        "r0, r2",
    ],
    "add sub": ["sp, sp, #508", "sp, sp, #512", "r0, sp, #1020", "r0, sp, #2", "sp, sp, r3"],
    "addw subw": ["r0, r1, #4095"],
    "lsl lsr asr ror lsls lsrs asrs rors": ["r0, r1, #3", "r0, r0, r2", "r0, r1, r2", "r9, r1, #3"],
    "mov movs mvn mvns": ["r0, r1", "r0, r9", "r0, #255", "r0, #256", "lr, #1"],
    "movw movt": ["r0, #4660"],
    "cmp cmn tst teq": ["r0, r1", "r0, fp", "r0, #255", "r0, #256", "r0, r1, asr #3"],
    "neg negs rrx uxtb uxth sxtb sxth rev rev16 revsh rbit clz": ["r0, r1", "r0, r10"],
    "mul sdiv udiv smulbb smulbt smultb smultt uxtab uxtah sxtab sxtah": ["r0, r1, r2"],
    "muls": ["r0, r1, r0"],
    "mla mls smlabb smlabt smlatb smlatt umull smull umlal smlal umaal smlalbb": ["r0, r1, r2, r3"],
    "ubfx sbfx bfi": ["r0, r1, #2, #3"],
    "bfc": ["r0, #2, #3"],
    "ssat usat": ["r0, #8, r1"],
    "ldr ldrb ldrh ldrsb ldrsh str strb strh": [
        *("r0, [r1]", "r0, [r1, #31]", "r0, [r1, #62]", "r0, [r1, #124]", "r0, [r1, #128]"),
        *("r0, [r1, #-4]", "r0, [sp, #1020]", "r0, [r1, r2]", "r0, [r1, r2, lsl #2]"),
        *("r0, [r1], #4", "r0, [r1, #4]!", "r8, [r1]"),
    ],
    "ldrd strd": ["r2, [r1]", "r2, r5, [r1, #8]", "r2, r3, [r1], #8", "r2, r3, [r1, #8]!"],
    "ldm ldmia ldmdb ldmfd stm stmia stmdb stmfd": [
        *("r0!, {r1, r2}", "r0, {r1, r2}", "r0!, {r1, r8}"),
    ],
    "ldm": ["r0, {r0, r1}"],
    "push pop": ["{r4, r5}", "{r4, r8}", "{r4, lr}"],
    "vadd.f32 vsub.f32 vmul.f32 vnmul.f32 vdiv.f32 vmaxnm.f32 vminnm.f32": ["s0, s1, s2"],
    "vmla.f32 vmls.f32 vnmla.f32 vnmls.f32 vfma.f32 vfms.f32 vfnma.f32 vfnms.f32": ["s0, s1, s2"],
    "vadd.f64 vfma.f64": ["d0, d1, d2"],
    "vneg.f32 vabs.f32 vsqrt.f32 vmov.f32 vcvt.f32.s32 vcvt.u32.f32 vcmp.f32 vcmpe.f32": ["s0, s1"],
    "vcvt.f64.f32": ["d1, s0"],
    "vcvt.f32.s32": ["s0, s0, #4"],
    "vmov.f32": ["s0, #1.0e+0"],
    "vmov": ["r0, s1", "s1, r0", "r0, r1, d2", "d2, r0, r1", "r0, r1, s2, s3", "s2, s3, r0, r1"],
    "vldr.32 vstr.32": ["s1, [r0, #4]"],
    "vldr.64 vstr.64": ["d1, [sp]"],
    "vpush.64 vpop.64": ["{d8, d9}"],
    "vldm vldmia.64 vldmdb.64 vstm vstmia.64 vstmdb.64": ["r0!, {d8-d9}"],
}
RISCV_FORMS = {
    "add sub and or xor sll srl sra slt sltu sgt sgtu mul mulh mulhu mulhsu div divu rem remu": [
        *("a0,a1,a2", "a0,a0,a2", "a0,a2,a0", "s2,s2,a2", "a0,zero,a2"),
    ],
    "addi andi ori xori slti sltiu": ["a0,a0,31", "a0,a0,-33", "a0,a1,1", "t1,t1,1"],
    "addi": ["sp,sp,-512", "sp,sp,512", "a0,sp,1020", "a0,sp,2", "a0,a1,%lo(x)"],
    "slli srli srai": ["a0,a0,31", "a0,a1,1", "t1,t1,1"],
    "seqz snez neg not mv": ["a0,a1", "t0,s3"],
    "li": ["a0,31", "a0,32", "a0,4096", "a0,-4096", "a0,131072", "a0,4097", "a0,305419896"],
    "lui": ["a0,%hi(x)"],
    "la lla": ["a0,x"],
    "lb lbu lh lhu lw sb sh sw": [
        *("a0,0(a1)", "a0,124(a1)", "a0,128(a1)", "a0,-4(a1)", "t0,252(sp)", "a0,256(sp)"),
        *("s2,0(a1)", "a0,%lo(x)(a1)"),
    ],
    "lw": ["a0,x"],
    "sw": ["a0,x,a5", "zero,0(a1)"],
    "flw fsw fld fsd": ["fa0,8(a1)", "ft0,8(a1)", "ft0,8(sp)", "fa0,x,a5"],
    "fadd.s fsub.s fmul.d fdiv.s fmin.s fmax.s fsgnj.s": ["fa0,fa1,fa2"],
    "fmadd.s fmsub.s fnmadd.d fnmsub.s": ["fa0,fa1,fa2,fa3"],
    "fneg.s fabs.s fmv.s fsqrt.s fcvt.d.s": ["fa0,fa1"],
    "feq.s flt.s fle.d fgt.s fge.s": ["a0,fa1,fa2"],
    "fcvt.w.s fcvt.wu.d": ["a0,fa1,rtz"],
    "fcvt.s.w fcvt.d.wu fmv.s.x": ["fa0,a1", "fa0, x0"],
    "fmv.x.s": ["a0,fa1"],
}


def texts_of(forms):
    return [f"{name} {each}" for names in forms for name in names.split() for each in forms[names]]


def encodings(isa, head, texts, folder):
    """The assembler's bytes for each text."""
    board = board_named(isa)
    lines = (f"start{number}: {text}" for number, text in enumerate([*texts, ""]))
    (folder / "code.s").write_text("\n".join([head, *lines, ""]))
    boards.call([f"{board.prefix}as", "code.s", "-o", "code.o"], folder)
    boards.call([f"{board.prefix}objcopy", "-Obinary", "-j.text", "code.o", "code.bin"], folder)
    symbols = boards.call([f"{board.prefix}nm", "-n", "code.o"], folder)
    starts = [int(address, 16) for address in re.findall(r"(\w+) t start", symbols)]
    code = (folder / "code.bin").read_bytes()
    return [code[starts[at] : starts[at + 1]] for at in range(len(texts))]


REGISTERS = ~(thumb_registers.FLAGS | thumb_registers.FPSCR)
THUMB_HEAD = ".syntax unified\n.thumb\n.cpu cortex-m7\n.fpu fpv5-d16"


# Capstone 5 leaves out some of what these access, or takes `adc` and `sbc` to set the flags.
CAPSTONE_IS_WRONG = re.compile(
    r"adc |sbc |[us]xta|[us]mlal|umaal|[us]sat|stmdb|stmfd|vpush|vpop|vldm|vstm"
)


def masks_of(names):
    return [mask_of(thumb_registers.NUMBERS.get(name.lower(), ())) for name in names]


def test_thumb_instructions_read_and_write_what_capstone_says(tmp_path):
    texts = texts_of(THUMB_FORMS)
    decoder = capstone.Cs(capstone.CS_ARCH_ARM, capstone.CS_MODE_THUMB | capstone.CS_MODE_V8)
    decoder.detail = True
    for text, code in zip(texts, encodings("thumb2", THUMB_HEAD, texts, tmp_path), strict=True):
        ours = thumb_decoding.decode(text, conditional=False)
        assert ours.size == len(code), text
        if CAPSTONE_IS_WRONG.match(text):
            continue
        (theirs,) = decoder.disasm(code, 0)
        reads, writes = (sum({*masks_of(map(theirs.reg_name, n))}) for n in theirs.regs_access())
        assert (ours.reads & REGISTERS, ours.writes & REGISTERS) == (reads, writes), text
        assert bool(ours.writes & thumb_registers.FLAGS) == theirs.update_flags, text


def test_the_other_thumb_instructions_have_the_operands_that_llvm_says(tmp_path):
    """LLVM lists a register once if it is read or written, and twice if it is both."""
    texts = [text for text in texts_of(THUMB_FORMS) if CAPSTONE_IS_WRONG.match(text)]
    codes = encodings("thumb2", THUMB_HEAD, texts, tmp_path)
    (tmp_path / "bytes").write_text(" ".join(map(hex, b"".join(codes))))
    command = [support.require("llvm-mc-22"), "-triple=thumbv7em", "-mcpu=cortex-m7"]
    output = boards.call([*command, "--disassemble", "--show-inst", "bytes"], tmp_path)
    for text, theirs in zip(texts, output.split("<MCInst")[1:], strict=True):
        ours = thumb_decoding.decode(text, conditional=False)
        masks = masks_of(re.findall(r"Reg:(\w+)", theirs))
        assert (ours.reads | ours.writes) & REGISTERS == sum(set(masks)), text
        assert ours.reads & ours.writes == sum({m for m in masks if masks.count(m) > 1}), text
        assert ours.writes & masks[0] or text.startswith("stm"), text
        assert bool(ours.writes & thumb_registers.FLAGS) == ("Reg:CPSR" in theirs), text


def test_thumb_sizes_in_an_it_block_are_the_assemblers(tmp_path):
    texts = [re.sub(r"^(\w+)", r"\1ne", text) for text in texts_of(THUMB_FORMS)]
    texts = [text for text in texts if not text.startswith(("muls", "vmaxnm", "vminnm"))]
    codes = encodings("thumb2", THUMB_HEAD, [f"it ne; {text}" for text in texts], tmp_path)
    sizes = {text: thumb_decoding.decode(text, conditional=True).size for text in texts}
    assert sizes == {text: len(code) - 2 for text, code in zip(texts, codes, strict=True)}


@pytest.mark.parametrize("compressed", [False, True])
def test_riscv_sizes_are_the_assemblers(compressed, tmp_path):
    texts = texts_of(RISCV_FORMS)
    head = f'.attribute arch, "rv32imafd{"c" if compressed else ""}"'
    sizes = {text: riscv_decoding.decode(text, compressed, False).size for text in texts}
    assert sizes == dict(
        zip(texts, map(len, encodings("rv32", head, texts, tmp_path)), strict=True)
    )


def test_riscv_instructions_read_and_write_the_registers_in_their_encoding(tmp_path):
    """Capstone names the registers. The first is the result, unless the opcode is a store's."""
    texts = texts_of(RISCV_FORMS)
    decoder = capstone.Cs(capstone.CS_ARCH_RISCV, capstone.CS_MODE_RISCV32)
    codes = encodings("rv32", '.attribute arch, "rv32imafd"', texts, tmp_path)
    for text, code in zip(texts, codes, strict=True):
        reads = writes = 0
        for each in decoder.disasm(code, 0):
            words = re.findall(r"\w+", each.op_str)
            numbers = [riscv_decoding.NUMBERS[w] for w in words if w in riscv_decoding.NUMBERS]
            results = 0 if each.bytes[0] & 0x7F in (0x23, 0x27) else 1
            reads |= mask_of(numbers[results:]) & ~writes & ~1
            writes |= mask_of(numbers[:results])
        ours = riscv_decoding.decode(text, compressed=False, embedded=False)
        assert (ours.reads, ours.writes) == (reads, writes), text
