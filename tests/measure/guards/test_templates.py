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
    "-shared -nostdlib -fuse-ld=lld -Wl,--icf=all *.cpp -o app"
)


def is_refused_for_a_wipe(folder, monkeypatch, sources, inlined):
    require("clang++-22")
    (folder := folder / "source").mkdir()
    (folder / "build.sh").write_text(_BUILD)
    for number, source in enumerate(sources):
        (folder / f"{number}.cpp").write_text(source)
    corpus = kit.watch(folder, monkeypatch, "app", "sh build.sh", "rm -f app")
    policy = Policy((), (), config=Configuration(Kind.NO_LTO, answers=dict.fromkeys(inlined, True)))
    with builds_of(corpus, None, policy) as (baseline, build):
        before, after = (each.program.binary.path.read_bytes() for each in (baseline, build))
        assert all(name.encode() in before and name.encode() not in after for name in inlined)
        breaches = NO_LIMITS.objective([corpus]).violations(baseline, build)
    return any("may lose memory that it wipes" in each.message for each in breaches)


@pytest.mark.parametrize(
    ("kinds", "words", "is_refused"),
    [("000", 2, False), ("012", 2, False), ("000", 6, True), ("012", 6, True)],
)
def test_copies_do_not_add_up_to_a_wipe(tmp_path, monkeypatch, kinds, words, is_refused):
    """Two words are a container's pointers. Three kinds of box are folded into one function."""
    sources = [
        f"{_HEADER} void work{n}() {{ touch<box<{kind}, {words}>>(); noise = {n}; }}"
        for n, kind in enumerate(kinds)
    ]
    inlined = [f"_ZN3boxILi{kind}ELi{words}EE4dropEv" for kind in kinds]
    assert is_refused_for_a_wipe(tmp_path, monkeypatch, sources, inlined) == is_refused


@pytest.mark.parametrize(("name", "is_refused"), [("drop", False), ("fill", True)])
def test_the_standard_library_wipes_only_when_it_fills(tmp_path, monkeypatch, name, is_refused):
    header = _HEADER.replace("drop", name)
    source = f"namespace std {{ {header} }} void work() {{ std::touch<std::box<0, 6>>(); }}"
    inlined = [f"_ZNSt3boxILi0ELi6EE4{name}Ev"]
    assert is_refused_for_a_wipe(tmp_path, monkeypatch, [source], inlined) == is_refused


def test_a_function_that_clears_its_own_variables_is_no_wiper(tmp_path, monkeypatch):
    source = """extern volatile int noise; void use(void *);
        inline void note(bool is_on) {
          if (is_on) { volatile long a = 0, b = 0, c = 0, d = 0, e = 0; use(0); }
          for (int i = 0; i < noise; ++i) { use(0); use(0); use(0); use(0); use(0); }
        }
        void work() { note(false); note(false); noise = 0; }"""
    assert not is_refused_for_a_wipe(tmp_path, monkeypatch, [source], ["_Z4noteb"])
