"""Each case pairs code that is outlined with nearly the same code that must not be."""

import pytest

from tests.toolchains.outlining.kit import (
    HEADS,
    code_of,
    file_of,
    function,
    is_outlined,
    rewritten,
)

ARM = "ldr r2, [r0, #400]; ldr r3, [r0, #404]; mla r1, r2, r3, r1; str r1, [r0, #408]"
RISCV = "lbu a2,400(a0); lbu a3,404(a0); mul a1,a2,a3; sb a1,408(a0)"
SAVED = f"push {{r4, lr}}; {ARM}; str r0, [r0, #$]; pop {{r4, pc}}"
LEAF = f"{RISCV}; sb a0,$(a0); ret"


def test_a_call_needs_a_link_register_that_is_saved_and_dead():
    assert is_outlined(file_of("thumb2", SAVED))
    assert not is_outlined(file_of("thumb2", f"{ARM}; str r0, [r0, #$]; bx lr"))
    return_address = SAVED.replace("str r0, [r0, #$]", "str lr, [r0, #$]")
    assert not is_outlined(file_of("thumb2", return_address))
    never_returns = f"{ARM}; .L1:; str r0, [r0, #$]; b .L1"
    assert not is_outlined(file_of("thumb2", never_returns))


def test_ip_must_not_be_live_since_a_veneer_may_destroy_it():
    def around(before, after):
        return f"push {{r4, lr}}; {before}; .L1:; {ARM}; {after}; pop {{r4, pc}}"

    assert not is_outlined(file_of("thumb2", around("ldr ip, [r0, #$]", "str ip, [r0, #$]")))
    chain = around("ldr ip, [r0, #$]", "str r0, [r0, #$]; bl inner.0")
    assert not is_outlined(file_of("thumb2", chain))
    assert is_outlined(file_of("thumb2", chain.replace("ip", "r4")))


@pytest.mark.parametrize("register", ["t0", "t1"])
def test_a_leaf_calls_through_t0_only_if_the_temporaries_are_free(register):
    assert code_of(rewritten(file_of("rv32", LEAF), "sequences"), "f0")[0].startswith("call t0,")
    assert not is_outlined(file_of("rv32", LEAF.replace("sb a0", f"sb {register}")))
    assert not is_outlined(file_of("rv32", LEAF), reserved=(register,))


@pytest.mark.parametrize("extra", ["", "#APP; #NO_APP;"])
def test_a_temporary_that_a_caller_keeps_across_the_call_is_left_alone(extra):
    body = f"{extra} addi sp,sp,-16; sw ra,12(sp); li t0,5; call f1; mv a0,t0; ebreak"
    text = rewritten(file_of("rv32", LEAF) + function("rv32", "caller", body), "sequences")
    assert "OUTLINED" in code_of(text, "f0")[0]
    assert "OUTLINED" not in "".join(code_of(text, "f1"))


def test_an_interrupt_handler_stays_and_relies_on_nothing_in_its_callees():
    handler = function("rv32", "handler", "sw t0,0(sp); call f1; lw t0,0(sp); mret")
    text = rewritten(file_of("rv32", LEAF) + handler, "sequences")
    assert handler in text and "OUTLINED" in code_of(text, "f1")[0]


def test_an_it_block_is_outlined_whole_or_not_at_all():
    block = "itt eq; ldreq r2, [r0, #400]; ldreq r3, [r0, #40$]"
    text = rewritten(file_of("thumb2", SAVED.replace("str r0, [r0, #$]", block)), "sequences")
    assert "OUTLINED" in code_of(text, "f1")[1]
    assert code_of(text, "f1")[2:5] == block.replace("$", "1").split("; ")


def test_an_instruction_passes_only_those_that_it_is_independent_of():
    def first_call(between):
        body = f"push {{r4, lr}}; ldr r1, [r4, #400]; {between}; bl g; pop {{r4, pc}}"
        code = code_of(rewritten(file_of("thumb2", body), "sequences"), "f1")
        return code[1:-1]

    assert first_call("movs r2, #$") == ["movs r2, #1", "bl OUTLINED_FUNCTION_5"]
    assert first_call("adds r2, r1, #$")[-1] == "bl g"
    assert first_call("movs r4, #$")[-1] == "bl g"
    assert first_call("ldr r2, [r0, #$]")[-1] == "bl g"


