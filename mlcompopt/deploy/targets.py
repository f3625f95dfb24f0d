"""Which machine a compiler's command is for."""

import itertools
from collections.abc import Sequence

from mlcompopt.deploy.applying import clang_of
from mlcompopt.toolchains.invocation import expanded
from mlcompopt.toolchains.llvm.versions import output_of

_CHOOSE = ("--target=", "--config=", "--config-", "--no-default-config", "-m32", "-m64", "-mx32")
_CHOOSE_BY_NEXT = ("-target", "--config")


def triple_of(argv: Sequence[str]) -> str:
    """Clang is asked, since its name, its build and its configuration files all have a say.

    The answer is empty from another program, such as lld.
    """
    flags = []
    for before, word in itertools.pairwise(["", *expanded(argv[1:])]):
        if before == "-triple":
            return word
        if before in _CHOOSE_BY_NEXT:
            flags += [before, word]
        elif word.startswith(_CHOOSE):
            flags.append(word)
    return output_of([*clang_of(argv), *flags, "-print-target-triple"]).strip()
