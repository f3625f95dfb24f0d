"""The guards on watched builds. One by GCC gives them nothing but the binary."""

import pytest

from mlcompopt import api
from mlcompopt.base.errors import UserError
from mlcompopt.toolchains.policy import Policy
from tests.deploy.test_sources_prevail import callees
from tests.watching import kit

_IN_RAM = """
extern volatile unsigned seed;
static unsigned step(unsigned x) { seed = x; seed *= x; return seed ^ x; }
__attribute__((section(".data.ramfunc"), noinline))
unsigned erase(unsigned x) { return step(x) + 1; }
"""


@pytest.mark.thorough
def test_code_in_ram_gains_no_call_into_flash(tmp_path, monkeypatch):
    folder = kit.firmware(tmp_path / "source", "-Wa,-W")
    main = (
        (folder / "main.c").read_text().replace("  return total", "  erase(seed);\n  return total")
    )
    (folder / "main.c").write_text(_IN_RAM + main)
    corpus = kit.watch(folder, monkeypatch, "app.elf")
    policy, root = kit.gcc_policy(corpus, answers={"step": False}), tmp_path / "run"
    workers = api.Workers(1)
    with pytest.raises(UserError, match=r"makes erase, which is in \.data, call step"):
        api.evaluate(corpus.path, policy, must_build=True, workers=workers)

    report = api.shrink(
        corpus.path, root, policy_path=policy, gin=["Search.rounds=0"], workers=workers
    )
    assert report.linked_reduction > 0 and not Policy.load(root / "best_policy").config.answers
    kit.run_under(root / "best_policy", folder, "make", "clean", "app.elf")
    assert callees(folder / "app.elf", "erase") == set()