def test_a_missing_weak_function_is_still_called_and_not_jumped_to():
    body = "push {r4, lr}; str r0, [r0, #$]; ldr r1, [r4, #400]; bl hook; pop {r4, pc}"
    assert is_outlined(file_of("thumb2", body))
    assert not is_outlined(file_of("thumb2", body) + "\t.weak\thook\n")


def test_a_tail_call_through_a_pointer_stays_one():
    text = rewritten(file_of("thumb2", f"str r0, [r0, #$]; {ARM}; bx r3"))
    assert code_of(text, "f0")[-1].startswith("b OUTLINED")
    assert "\tbx r3\n" in text and "\tbl" not in text


@pytest.mark.parametrize(
    "odd",
    [
        "cpsid i",
        ".syntax unified; nop; .thumb",
        ".byte 0",
        "bl __gnu_mcount_nc",
        "add r3, pc",
        "b .L9",
        "@ Naked Function: prologue and epilogue provided by programmer.",
        "@ Interrupt Service Routine.",
    ],
)
def test_a_function_with_something_unknown_stays_as_it_is(odd):
    special = function("thumb2", "special", f"{odd}; {SAVED.replace('$', '9')}")
    text = rewritten(file_of("thumb2", SAVED) + special)
    assert special in text and "OUTLINED" in text


@pytest.mark.parametrize("setting", ["kept", "discarded"])
def test_named_functions_and_their_clones_stay_and_count_as_no_use(setting):
    clone = function("thumb2", "f0.constprop.0", SAVED.replace("$", "9"), binding="")
    text = rewritten(file_of("thumb2", SAVED) + clone, **{setting: ("f0",)})
    assert clone in text and function("thumb2", "f0", SAVED.replace("$", "0")) in text
    assert "OUTLINED" in text
    assert not is_outlined(file_of("thumb2", SAVED), **{setting: ("f0", "f1", "f2")})


def test_a_function_in_a_section_of_the_users_stays():
    for section in (".ramfunc", ".text.fast"):
        text = file_of("thumb2", SAVED, section=section)
        assert rewritten(text) == text


def test_hot_functions_and_costly_loops_get_no_calls():
    text = rewritten(file_of("thumb2", SAVED), hot=("f1",))
    assert "OUTLINED" not in "".join(code_of(text, "f1"))
    assert "OUTLINED" in "".join(code_of(text, "f2"))
    loop = f"push {{r4, lr}}; .L1:; {ARM}; cmp r1, #$; bne .L1; pop {{r4, pc}}"
    assert is_outlined(file_of("thumb2", loop), loop_cost=4)
    assert not is_outlined(file_of("thumb2", loop), loop_cost=40)
    assert not is_outlined(file_of("thumb2", loop), least_benefit=400)


def test_what_is_not_understood_comes_back_unchanged():
    whole = file_of("thumb2", SAVED)
    for text in (
        "",
        "\0\xff not assembly",
        "\t.text\nmain:\n\tmovl $1, %eax\n\tret\n",
        whole.replace("armv7e-m", "armv4t"),
        whole.replace("\n", "\r\n"),
        f"\t.macro ldr a, b\n\t.endm\n{whole}",
        f"\t.popsection\n{whole}",
        HEADS["rv32"].replace("rv32", "rv64") + function("rv32", "f", LEAF),
        rewritten(whole),
    ):
        assert rewritten(text) == text


@pytest.mark.parametrize("isa", ["thumb2", "rv32"])
def test_no_damaged_file_is_an_error(isa):
    literal = "ldr r1, .L1; tbb [pc, r0]; .L2:; .byte (.L3-.L2)/2; .L3:"
    arm = f"{literal}; {SAVED}; .align 2; .L1:; .word x"
    text = file_of(isa, arm if isa == "thumb2" else f"beq a0,a1,.L1; call g; .L1:; {LEAF}", 2)
    for at in range(len(text)):
        rewritten(text[:at])
        rewritten(text[:at] + text[at + 1 :])
