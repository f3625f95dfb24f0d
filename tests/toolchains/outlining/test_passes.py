from dataclasses import replace

import pytest

from mlcompopt.toolchains.outlining import Settings, outline, shared_sequences
from tests.toolchains.outlining.kit import (
    HEADS,
    board_named,
    code_of,
    file_of,
    function,
    rewritten,
)
from tools.outlining import boards

WORK = "ldr r2, [r0, #400]; ldr r3, [r0, #404]; mla r1, r2, r3, r1; str r1, [r0, #408]"


def assembled(isa, text, folder):
    """The disassembly, once the assembler has accepted every distance."""
    board = board_named(isa)
    (folder / "code.s").write_text(text)
    boards.call([board.gcc, *board.processors[0].split(), "-c", "code.s"], folder)
    return boards.call([f"{board.prefix}objdump", "-d", "code.o"], folder)


def filler(count):
    """Instructions of two bytes, none of which repeats."""
    return "; ".join(f"adds r{at // 256 % 7}, #{at % 256}" for at in range(count))


def test_equal_functions_are_merged_unless_their_addresses_can_be_compared():
    caller = function("thumb2", "caller", "push {r4, lr}; bl f1; bl f2; pop {r4, pc}")
    text = file_of("thumb2", f"{WORK}; bx lr", 3, binding="") + caller
    text = rewritten(text + "\t.data\n\t.word\tf0\n\t.word\tf2\n", "functions")
    assert "\t.thumb_set f1,f0\n" in text
    assert code_of(text, "f2") == ["b f0"]
    assert code_of(text, "caller")[1:3] == ["bl f0", "bl f0"]


def test_nothing_is_merged_into_a_weak_function():
    text = rewritten(file_of("thumb2", f"{WORK}; bx lr", binding="weak"), "functions")
    assert text.count("mla") == 4


def test_functions_that_call_equal_functions_are_equal():
    text = file_of("thumb2", f"{WORK}; bx lr", 2, binding="")
    for number in range(2):
        text += function("thumb2", f"g{number}", f"{WORK}; b f{number}", binding="")
    assert rewritten(text, "functions").count(".thumb_set") == 2


def test_a_merged_tail_describes_the_frame_that_it_inherits():
    body = f"push {{r4, r5, lr}}; sub sp, sp, #12; str r0, [r0, #$]; {WORK}"
    text = rewritten(file_of("thumb2", f"{body}; add sp, sp, #12; pop {{r4, r5, pc}}"), "tails")
    tail = text.partition(".cfi_startproc")[2].partition(".cfi_endproc")[0]
    assert [line.strip() for line in tail.splitlines() if ".cfi" in line] == [
        ".cfi_def_cfa_offset 24",
        *(".cfi_offset 4, -12", ".cfi_offset 5, -8", ".cfi_offset 14, -4"),
        ".cfi_def_cfa_offset 12",
    ]


def test_a_sequence_that_ends_in_a_call_falls_into_the_callee():
    text = file_of("thumb2", f"push {{r4, lr}}; str r0, [r0, #$]; {WORK}; bl g; pop {{r4, pc}}")
    text += function("thumb2", "g", "bx lr")
    name = code_of(rewritten(text, "sequences"), "f0")[2].split()[1]
    assert code_of(rewritten(text, "sequences"), name)[-1].startswith("b.n ")
    assert code_of(rewritten(text, "sequences", "fallthrough"), name) == WORK.split("; ")


def test_a_sequence_may_branch_back_into_its_caller(tmp_path):
    checks = "; ".join(f"str r0, [r0, #{n}]; {WORK}; cmp r1, #7; beq .L1" for n in range(4))
    body = f"push {{r4, lr}}; {checks}; movs r0, #0; .L1:; pop {{r4, pc}}"
    text = HEADS["thumb2"] + function("thumb2", "f", body)
    assert rewritten(text, "sequences").count("beq") == 4
    assert assembled("thumb2", rewritten(text, "sequences", "exits"), tmp_path).count("beq") == 1


def test_pools_are_shared_only_among_functions_that_the_link_keeps_together():
    text = file_of("thumb2", "ldr r$, .L1; bx lr; .align 2; .L1:; .word shared", binding="")
    both = text + function("thumb2", "one", "push {r4, lr}; bl f0; bl f1; bl f2; pop {r4, pc}")
    both += function("thumb2", "two", "b f3")
    assert rewritten(both, "literals", "sections").count(".word shared") == 2
    assert rewritten(both, "literals").count(".word shared") == 4


@pytest.mark.parametrize("isa", ["thumb1", "thumb2"])
def test_a_pool_is_put_within_reach_where_no_gap_is(isa, tmp_path):
    body = f"ldr r0, .L1; b .L2; .align 2; .L1:; .word 123456; .L2:; {filler(2500)}; bx lr"
    text = rewritten(HEADS[isa] + function(isa, "f", body), "literals")
    assert "0x0001e240" in assembled(isa, text, tmp_path)


