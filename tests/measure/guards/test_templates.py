"""What the guard for wipes makes of C++, where one function has many copies and many names."""

import pytest

from mlcompopt.measure.limits import NO_LIMITS
from mlcompopt.toolchains.configuration import Configuration, Kind
from mlcompopt.toolchains.policy import Policy
from tests.measuring import builds_of
from tests.support import require
from tests.watching import kit

_HEADER = """extern volatile int noise;
void use(void *);
template <int Kind, int Words> struct box {
  long words[Words];
  void drop() {
    noise = 1; noise = 2; noise = 3; use(nullptr); use(nullptr); use(nullptr);
    __builtin_memset(words, 0, sizeof words);
  }
};
template <class Box> void touch() { Box a, b; use(&a); a.drop(); use(&b); b.drop(); }
"""
_BUILD = (
    "clang++-22 -Oz -ffunction-sections -fno-exceptions -fPIC -fvisibility-inlines-hidden "
    "-shared -nostdlib -fuse-ld=lld -Wl,--icf=all 0.cpp 1.cpp 2.cpp -o app"
)


@pytest.mark.parametrize(
    ("kinds", "words", "is_refused"),
    [("000", 2, False), ("012", 2, False), ("000", 6, True), ("012", 6, True)],
)
def test_copies_do_not_add_up_to_a_wipe(tmp_path, monkeypatch, kinds, words, is_refused):
    """Two words are a container's pointers. Three kinds of box are folded into one function."""
    require("clang++-22")
    (folder := tmp_path / "source").mkdir()
    (folder / "build.sh").write_text(_BUILD)
    for number, kind in enumerate(kinds):
        work = f"void work{number}() {{ touch<box<{kind}, {words}>>(); noise = {number}; }}"
        (folder / f"{number}.cpp").write_text(_HEADER + work)
    corpus = kit.watch(folder, monkeypatch, "app", "sh build.sh", "rm -f app")
    answers = {f"_ZN3boxILi{kind}ELi{words}EE4dropEv": True for kind in kinds}
    policy = Policy((), (), config=Configuration(Kind.NO_LTO, answers=answers))

    with builds_of(corpus, None, policy) as (baseline, build):
        assert b"4dropEv" in baseline.program.binary.path.read_bytes()
        assert b"4dropEv" not in build.program.binary.path.read_bytes()
        said = [each.message for each in NO_LIMITS.objective([corpus]).violations(baseline, build)]

    assert any("may lose memory that it wipes" in each for each in said) == is_refused