def test_a_table_of_words_becomes_one_of_bytes_even_with_a_case_behind_it(tmp_path):
    table = "; ".join(f".word .L{1 + case % 2}+1" for case in range(12))
    switch = f"adr r3, .L3; ldr pc, [r3, r0, lsl #2]; .p2align 2; .L3:; {table}; .p2align 1"
    text = HEADS["thumb2"] + function("thumb2", "f", f".L1:; subs r0, #1; {switch}; .L2:; bx lr")
    assert "tbb" in assembled("thumb2", rewritten(text, "tables"), tmp_path)
    assert "tbb" not in rewritten(text, "branches")


def test_a_riscv_table_holds_only_jumps_of_two_bytes(tmp_path):
    table = "; ".join(f".word .L{1 + case % 2}" for case in range(12))
    jump = "lui a5,%hi(.L3); addi a5,a5,%lo(.L3); slli a0,a0,2; add a0,a0,a5; lw a5,0(a0); jr a5"
    far = "; ".join(f"lbu a0,{at}(a0)" for at in range(600))
    body = f"{jump}; .section .rodata; .align 2; .L3:; {table}; .section .text.f; .L1:; {far}; .L2:"
    text = rewritten(HEADS["rv32"] + function("rv32", "f", f"{body}; ret"), "tables")
    rows = [line.split() for line in assembled("rv32", text, tmp_path).splitlines()]
    assert [len(row[1]) // 2 for row in rows if row[2:3] == ["j"]] == [2] * 12 + [4]


def test_long_branches_go_by_way_of_a_near_one(tmp_path):
    tests = "; ".join(f"cmp r0, #{value}; beq .L1" for value in range(1, 6))
    text = HEADS["thumb2"] + function("thumb2", "f", f"{tests}; {filler(200)}; .L1:; bx lr")
    assert assembled("thumb2", rewritten(text, "branches"), tmp_path).count("beq.w") == 1
    unrelayed = rewritten(text, "branches", hot=("f",))
    assert assembled("thumb2", unrelayed, tmp_path).count("beq.w") == 5


def test_a_test_of_zero_joins_its_branch_unless_the_flags_are_read_again():
    def first(then):
        body = f"cmp r0, #0; beq .L1; {then}; movs r0, #1; .L1:; bx lr"
        return code_of(rewritten(HEADS["thumb2"] + function("thumb2", "f", body)), "f")[0]

    assert first("adds r1, #1").startswith("cbz r0,")
    assert first("blt .L1") == "cmp r0, #0"


def test_a_function_that_cannot_be_laid_out_stays_and_the_others_are_rewritten():
    # Only `bl` would reach, and that would destroy the return address.
    stuck = function("thumb1", "stuck", f"b .L1; {filler(1100)}; .L1:; bx lr")
    text = rewritten(file_of("thumb1", "adds r0, #1; bx lr", 2, binding="") + stuck, "functions")
    assert stuck in text and ".thumb_set f1,f0" in text


def test_a_string_moves_into_the_pool_unless_something_else_has_its_address():
    string = '\t.section\t.rodata.str1.1,"aMS",%progbits,1\n.LC0:\n\t.ascii\t"hello\\000"\n'
    text = HEADS["thumb2"] + string
    text += function("thumb2", "f", "ldr r0, .L1; bx lr; .align 2; .L1:; .word .LC0")
    assert code_of(rewritten(text, "strings"), "f")[-1] == '.ascii "hello\\000"'
    assert code_of(rewritten(f"{text}\t.data\n\t.word\t.LC0\n", "strings"), "f")[-1] == ".word .LC0"
    assert code_of(rewritten(text, "strings", longest_string=5), "f")[-1] == ".word .LC0"


def test_shared_sequences_are_linked_once_and_checked_at_each_site(tmp_path):
    def text(name, offset, binding="global"):
        body = f"push {{r4, lr}}; str r0, [r0, #{offset}]; {WORK}; bl g; str r0, [r0, #{offset}]"
        return HEADS["thumb2"] + function("thumb2", name, f"{body}; pop {{r4, pc}}", binding)

    texts = [text(f"f{number}", number) for number in range(3)]
    settings = replace(Settings(), shared=shared_sequences(texts, Settings()))
    assert settings.shared == (("link 14", *WORK.split("; "), "bl g"),)
    assert shared_sequences(reversed(texts), Settings()) == settings.shared
    board = board_named("thumb2")
    for number, each in enumerate(texts):
        (tmp_path / f"{number}.s").write_text(outline(each, settings))
    boards.call([board.gcc, "-nostdlib", "-r", "0.s", "1.s", "2.s", "-o", "all.o"], tmp_path)
    assert boards.call([f"{board.prefix}objdump", "-d", "all.o"], tmp_path).count("mla") == 1
    own_callee = texts[0] + function("thumb2", "g", "bx lr", binding="")
    unsaved = texts[0].replace("push {r4, lr}", "nop").replace("pop {r4, pc}", "b h")
    assert "OUTLINED" not in outline(own_callee, settings) + outline(unsaved, settings)
